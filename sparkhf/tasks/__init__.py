"""What each task means. A new task is one file here and one entry in TASKS."""

import re
from collections.abc import Collection
from dataclasses import fields

from sparkhf.errors import UsageError, did_you_mean
from sparkhf.tasks.base import Task
from sparkhf.tasks.builtin.any_pipeline import AnyPipeline
from sparkhf.tasks.builtin.feature_extraction import FeatureExtraction
from sparkhf.tasks.builtin.fill_mask import FillMask
from sparkhf.tasks.builtin.image_classification import ImageClassification
from sparkhf.tasks.builtin.image_feature_extraction import ImageFeatureExtraction
from sparkhf.tasks.builtin.object_detection import ObjectDetection
from sparkhf.tasks.builtin.question_answering import QuestionAnswering
from sparkhf.tasks.builtin.speech_recognition import SpeechRecognition
from sparkhf.tasks.builtin.text_classification import TextClassification
from sparkhf.tasks.builtin.text_generation import Summarization, TextGeneration, Translation
from sparkhf.tasks.builtin.text_ranking import TextRanking
from sparkhf.tasks.builtin.token_classification import TokenClassification
from sparkhf.tasks.builtin.zero_shot_classification import ZeroShotClassification
from sparkhf.tasks.parts import ModelParts

# A model's task is the first of these that recognizes it, and has the options that were given.
TASKS: tuple[type[Task], ...] = (
    TextRanking,
    TextClassification,
    ZeroShotClassification,
    TokenClassification,
    QuestionAnswering,
    ImageClassification,
    ObjectDetection,
    SpeechRecognition,
    ImageFeatureExtraction,
    FeatureExtraction,
    FillMask,
    TextGeneration,
    Summarization,
    Translation,
    AnyPipeline,
)
_NAMES = sorted(task.name for task in TASKS if task is not AnyPipeline)
_OTHERS = f"It has: {', '.join(_NAMES)}. For any other, give a transformers pipeline as the model, in Python."


def task_named(name: str) -> type[Task]:
    for task in TASKS:
        if re.sub(r"^translation_\w+_to_\w+$", "translation", name) in (task.name, *task.aliases):
            return task
    raise UsageError(f'sparkhf has no task "{name}".{did_you_mean(name, _NAMES)} {_OTHERS}')


def trainable_task(name: str) -> type[Task]:
    if not (task := task_named(name)).trainable:
        able = ", ".join(task.name for task in TASKS if task.trainable)
        raise UsageError(f"sparkhf does not train or evaluate {task.name} models. It does: {able}.")
    return task


def task_to_train(parts: ModelParts) -> type[Task]:
    """What the model's head is for. Any other is to classify: also a language model, unless sparkhf trained it."""
    if trained := _trained_task(parts):
        return trained
    bare: type[Task] = ImageClassification if parts.has_processor else TextClassification
    return next((task for task in TASKS if task.trainable and task.head and task.recognizes(parts)), bare)


def task_of(parts: ModelParts, options: Collection[str] = ()) -> type[Task]:
    fitting = [task for task in TASKS if task.recognizes(parts)]
    # Several tasks may share a head, and then the one that the model was trained for comes first.
    if (trained := _trained_task(parts)) in fitting:
        fitting.insert(0, trained)
    if not fitting:
        raise UsageError(
            f"A {parts.architecture or 'model of no stated class'} is not made for any task that sparkhf runs. "
            f'Set "task" to use it for one all the same, as any encoder can be for feature-extraction. {_OTHERS}'
        )
    return next((task for task in fitting if set(options) <= {one.name for one in fields(task.Options)}), fitting[0])


def _trained_task(parts: ModelParts) -> type[Task] | None:
    """Returns the task that sparkhf trained the model for, unless the model has been given another head since."""
    if not (name := getattr(parts.config, "sparkhf_task", None)):
        return None
    task = task_named(name)
    return task if task.head in parts.architecture else None
