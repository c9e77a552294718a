"""The registry of tasks, and the functions that choose a task by its name or from a model.

A new task is one file in `sparkhf.tasks.builtin` and one entry in TASKS.
"""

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

# The order matters: a model's task is the first one that recognizes the model and has all the options that were given.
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
_TASK_NAMES = sorted(task.name for task in TASKS if task is not AnyPipeline)
_AVAILABLE_TASKS_HINT = (
    f"It has: {', '.join(_TASK_NAMES)}. For any other, give a transformers pipeline as the model, in Python."
)


def task_named(name: str) -> type[Task]:
    """Returns the task that has this name or alias. Raises UsageError if there is none."""
    name_without_languages = re.sub(r"^translation_\w+_to_\w+$", "translation", name)
    for task in TASKS:
        if name_without_languages in (task.name, *task.aliases):
            return task
    raise UsageError(f'sparkhf has no task "{name}".{did_you_mean(name, _TASK_NAMES)} {_AVAILABLE_TASKS_HINT}')


def trainable_task(name: str) -> type[Task]:
    """Returns the task that has this name or alias. Raises UsageError unless sparkhf can train and evaluate it."""
    named_task = task_named(name)
    if named_task is ZeroShotClassification:
        raise UsageError(f"sparkhf does not train {named_task.name}. To train on labels, use text-classification.")
    if not named_task.trainable:
        trainable_names = ", ".join(task.name for task in TASKS if task.trainable)
        raise UsageError(
            f"sparkhf does not train or evaluate {named_task.name} models. It does: {trainable_names}. It also "
            f"evaluates {ZeroShotClassification.name}."
        )
    return named_task


def check_has_metrics(name: str) -> None:
    """Raises UsageError unless sparkhf can evaluate the task that has this name or alias."""
    if task_named(name) is not ZeroShotClassification:
        trainable_task(name)


def task_to_train(parts: ModelParts) -> type[Task]:
    """Returns the task to fine-tune a model for when the user names none.

    That is the task that sparkhf trained the model for, or else the trainable task that its head is made for. Any
    other model is trained as a classifier, and so is a language model or a reranker that sparkhf has not trained.
    """
    if trained_task := _find_trained_task(parts):
        return trained_task
    for task in TASKS:
        if task.trainable and task.head and task is not TextRanking and task.recognizes(parts):
            return task
    return ImageClassification if parts.has_processor else TextClassification


def task_of(parts: ModelParts, options: Collection[str] = ()) -> type[Task]:
    """Returns the task to run a model for when the user names none. Raises UsageError if no task recognizes it.

    `options` are the names of the task options that the user gave. A task that has all of them is preferred.
    """
    candidates = [task for task in TASKS if task.recognizes(parts)]
    # Several tasks may share a head, and then the one that the model was trained for comes first.
    trained_task = _find_trained_task(parts)
    if trained_task in candidates:
        candidates.insert(0, trained_task)
    if not candidates:
        raise UsageError(
            f"A {parts.architecture or 'model of no stated class'} is not made for any task that sparkhf runs. "
            'Set "task" to use it for one all the same, as any encoder can be for feature-extraction. '
            f"{_AVAILABLE_TASKS_HINT}"
        )
    if "labels" in options and ZeroShotClassification.class_for(parts) is not ZeroShotClassification:
        return ZeroShotClassification
    # Every task on text takes a template, but only those that generate have it among their options.
    for needed_options in (set(options), set(options) - {"template"}):
        for task in candidates:
            if needed_options <= {field.name for field in fields(task.Options)}:
                return task
    return candidates[0]


def _find_trained_task(parts: ModelParts) -> type[Task] | None:
    """Returns the task that sparkhf trained the model for, unless the model has been given another head since."""
    name = getattr(parts.config, "sparkhf_task", None)
    if not name:
        return None
    task = task_named(name)
    has_its_head = (
        task.recognizes(parts) if task in (FeatureExtraction, TextRanking) else task.head in parts.architecture
    )
    return task if has_its_head else None
