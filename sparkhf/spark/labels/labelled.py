"""Selects the rows of a table that have both an input and a label, and holds some of them out for validation."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError
from sparkhf.settings.training import LabelSettings
from sparkhf.spark.cluster.caching import cached
from sparkhf.spark.io.cells import default_columns, holds_words, input_cells
from sparkhf.spark.io.columns import find_column, with_aliases
from sparkhf.spark.io.label_metadata import names_in_metadata
from sparkhf.spark.io.tables import Input
from sparkhf.spark.labels.readers import label_reader_for
from sparkhf.spark.labels.readers.base import Labels
from sparkhf.tasks.base import Columns, Task

HASH_RANGE = 1_000_000

JobSettings = TypeVar("JobSettings", bound=LabelSettings)


@dataclass(frozen=True)
class LabelledRows:
    """The usable rows of a labelled table.

    Attributes:
        rows: Has the `input_columns`, "label" as the task's reader gives it, and "split_hash", below HASH_RANGE. If the
            input was an array of words, it also has "word_lengths", by which word tags become character spans.
            With soft labels, it also has their "probabilities".
        input_columns: The columns that the model reads: "text0", "text1" and so on. Images have the same names,
            which are part of the fingerprint that finds a stored checkpoint.
        labels: What the reader made of the label column.
        unlabelled: How many rows were left out for having no label.
        rows_without_input: How many labelled rows were left out for having a null input.
        left_out: The rows of both kinds, with the same columns.
    """

    rows: DataFrame
    input_columns: list[str]
    labels: Labels
    unlabelled: int
    rows_without_input: int
    left_out: DataFrame

    def split(self, fraction: float) -> tuple["LabelledRows", "LabelledRows"]:
        """Returns the rows to train on, and about `fraction` of the rows to validate on."""
        is_held_out = sql.col("split_hash") < round(fraction * HASH_RANGE)
        return replace(self, rows=self.rows.where(~is_held_out)), replace(self, rows=self.rows.where(is_held_out))

    @cached_property
    def class_counts(self) -> dict[str, int]:
        """How often each class occurs. It is empty for labels that have no classes."""
        if self.labels.classes is None:
            return {}
        occurrences = self.rows.select(sql.explode(self.labels.classes).alias("name"))
        return dict(occurrences.groupBy("name").count().collect())


def columns_of(task: type[Task] | Task, settings: LabelSettings) -> Columns:
    """Returns the input columns that a labelled table has for the task."""
    return label_reader_for(task).input_columns(getattr(settings, "template", None))


def with_task_defaults(
    settings: JobSettings, source: Input, task: type[Task] | Task, trained_on: Mapping[str, Any]
) -> JobSettings:
    """Fills in the settings that the user left out and that depend on the task.

    Those are the input and label columns, the metric, and "problem", which is the kind of labels.

    `trained_on` has the "column" and "label" that the model was trained on, if they are known.
    """
    reader = label_reader_for(task)
    update: dict[str, Any] = {}
    given = settings.model_fields_set
    columns = columns_of(task, settings)
    if "column" not in given:
        update["column"] = default_columns(source, [trained_on.get("column"), *columns.usual])
    else:
        update["column"] = columns.completed(settings.column)
    columns.check(task.name, len(update["column"]))
    if "label" not in given:
        text_count = columns.filled.least if columns.template else len(update["column"])
        update["label"] = reader.default_label(source, trained_on.get("label"), text_count)
    problem = reader.find_problem(source, settings.model_copy(update=update))
    if problem:
        update["problem"] = problem
    # Training and promotion always have a metric. Evaluation has one only if the user names it.
    needs_metric = getattr(settings, "metric", None) is not None
    if needs_metric and "metric" not in given:
        update["metric"] = reader.default_metric(source, settings.model_copy(update=update))
    return settings.model_copy(update=update)


def with_model_labels(settings: JobSettings, task: Task) -> JobSettings:
    """Lets the model decide how to read its labels, where the table alone leaves that open."""
    reader = label_reader_for(task)
    update = {"problem": settings.problem or reader.model_problem()}
    if settings.minus_one == "auto" and "-1" in reader.model_labels:
        update["minus_one"] = "label"
    return settings.model_copy(update=update)


def select_labelled(
    source: Input,
    settings: LabelSettings,
    task: type[Task] | Task,
    group: Sequence[str] = (),
    carried: Sequence[Column] = (),
) -> DataFrame:
    """Returns the columns that `open_labelled` reads. It checks their names and types without running a Spark job.

    Rows with equal values in the `group` columns are held out together. A row with only nulls there goes by its input.
    The `carried` columns stay with each row. Their names start with "_".
    """
    task_columns = columns_of(task, settings)
    cells = input_cells(source, settings.column, task_columns)
    input_columns = [f"text{index}" for index in range(len(cells))]
    columns = with_aliases(cells, input_columns)
    if task_columns.takes_words and holds_words(source, settings.column[0]):
        words = find_column(source, settings.column[0])
        lengths = sql.transform(words, lambda word: sql.coalesce(sql.length(word), sql.lit(0)))
        columns.append(lengths.alias("word_lengths"))
    reader = label_reader_for(task)
    label = reader.select_label(source, settings.label, cells)
    groups = [find_column(source, name).cast("string") for name in group]
    split_hash = _split_hash(reader.held_out_by(cells), groups)
    selected = source.rows.select(*columns, label.alias("label"), split_hash.alias("split_hash"), *carried)
    return reader.arrange(selected, input_columns)


def _split_hash(cells: Sequence[Column], groups: Sequence[Column]) -> Column:
    """Returns the number that decides whether a row is held out.

    It depends on nothing but the row, not even the seed, so that no model is ever compared on rows that it was trained
    on. Registered models record their split, so this function is part of their stored format.
    """
    hashed = sql.xxhash64(*cells)
    if groups:
        hashed = sql.when(sql.coalesce(*groups).isNull(), hashed).otherwise(sql.xxhash64(*groups))
    return sql.pmod(hashed, sql.lit(HASH_RANGE))


def validation_label_names(selected: DataFrame, asked: list[str], trained_with: list[str]) -> list[str]:
    """Returns the "label_names" to read validation rows with, so that their numbers mean the right classes.

    The names that the user `asked` for come first, then the column's own, and last those of the training table.
    """
    if asked:
        return asked
    has_own_names = bool(names_in_metadata(selected.schema["label"]))
    return [] if has_own_names else trained_with  # With no names given, the reader takes the column's own.


@contextmanager
def open_labelled(
    selected: DataFrame, settings: LabelSettings, task: type[Task] | Task, table_name: str
) -> Iterator[LabelledRows]:
    """Reads the labels of what `select_labelled` returned. The rows stay cached while the block runs."""
    with cached(selected) as selected:
        labels = label_reader_for(task).read(selected, settings, f'Column "{settings.label}" of {table_name}')
        rows = selected if labels.probabilities is None else selected.withColumn("probabilities", labels.probabilities)
        rows = rows.withColumn("label", labels.value)
        input_columns = [name for name in selected.columns if name.startswith("text")]
        has_label = sql.col("label").isNotNull()
        has_input = sql.lit(True)
        for name in input_columns:
            has_input &= sql.col(name).isNotNull()
        counts = rows.agg(*map(sql.count_if, (has_label & has_input, ~has_label, has_label & ~has_input)))
        usable, unlabelled, without_input = counts.collect()[0]
        if not usable:
            raise UsageError(
                f"No row of {table_name} has both an input and a label: {unlabelled:,} are unlabelled (null or -1), "
                f"and {without_input:,} more have no input."
            )
        is_usable = has_label & has_input
        yield LabelledRows(
            rows.where(is_usable), input_columns, labels, unlabelled, without_input, left_out=rows.where(~is_usable)
        )
