"""The table that "run_log" names. It gets the rows of `history` for every run, whether that published or not."""

import time
from collections.abc import Mapping
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from sparkhf.errors import RunStopped, UsageError, first_line
from sparkhf.log import log_warnings
from sparkhf.settings.scoring import InferSettings
from sparkhf.spark.io.output import FORMAT_VERSIONS, Output
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.infer.guards import TooManyErrors
from sparkhf.spark.jobs.infer.history_rows import CASCADE_COLUMN_TYPES, COLUMN_TYPES, list_rows, to_dataframe
from sparkhf.spark.jobs.infer.outcome import Outcome
from sparkhf.spark.jobs.infer.races import DELTA_WRITE_CONFLICT
from sparkhf.spark.jobs.infer.run_counts import counts_as_record


class RunLog:
    """Appends each run of a job to a Delta table, which any number of jobs may share.

    Creating it raises UsageError if the name is that of something else.
    """

    def __init__(self, spark: SparkSession, settings: InferSettings) -> None:
        assert settings.run_log
        self.output_name = settings.output
        self.table = table = Output(spark, settings.run_log)
        output = Output(spark, settings.output)
        if (table.path or table.name.lower()) == (output.path or output.name.lower()):
            raise UsageError('"run_log" is the output. Name a table of its own.')
        if not table.exists:
            table.check_schema_exists()
            return
        columns = table.load().columns if table.delta else None
        is_empty = table.is_unfinished() if columns is None else not columns
        if not is_empty and not COLUMN_TYPES.keys() - CASCADE_COLUMN_TYPES <= set(columns or ()):
            raise UsageError(f'"run_log" names {table.name}, which exists and is no run log. Choose another table.')
        newest_record = next((commit.record for commit in table.commits() if commit.record), {})
        if newest_record.get("format", 1) > FORMAT_VERSIONS["run_log"]:
            raise UsageError(
                f"{table.name} has format {newest_record['format']}, from a newer sparkhf. Upgrade this one."
            )

    def check_is_not_input(self, source: Input) -> None:
        self.table.check_is_not_input(source)

    def append(self, outcome: Outcome, models: Mapping[str, Mapping[str, Any]], error: BaseException | None) -> None:
        """Adds a row for each prediction of a run that has ended, or that has raised `error`.

        `models` has the "model", "task" and "fingerprint" of those that were opened. A failure is only a warning.
        """
        record = {
            "run": outcome.run_id,
            "input_version": outcome.input_version,
            "predictions": models,
            **counts_as_record(outcome),
        }
        status, reason = _describe_end(outcome, error)
        version = outcome.version if outcome.has_published else None
        rows = list_rows(record, self.output_name, round(time.time() * 1000), version, status, reason)
        try:
            self._write(rows)
        except (PySparkException, Py4JJavaError, UsageError) as failure:
            cause = first_line(getattr(failure, "java_exception", failure))
            outcome.warnings += log_warnings([f"The run could not be added to {self.table.name}: {cause}"])

    def _write(self, rows: list[dict[str, Any]], may_retry: bool = True) -> None:
        spark = self.table.spark
        try:
            Output(spark, self.table.name).append(to_dataframe(spark, rows).coalesce(1), {"job": "run_log"})
        except (PySparkException, Py4JJavaError) as error:
            # Appends never conflict, but two jobs may create the table at once.
            if not (may_retry and DELTA_WRITE_CONFLICT.search(f"{type(error)} {error}")):
                raise
            self._write(rows, may_retry=False)


def _describe_end(outcome: Outcome, error: BaseException | None) -> tuple[str, str | None]:
    """Returns a run's status and the reason for it. Most errors may quote a row, so only their type is given."""
    if outcome.has_published:
        return "published", None
    if error is None:
        return "unchanged", None
    if isinstance(error, RunStopped):
        return "stopped", error.without_examples if isinstance(error, TooManyErrors) else str(error)
    return "stopped" if isinstance(error, KeyboardInterrupt) else "failed", type(error).__name__
