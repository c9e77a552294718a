"""Opens a cascade's teacher, and has the scoring job label samples with it.

The job's output is the table of the teacher's labels. It has the hash of each input and no text, and only grows, so no
later run pays for the same input again.
"""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkhf.engine.cascade.scorer import join_cells
from sparkhf.errors import RunStopped, UsageError
from sparkhf.log import log_warnings, logger
from sparkhf.settings.distilling import DistillSettings, settings_of_teacher
from sparkhf.spark.cluster.caching import cached
from sparkhf.spark.cluster.work_dir import shared_folder
from sparkhf.spark.io.cells import input_cells
from sparkhf.spark.io.columns import with_aliases
from sparkhf.spark.io.output import Output
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.distill.sampling import HASH, Population
from sparkhf.spark.jobs.infer.description import key_column_name
from sparkhf.spark.jobs.infer.hashing import FINGERPRINT_DIGITS
from sparkhf.spark.jobs.infer.job import ScoringJob
from sparkhf.spark.jobs.infer.on_server import TokenBudget
from sparkhf.spark.jobs.infer.predictions import parse_requests
from sparkhf.spark.udf.models import CheckedModel
from sparkhf.spark.udf.predict import open_model
from sparkhf.tasks.base import Task
from sparkhf.tasks.differences import label_field

RESULT_COLUMN = "prediction"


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


@dataclass(frozen=True)
class LabelledSample:
    """The drawn inputs that the teacher has labelled.

    Attributes:
        rows: Has HASH, "draws", the student's `cell_columns`, the teacher's "label" and its "probabilities".
        draws: For each of their hashes, how often it was drawn.
        label_counts: For each label, the number of draws that have it.
    """

    rows: DataFrame
    cell_columns: list[str]
    draws: Counter[str]
    label_counts: Counter[str]

    def __add__(self, other: "LabelledSample") -> "LabelledSample":
        rows = self.rows.union(other.rows)
        return LabelledSample(rows, self.cell_columns, self.draws + other.draws, self.label_counts + other.label_counts)


class Labelling:
    """Labels the samples of one job, which stay cached until `cleanup` is closed.

    Attributes:
        table: The name or the path of the table of labels.
        paid_rows: The inputs that the teacher has run on, since the table did not have them.
        seconds: The time that this has taken.
    """

    def __init__(
        self, spark: SparkSession, settings: DistillSettings, teacher: CheckedModel, cleanup: ExitStack
    ) -> None:
        self.spark = spark
        self.settings = settings
        # The student learns the probabilities of all labels.
        options = {name: value for name, value in teacher.spec.options.items() if name != "top_k"}
        self.teacher = replace(teacher, spec=replace(teacher.spec, options=options))
        self.cleanup = cleanup
        self.table = settings.teacher_labels or self._name_default_table()
        self.token_budget = TokenBudget(settings.max_tokens_to_spend)
        self.paid_rows = 0
        self.seconds = 0.0
        self.warnings: list[str] = []
        self._check_table_is_this_teachers()

    def _name_default_table(self) -> str:
        work_dir = self.cleanup.enter_context(shared_folder(self.spark, self.settings.work_dir))
        folder = work_dir / f"teacher-labels-{self.teacher.spec.fingerprint[:FINGERPRINT_DIGITS]}"
        return f"file:{folder}" if isinstance(folder, Path) else str(folder)

    def _check_table_is_this_teachers(self) -> None:
        table = Output(self.spark, self.table)
        rows = table.load() if table.delta else None
        if rows is None or not rows.columns:
            return
        key = key_column_name(RESULT_COLUMN)
        if not {HASH, RESULT_COLUMN, key} <= set(rows.columns):
            raise UsageError(f'"teacher_labels" names {table.name}, which holds something else. Choose another table.')
        own_starts = [fingerprint[:FINGERPRINT_DIGITS] for fingerprint in self.teacher.spec.accepted_fingerprints]
        if not rows.where(~sql.substring(key, 1, FINGERPRINT_DIGITS).isin(own_starts)).isEmpty():
            raise UsageError(
                f"{table.name} has the labels of another teacher, or of other options or another precision. Name "
                'another table as "teacher_labels".'
            )

    def label(self, population: Population, draws: Counter[str], purpose: str) -> LabelledSample:
        """Returns the drawn inputs with the teacher's labels. `purpose` is what messages call them."""
        logger.info(f"{draws.total():,} rows are drawn to {purpose}. The teacher labels those that {self.table} lacks.")
        sample = self.cleanup.enter_context(population.fetch(draws))
        self._run_scoring_job(sample, population.input_columns, len(draws))
        task = self.teacher.task
        cells = student_cells(sample, population.input_columns, task)
        cell_columns = [f"text{index}" for index in range(len(cells))]
        result = sql.col(RESULT_COLUMN)
        label = result[label_field(bool(task.allowed_texts))]
        stored = Output(self.spark, self.table).load().where(label.isin(list_labels(task)))
        rows = sample.join(stored.select(HASH, RESULT_COLUMN), HASH).select(
            HASH,
            "draws",
            *with_aliases(cells, cell_columns),
            label.alias("label"),
            _probabilities(result, label, task).alias("probabilities"),
        )
        rows = self.cleanup.enter_context(cached(rows))
        labelled = LabelledSample(rows, cell_columns, Counter(), Counter())
        for input_hash, count, name in rows.select(HASH, "draws", "label").collect():
            labelled.draws[input_hash] = count
            labelled.label_counts[name] += count
        if failed := draws.total() - labelled.draws.total():
            problem = f"The teacher could not label {failed:,} of the {draws.total():,} rows to {purpose}"
            if not labelled.draws:
                raise RunStopped(f"{problem}. Their errors are in {self.table}.")
            self.warnings += log_warnings([f"{problem}. They are left out, and the promise is not about such rows."])
        return labelled

    def _run_scoring_job(self, sample: DataFrame, input_columns: list[str], input_count: int) -> None:
        started = time.monotonic()
        teacher_settings = settings_of_teacher(self.settings.model_values)
        given = {name: value for name, value in teacher_settings if name in teacher_settings.model_fields_set}
        given |= {"input": sample.drop("draws"), "column": input_columns, "key": HASH, "select": HASH}
        given |= {"output": self.table, "max_error_rate": self.settings.max_error_rate}
        # With "limit", the job deletes none of the labels of other samples.
        settings, (request,) = parse_requests({**given, "limit": input_count})
        with ExitStack() as cleanup:
            # Rows that are chosen for being hard have other labels than those that are drawn at random.
            job = ScoringJob(settings, [replace(request, warns_of_shifts=False)], cleanup)
            job.models[RESULT_COLUMN] = self.teacher
            job.token_budget = self.token_budget
            summary = job.execute()
        self.paid_rows += summary.scored
        self.seconds += time.monotonic() - started
        self.warnings += summary.warnings


def student_cells(sample: DataFrame, input_columns: list[str], task: Task) -> list[Column]:
    """Returns what the student reads of each row, just as `CascadeScorer` will give it."""
    cells = input_cells(Input(sample, "the sample"), input_columns, task.columns)
    if not task.allowed_texts:
        return cells
    return [sql.udf(lambda *row: join_cells(row), "binary", useArrow=False)(*cells)]


def count_student_cells(task: Task, column_count: int) -> int:
    """Returns how many cells `student_cells` gives for that many columns."""
    if task.allowed_texts:
        return 1
    return task.columns.filled.least if task.columns.template else column_count


def _probabilities(result: Column, label: Column, task: Task) -> Column:
    """Returns the map that the student learns. Its greatest value is always that of the teacher's label."""
    certain = sql.create_map(label, sql.lit(1.0))
    if task.allowed_texts or getattr(task, "function_to_apply", None) == "none":
        return certain
    scores = result["scores"].cast("map<string,double>")
    if threshold := getattr(task, "two_label_threshold", None):
        # The odds are scaled so that they are even at the threshold.
        scores = sql.transform_values(
            scores,
            lambda name, score: (
                score / sql.when(name == threshold.positive, threshold.value).otherwise(1 - threshold.value)
            ),
        )
    return sql.when(result["score"] > 0, scores).otherwise(certain)
