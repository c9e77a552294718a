"""The job that turns a dataset or files into Delta tables, one for each split."""

import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql
from pyspark.sql import types as kinds

from sparkhf.errors import UsageError, quote_names, without_password
from sparkhf.log import log_warnings, logger
from sparkhf.settings.base import parse_settings
from sparkhf.settings.training import LabelSettings, PrepareSettings
from sparkhf.spark.cluster.caching import cached
from sparkhf.spark.cluster.connect import is_dataframe
from sparkhf.spark.cluster.work_dir import scratch_folder
from sparkhf.spark.io.cells import default_columns, holds_words, type_of
from sparkhf.spark.io.columns import exact_column, find_column
from sparkhf.spark.io.label_metadata import names_as_metadata, names_in_metadata
from sparkhf.spark.io.output import Output
from sparkhf.spark.io.readers.for_prepare import read_splits
from sparkhf.spark.io.tables import IN_MEMORY_CATALOG_WARNING, Input, has_in_memory_catalog, is_path, job_session
from sparkhf.spark.jobs.prepare.stale_splits import split_table_name, stale_tables
from sparkhf.spark.labels.readers.base import MAX_LABELS
from sparkhf.spark.labels.readers.classifier import read_labels
from sparkhf.spark.labels.stratify import SPLIT, with_split
from sparkhf.tasks import TASKS

VALIDATION_FRACTION = 0.1
TEXT_LABELS = ("answer", "answers", "summary", "completion")


@dataclass(frozen=True)
class PrepareSummary:
    tables: dict[str, str]  # by split
    rows: dict[str, int]
    labels: list[str]
    seconds: float
    warnings: list[str]


def run_prepare(**given: Any) -> PrepareSummary:
    """Runs the job with the settings that the user gave. `sparkhf.prepare` describes them."""
    started = time.monotonic()
    job = parse_settings(PrepareSettings, given)
    if not (isinstance(job.input, str) or is_dataframe(job.input)):
        raise UsageError(f"The input must be a hub id, a path or a Spark DataFrame, not {type(job.input)}.")
    spark = job_session(job.input if is_dataframe(job.input) else None, job.output)
    name = without_password(job.input) if isinstance(job.input, str) else "the DataFrame"

    with ExitStack() as stack:

        def scratch() -> Path:
            return stack.enter_context(scratch_folder(spark, job.work_dir, "prepare-"))

        splits = read_splits(spark, job, scratch)
        if len(splits) == 1:
            splits = {"train": next(iter(splits.values()))}
        if "train" not in splits:
            raise UsageError(f"{name} has the splits {quote_names(splits)}, and none for training.")
        source = Input(splits["train"], name)
        if job.stratify and "label" not in job.model_fields_set:
            job = job.model_copy(
                update={"label": default_columns(source, [[n] for t in TASKS for n in t.usual_labels])[0]}
            )
        fractions = _fractions(job, splits, name)
        if source.rows.isEmpty():
            raise UsageError(f"{name} has no rows to train on.")
        has_classes = not _has_no_classes(source, job)
        labels, warnings = _survey_labels(source, job) if has_classes else ([], [])
        outputs = {split: _open_output(spark, job.output, split) for split in (*splits, *fractions)}
        for split, output in outputs.items():
            for rows in splits.values():
                output.check(Input(rows, name), job.overwrite, job="prepare")
            added = output.ownership.users_columns(splits.get(split, source.rows).columns)
            warnings += output.check_added_columns(added, job.overwrite)
        stale = stale_tables(spark, job.output, outputs, job.overwrite)
        for table in stale:
            for rows in splits.values():
                table.check_is_not_input(Input(rows, name))
        if fractions:
            marked = stack.enter_context(cached(_marked(source, job, fractions, has_classes)))
            splits.update({split: marked.where(marked[SPLIT] == split).drop(SPLIT) for split in ("train", *fractions)})
        splits = {split: stack.enter_context(cached(_named(rows, job))) for split, rows in splits.items()}
        # All are read before any is written, so that a bad file leaves every table as it was.
        counts = {split: rows.count() for split, rows in splits.items()}
        for split in ("train", *fractions):
            if not counts[split]:
                raise UsageError(
                    f'{name} has too few different rows for a {split} split. Change the fractions, or "column".'
                )
        # These go first, so that not even a killed run leaves them beside the new splits.
        for table in stale:
            table.remove()
            warnings.append(f"{table.name} is removed: this run has no such split, and its rows may be in the others.")
        for split, rows in splits.items():
            outputs[split].replace(rows, {"job": "prepare", "input": name, "split": split, "seed": job.seed})
            logger.info(f"{outputs[split].name}: {counts[split]:,} rows")
            warnings += outputs[split].ownership.edit_warnings()

    # A name of three parts is in another catalog.
    if not is_path(job.output) and job.output.count(".") < 2 and has_in_memory_catalog(spark):
        warnings = [*warnings, IN_MEMORY_CATALOG_WARNING]
    tables = {split: output.name for split, output in outputs.items()}
    return PrepareSummary(tables, counts, labels, round(time.monotonic() - started, 1), log_warnings(warnings))


def _open_output(spark: SparkSession, output: str, split: str) -> Output:
    name = split_table_name(output, split)
    if (table := Output(spark, name)).is_half_removed():
        table.remove()
        return Output(spark, name)
    return table


def _fractions(job: PrepareSettings, splits: dict[str, DataFrame], name: str) -> dict[str, float]:
    """The splits to take from the training rows."""
    fractions = {}
    for split, asked in (("validation", job.validation_fraction), ("test", job.test_fraction)):
        present = any(other.startswith(split) for other in splits)
        if asked and present:
            raise UsageError(f'{name} has its own {split} split, so "{split}_fraction" does not apply.')
        if asked or (asked is None and not present):
            fractions[split] = asked or VALIDATION_FRACTION
    return fractions


def _survey_labels(source: Input, job: PrepareSettings) -> tuple[list[str], list[str]]:
    """The label names and warnings that training would find. It refuses now what it would refuse then."""
    rows = source.rows.select(find_column(source, job.label).alias("label"))
    amounts = isinstance(rows.schema[0].dataType, kinds.IntegralType) and rows.distinct().count() > MAX_LABELS
    reading = LabelSettings(label=job.label, label_names=job.label_names, problem="regression" if amounts else None)
    labels = read_labels(rows, reading, f'Column "{job.label}" of {source.name}')
    return ([] if labels.problem == "regression" else labels.names), labels.warnings


def _has_no_classes(source: Input, job: PrepareSettings) -> bool:
    """Entities, answers and text to generate are nothing to survey or stratify by."""
    if not job.stratify:
        return True
    try:
        kind = type_of(source, find_column(source, job.label))
    except UsageError as error:
        raise UsageError(f'{error} For rows with no label, set "stratify" to false.') from None
    if "struct<" in kind.simpleString() or job.label.lower() in TEXT_LABELS:
        return True
    others = [name for name in source.rows.columns if name.lower() != job.label.lower() and holds_words(source, name)]
    as_long = (sql.size(exact_column(name)) == sql.size(find_column(source, job.label)) for name in others)
    return isinstance(kind, kinds.ArrayType) and any(source.rows.where(~same).isEmpty() for same in as_long)


def _marked(source: Input, job: PrepareSettings, fractions: dict[str, float], has_classes: bool) -> DataFrame:
    others = [column for column in source.rows.schema if column.name.casefold() != job.label.casefold()]
    texts = [column for column in others if isinstance(column.dataType, kinds.StringType | kinds.BinaryType)]
    together = [find_column(source, name) for name in job.column] or [exact_column(c.name) for c in texts or others]
    if not together:
        raise UsageError(f'{source.name} has no column but "{job.label}".')
    label = find_column(source, job.label) if has_classes else sql.lit(0)
    return with_split(source.rows, label, together, fractions, job.seed)


def _named(rows: DataFrame, job: PrepareSettings) -> DataFrame:
    """The label column with the names that were given."""
    columns = []
    for column in rows.schema:
        is_label = column.name.casefold() == job.label.casefold()
        names = job.label_names if is_label and job.label_names else names_in_metadata(column)
        metadata = {**column.metadata, **(names_as_metadata(names) if names else {})}
        columns.append(exact_column(column.name).alias(column.name, metadata=metadata))
    return rows.select(*columns)
