"""Opens a cascade's teacher, and refuses a model that cannot be one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from sparkhf.errors import UsageError
from sparkhf.settings.distilling import DistillSettings, settings_of_teacher
from sparkhf.spark.udf.models import CheckedModel
from sparkhf.spark.udf.predict import open_model
from sparkhf.tasks.base import Task


@contextmanager
def open_teacher(settings: DistillSettings, options: Mapping[str, Any]) -> Iterator[CheckedModel]:
    """Opens the teacher. Raises UsageError unless it always gives an input the same one of several labels."""
    with open_model(settings_of_teacher(settings.model_values), options) as teacher:
        task = teacher.task
        name = teacher.resolved.name
        if teacher.cascade:
            raise UsageError(f"{name} is a cascade. Name its teacher, and give it as the student if you like.")
        if getattr(task, "multi_label", False):
            raise UsageError(f"{name} gives a row any number of labels, and a teacher must give it one.")
        if len(list_labels(task)) < 2:
            raise UsageError(
                f"A teacher must choose among labels, and {name} does not, for {task.name}. A language model does "
                'with "labels" or "choices".'
            )
        if task.samples:
            raise UsageError('A teacher must not sample. Set "generation" to "{do_sample: false}".')
        yield teacher


def list_labels(task: Task) -> list[str]:
    """Returns the labels among which the task chooses one for a row. There are none if it does something else."""
    return list(dict.fromkeys(task.allowed_texts or (task.labels if "label" in task.fields else ())))
