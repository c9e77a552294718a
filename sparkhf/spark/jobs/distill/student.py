"""Gets a cascade's student into a folder: it is trained through the steps of `train`, or is trained already."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkhf.distributed.shared_paths import local_copy
from sparkhf.errors import RunStopped, UsageError, prefixed_errors, quote_names
from sparkhf.models import resolve_model
from sparkhf.models.files import edit_json
from sparkhf.settings.base import parse_settings
from sparkhf.settings.distilling import TRAINING_SETTINGS, DistillSettings, settings_of_student
from sparkhf.settings.training import TrainSettings
from sparkhf.spark.cluster.remote_models import RemoteFolderSource
from sparkhf.spark.jobs.distill.labelling import LabelledSample
from sparkhf.spark.jobs.distill.sampling import HASH
from sparkhf.spark.jobs.distill.student_rows import count_student_cells, student_column_names
from sparkhf.spark.jobs.distill.teacher import list_labels
from sparkhf.spark.jobs.train.data import TrainingTables
from sparkhf.spark.jobs.train.launch import loop_settings, run_ranks, shard
from sparkhf.spark.jobs.train.setup import set_up
from sparkhf.spark.udf.models import CheckedModel
from sparkhf.spark.udf.predict import open_model
from sparkhf.tasks.base import Task
from sparkhf.tasks.classifier import CONFIDENCE_THRESHOLD_ENTRY
from sparkhf.tracking.run_logger import RunLogger

MESSAGE_PREFIX = "The student: "
# One in this many training rows is held out, to choose the best epoch.
ROWS_PER_VALIDATION_ROW = 20


def _student_task(teacher: Task) -> str:
    return f"{teacher.columns.medium}-classification"


class StudentToTrain:
    """A model whose training is set up and checked, before the teacher is paid for any label.

    Attributes:
        name: What messages call the model that training starts from.
    """

    def __init__(self, spark: SparkSession, settings: DistillSettings, teacher: Task, cleanup: ExitStack) -> None:
        if teacher.columns.medium != "text" and "student" not in settings.model_fields_set:
            raise UsageError(f'The default "student" reads text. Name a small model for {_student_task(teacher)}.')
        self.settings = settings
        self.teacher = teacher
        self.cleanup = cleanup
        self.columns = student_column_names(teacher, len(settings.column))
        schema = ", ".join([*(f"{name} binary" for name in self.columns), "probabilities map<string,double>"])
        no_rows = spark.createDataFrame([], schema)
        with prefixed_errors(MESSAGE_PREFIX):
            self.setup = cleanup.enter_context(set_up(self._train_settings(no_rows, no_rows)))
            loop = loop_settings(self.setup)
        # The student's own defaults give way to a DeepSpeed config, and to that of "lora".
        unset = set(TRAINING_SETTINGS).intersection(type(loop).model_fields) - loop.model_fields_set
        self.loop = loop.model_copy(update=settings.model_dump(include=unset))
        self.name = self.setup.model.name

    @property
    def warnings(self) -> Sequence[str]:
        return self.setup.warnings

    def _train_settings(self, training: DataFrame, validation: DataFrame) -> TrainSettings:
        settings = self.settings
        passed_on = (*TRAINING_SETTINGS, "seed", "token", "trust_remote_code", "work_dir")
        values: dict[str, Any] = {name: getattr(settings, name) for name in settings.model_fields_set & {*passed_on}}
        values |= {"model": settings.student, "task": _student_task(self.teacher), **(settings.student_settings or {})}
        values |= {"input": training, "validation": validation, "column": self.columns}
        return parse_settings(
            TrainSettings, {**values, "label": "probabilities", "label_names": list_labels(self.teacher)}
        )

    def train(self, folder: Path, sample: LabelledSample, run_logger: RunLogger) -> None:
        """Trains on the sample, and writes the best epoch's model. Its checkpoint stays until the job has succeeded."""
        if len(sample.label_counts) < 2:
            raise RunStopped(
                f"The teacher gives all {len(sample.draws):,} training rows the label "
                f'{quote_names(sample.label_counts)}, so there is nothing to learn. Check its options, or raise "rows".'
            )
        held_out = sorted(sample.draws)[::ROWS_PER_VALIDATION_ROW]
        is_held_out = sql.col(HASH).isin(held_out)
        settings = self._train_settings(sample.rows.where(~is_held_out), sample.rows.where(is_held_out))
        tables = TrainingTables(self.setup.spark, settings, self.setup.task)
        setup = replace(self.setup, settings=tables.settings, tables=tables, reports_metrics=False)
        with prefixed_errors(MESSAGE_PREFIX):
            sharded = self.cleanup.enter_context(shard(setup, self.loop))
            run_ranks(setup, sharded, run_logger)
        spec = sharded.spec
        shutil.copytree(local_copy(spec.run.path / str(spec.run.state().best)), folder)
        spec.model.copy_supporting_files(folder)


class TrainedStudent:
    """A classifier, or another cascade's student, that is only certified."""

    def __init__(self, settings: DistillSettings, teacher: Task, cleanup: ExitStack) -> None:
        student_settings = settings_of_student(settings.student, settings.model_values)
        with prefixed_errors(MESSAGE_PREFIX):
            self.model = cleanup.enter_context(resolve_model(student_settings, RemoteFolderSource))
            with open_student(self.model.folder, settings) as student:
                _check_suits_teacher(student.task, teacher, len(settings.column))
        self.name = self.model.name
        self.warnings = self.model.warnings

    def copy(self, folder: Path) -> None:
        shutil.copytree(self.model.folder, folder)
        edit_json(folder / "config.json", without=[CONFIDENCE_THRESHOLD_ENTRY])


def _check_suits_teacher(student: Task, teacher: Task, column_count: int) -> None:
    gives_one_label = student.name == _student_task(teacher) and getattr(student, "function_to_apply", "") == "softmax"
    if not gives_one_label or sorted(student.labels) != sorted(list_labels(teacher)):
        raise UsageError(
            f'With "epochs" at 0, it must be trained for {_student_task(teacher)}, and choose one of the teacher\'s '
            f"labels: {quote_names(list_labels(teacher))}. It is for {student.name}, with the labels "
            f"{quote_names(student.labels) or '(none)'}."
        )
    student.columns.filled.check(student.name, count_student_cells(teacher, column_count), student.trained_columns)


@contextmanager
def open_student(folder: Path, settings: DistillSettings) -> Iterator[CheckedModel]:
    """Opens the student to calibrate it. "fast" routes rows as fp32 does, but only once it has a threshold."""
    values = settings.model_values | ({"precision": "exact"} if settings.precision == "fast" else {})
    with open_model(settings_of_student(folder, values), {}) as student:
        yield student
