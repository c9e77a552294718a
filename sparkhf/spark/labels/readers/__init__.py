"""Label readers: the Spark side of each trainable task. A task names its own in `Task.label_reader`."""

from pkgutil import resolve_name

from sparkhf.spark.labels.readers.base import LabelReader
from sparkhf.tasks.base import Task

CHOICE_READER = "sparkhf.spark.labels.readers.replies:ChoiceReader"


def label_reader_for(task: type[Task] | Task) -> LabelReader:
    """Returns the reader that a task names. Tasks cannot import Spark, so they name it as "module:Class"."""
    return resolve_name(CHOICE_READER if task.allowed_texts else task.label_reader)(task)
