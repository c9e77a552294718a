"""Has the scoring job label samples with a cascade's teacher.

The job's output is the table of the teacher's labels. It has the hash of each input and no text, and only grows, so no
later run pays for the same input again.
"""

import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkhf.errors import RunStopped, UsageError, without_password
from sparkhf.log import log_warnings, logger
from sparkhf.settings.distilling import DistillSettings, settings_of_teacher
from sparkhf.spark.cluster.caching import cached
from sparkhf.spark.cluster.work_dir import shared_folder
from sparkhf.spark.io.columns import with_aliases
from sparkhf.spark.io.output import Output
from sparkhf.spark.jobs.distill.sampling import HASH, Population
from sparkhf.spark.jobs.distill.student_rows import soft_label, student_cells, student_column_names
from sparkhf.spark.jobs.distill.teacher import list_labels
from sparkhf.spark.jobs.infer.description import key_column_name
from sparkhf.spark.jobs.infer.hashing import FINGERPRINT_DIGITS
from sparkhf.spark.jobs.infer.job import ScoringJob
from sparkhf.spark.jobs.infer.on_server import TokenBudget
from sparkhf.spark.jobs.infer.predictions import parse_requests
from sparkhf.spark.udf.models import CheckedModel
from sparkhf.tasks.differences import label_field

RESULT_COLUMN = "prediction"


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
        logger.info(
            f"{draws.total():,} rows are drawn to {purpose}, with {len(draws):,} distinct inputs. The teacher is paid "
            f"only for those that have no label yet in {without_password(self.table)}."
        )
        sample = self.cleanup.enter_context(population.fetch(draws))
        self._run_scoring_job(sample, population.input_columns, len(draws))
        task = self.teacher.task
        cells = student_cells(sample, population.input_columns, task)
        cell_columns = student_column_names(task, len(population.input_columns))
        result = sql.col(RESULT_COLUMN)
        label = result[label_field(bool(task.allowed_texts))]
        stored = Output(self.spark, self.table).load().where(label.isin(list_labels(task)))
        rows = sample.join(stored.select(HASH, RESULT_COLUMN), HASH).select(
            HASH,
            "draws",
            *with_aliases(cells, cell_columns),
            label.alias("label"),
            soft_label(result, label, task).alias("probabilities"),
        )
        rows = self.cleanup.enter_context(cached(rows))
        labelled = LabelledSample(rows, cell_columns, Counter(), Counter())
        for input_hash, count, name in rows.select(HASH, "draws", "label").collect():
            labelled.draws[input_hash] = count
            labelled.label_counts[name] += count
        if failed := draws.total() - labelled.draws.total():
            problem = f"The teacher could not label {failed:,} of the {draws.total():,} rows to {purpose}"
            if not labelled.draws:
                raise RunStopped(f"{problem}. Their errors are in {without_password(self.table)}.")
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
