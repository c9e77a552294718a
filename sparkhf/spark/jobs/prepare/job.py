"""Runs the prepare job, which turns a dataset or files into Delta tables, one for each split."""

import time
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from sparkhf.errors import UsageError, quote_names, without_password
from sparkhf.log import log_warnings, logger
from sparkhf.settings.base import parse_settings
from sparkhf.settings.training import PrepareSettings
from sparkhf.spark.cluster.caching import cached
from sparkhf.spark.cluster.connect import is_dataframe
from sparkhf.spark.cluster.scratch_tables import scratch_tables_in
from sparkhf.spark.cluster.work_dir import scratch_folder
from sparkhf.spark.io.catalogs import has_in_memory_catalog
from sparkhf.spark.io.output import Output
from sparkhf.spark.io.readers.for_prepare import may_be_catalog_name, read_splits
from sparkhf.spark.io.readers.listing import SkippedFiles
from sparkhf.spark.io.readers.reading import Reading
from sparkhf.spark.io.table_names import is_path
from sparkhf.spark.io.tables import IN_MEMORY_CATALOG_WARNING, Input, job_session
from sparkhf.spark.jobs.prepare.held_out import assign_splits, held_out_fractions
from sparkhf.spark.jobs.prepare.label_column import (
    can_stratify_by_label,
    check_labels,
    with_default_label,
    with_label_names,
)
from sparkhf.spark.jobs.prepare.stale_splits import find_stale_tables, split_table_name
from sparkhf.spark.labels.stratify import SPLIT


@dataclass(frozen=True)
class PrepareSummary:
    """The result of `sparkhf.prepare`.

    Attributes:
        tables: The path or catalog name of each split's table, by the split's name, such as "train".
        rows: The number of rows in each split, by the split's name.
        labels: The names of the classes. It is empty if "stratify" is false, or if the labels are not classes of
            whole rows, such as amounts, entities or text.
        seconds: The time of the whole job.
        warnings: The warnings that were logged.
        skipped_files: The files in the input's folder or pattern that were not read, by kind.
    """

    tables: dict[str, str]
    rows: dict[str, int]
    labels: list[str]
    seconds: float
    warnings: list[str]
    skipped_files: list[SkippedFiles] = field(default_factory=list)


def run_prepare(**given: Any) -> PrepareSummary:
    """Runs the job with the settings that the user gave. `sparkhf.prepare` describes them."""
    started = time.monotonic()
    settings = parse_settings(PrepareSettings, given)
    spark = _open_session(settings)
    input_name = without_password(settings.input) if isinstance(settings.input, str) else "the DataFrame"

    # The scratch folders and the cached rows last until every table is written.
    with ExitStack() as resources:
        reading = Reading(spark, lambda: resources.enter_context(scratch_folder(spark, settings.work_dir, "prepare-")))
        splits, skipped_files = _read_input(reading, settings, input_name)
        reading_warnings = log_warnings(reading.warnings)
        train = Input(splits["train"], input_name)
        settings = with_default_label(settings, train)
        fractions = held_out_fractions(settings, splits, input_name)
        if train.rows.isEmpty():
            raise UsageError(f"{input_name} has no rows to train on.")
        stratifies = can_stratify_by_label(train, settings)
        class_names, warnings = check_labels(train, settings) if stratifies else ([], [])

        outputs = {split: _open_output(spark, settings.output, split) for split in (*splits, *fractions)}
        warnings += _check_outputs(outputs, splits, input_name, settings.overwrite)
        stale_tables = find_stale_tables(spark, settings.output, outputs, settings.overwrite)
        _check_stale_tables(stale_tables, splits, input_name)

        resources.enter_context(scratch_tables_in(outputs["train"].schema_name))
        if fractions:
            assigned_rows = resources.enter_context(cached(assign_splits(train, settings, fractions, stratifies)))
            splits.update(_separate_splits(assigned_rows, held_out_splits=fractions))
        splits = _cache_with_label_names(splits, settings, resources)
        # All splits are read before any is written, so that a bad file leaves every table as it was.
        row_counts = {split: rows.count() for split, rows in splits.items()}
        _check_splits_have_rows(row_counts, fractions, input_name)

        # The stale tables go first, so that not even a killed run leaves them beside the new splits.
        warnings += _remove_stale_tables(stale_tables)
        warnings += _write_splits(splits, outputs, row_counts, input_name, settings.seed)

    warnings += _catalog_warnings(spark, settings.output)
    return PrepareSummary(
        tables={split: output.name for split, output in outputs.items()},
        rows=row_counts,
        labels=class_names,
        seconds=round(time.monotonic() - started, 1),
        warnings=reading_warnings + log_warnings(warnings),
        skipped_files=skipped_files,
    )


def _open_session(settings: PrepareSettings) -> SparkSession:
    """Checks the type of the input, and returns the session that can read it and write the output."""
    if is_dataframe(settings.input):
        return job_session(settings.input, settings.output)
    if not isinstance(settings.input, str):
        raise UsageError(f"The input must be a hub id, a path or a Spark DataFrame, not {type(settings.input)}.")
    # Any other input is left out, since a hub id would be taken for a catalog name.
    return job_session(settings.input if may_be_catalog_name(settings.input) else None, settings.output)


def _read_input(
    reading: Reading, settings: PrepareSettings, input_name: str
) -> tuple[dict[str, DataFrame], list[SkippedFiles]]:
    """Returns the rows of each split, and the files that are not read. A single split is "train", whatever its name."""
    splits, skipped_files = read_splits(reading, settings)
    if len(splits) == 1:
        (rows,) = splits.values()
        return {"train": rows}, skipped_files
    if "train" not in splits:
        raise UsageError(f"{input_name} has the splits {quote_names(splits)}, and none for training.")
    return splits, skipped_files


def _open_output(spark: SparkSession, output: str, split: str) -> Output:
    """Returns the table for a split. If a killed run left it half removed, the removal is finished first."""
    name = split_table_name(output, split)
    table = Output(spark, name)
    if table.is_half_removed():
        table.remove()
        return Output(spark, name)
    return table


def _check_outputs(
    outputs: Mapping[str, Output], input_splits: Mapping[str, DataFrame], input_name: str, overwrite: bool
) -> list[str]:
    """Refuses an output whose writing would destroy something. Returns warnings for what `overwrite` will drop."""
    warnings = []
    for split, output in outputs.items():
        for rows in input_splits.values():
            output.check(Input(rows, input_name), overwrite, job="prepare")
        # A split that the input lacks will be taken from the training rows, and have their columns.
        written_columns = input_splits.get(split, input_splits["train"]).columns
        added_columns = output.ownership.columns_added_by_others(written_columns)
        warnings += output.check_added_columns(added_columns, overwrite)
    return warnings


def _check_stale_tables(stale_tables: list[Output], input_splits: Mapping[str, DataFrame], input_name: str) -> None:
    """Refuses to remove a table that the input is read from."""
    for table in stale_tables:
        for rows in input_splits.values():
            table.check_is_not_input(Input(rows, input_name))


def _separate_splits(assigned_rows: DataFrame, held_out_splits: Collection[str]) -> dict[str, DataFrame]:
    """Returns the rows of "train" and of each held-out split, as the column SPLIT assigns them."""
    return {
        split: assigned_rows.where(assigned_rows[SPLIT] == split).drop(SPLIT) for split in ("train", *held_out_splits)
    }


def _cache_with_label_names(
    splits: Mapping[str, DataFrame], settings: PrepareSettings, resources: ExitStack
) -> dict[str, DataFrame]:
    """Returns each split as it will be written, cached until `resources` is closed."""
    return {split: resources.enter_context(cached(with_label_names(rows, settings))) for split, rows in splits.items()}


def _check_splits_have_rows(row_counts: Mapping[str, int], held_out_splits: Collection[str], input_name: str) -> None:
    for split in ("train", *held_out_splits):
        if not row_counts[split]:
            raise UsageError(
                f'{input_name} has too few different rows for a {split} split. Change the fractions, or "column".'
            )


def _remove_stale_tables(stale_tables: list[Output]) -> list[str]:
    """Removes the tables, and returns a warning for each."""
    warnings = []
    for table in stale_tables:
        table.remove()
        warnings.append(f"{table.name} is removed: this run has no such split, and its rows may be in the others.")
    return warnings


def _write_splits(
    splits: Mapping[str, DataFrame],
    outputs: Mapping[str, Output],
    row_counts: Mapping[str, int],
    input_name: str,
    seed: int,
) -> list[str]:
    """Replaces each split's table, and returns warnings for the edits of others that this writes over."""
    warnings = []
    for split, rows in splits.items():
        output = outputs[split]
        output.replace(rows, record={"job": "prepare", "input": input_name, "split": split, "seed": seed})
        logger.info(f"{output.name}: {row_counts[split]:,} rows")
        warnings += output.ownership.edit_warnings()
    return warnings


def _catalog_warnings(spark: SparkSession, output: str) -> list[str]:
    """Returns a warning if the tables are in a catalog that will forget them."""
    # A name of three parts is in another catalog.
    is_in_session_catalog = not is_path(output) and output.count(".") < 2
    return [IN_MEMORY_CATALOG_WARNING] if is_in_session_catalog and has_in_memory_catalog(spark) else []
