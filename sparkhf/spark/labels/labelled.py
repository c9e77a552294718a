"""A table's usable labelled rows, and the split that holds some of them out."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError
from sparkhf.settings.training import LabelSettings
from sparkhf.spark.cluster.caching import cached
from sparkhf.spark.io.cells import default_columns, holds_words, input_cells
from sparkhf.spark.io.columns import column_or_none, find_column
from sparkhf.spark.io.tables import Input
from sparkhf.spark.labels.classes import Labels, read_labels, read_targets
from sparkhf.spark.labels.spans import read_answers, read_entities
from sparkhf.tasks.base import Task
from sparkhf.tasks.objectives.generation import WHOLE
from sparkhf.tasks.objectives.metrics import OF_TEXTS

HASH_RANGE = 1_000_000
NAMELESS = ("regression", "answers", *OF_TEXTS)
READERS = {"entities": read_entities, "answers": read_answers, **dict.fromkeys(OF_TEXTS, read_targets)}

S = TypeVar("S", bound=LabelSettings)


@dataclass(frozen=True)
class LabelledRows:
    rows: DataFrame  # the cells in `texts`, `label` as Labels gives it, and `lot`, a number below HASH_RANGE
    texts: list[str]
    labels: Labels
    unlabelled: int
    rows_without_input: int

    def split(self, fraction: float) -> tuple["LabelledRows", "LabelledRows"]:
        """The rows to train on, and those held out."""
        held_out = sql.col("lot") < round(fraction * HASH_RANGE)
        return replace(self, rows=self.rows.where(~held_out)), replace(self, rows=self.rows.where(held_out))

    def counts(self) -> dict[str, int]:
        """How many rows have each label."""
        if self.labels.problem in NAMELESS:
            return {}
        several = {"multi-label": "label", "entities": "label.spans.label"}.get(self.labels.problem)
        label = sql.explode(several) if several else sql.col("label")
        return dict(self.rows.select(label.alias("name")).groupBy("name").count().collect())


def with_default_columns(job: S, source: Input, task: type[Task] | Task, trained: Mapping[str, Any]) -> S:
    """With the columns that the user has not named: those that the model was `trained` on, or the task's usual."""
    labels = [[name] for name in (trained.get("label"), *task.usual_labels) if name]
    usual = {
        "column": default_columns(source, [trained.get("column"), *task.columns.usual]),
        "label": default_columns(source, labels)[0],
    }
    if task.problem == "generation" and column_or_none(source, str(usual["label"])) is None:
        usual["label"] = WHOLE
    if task.problem and job.problem not in (None, task.problem):
        raise UsageError(f'"problem" does not apply to {task.name}.')
    own = {"problem": task.problem} if task.problem else {}
    if task.problem in ("entities", "answers") and "metric" in type(job).model_fields and job.metric == "loss":  # type: ignore[attr-defined]
        usual["metric"] = "f1"
    job = job.model_copy(update={**own, **{name: usual[name] for name in usual.keys() - job.model_fields_set}})
    task.columns.check(task.name, len(job.column))
    return job


def select_labelled(
    source: Input, settings: LabelSettings, task: type[Task] | Task, group: Sequence[str] = ()
) -> DataFrame:
    """Checks the columns, without a Spark job."""
    texts = input_cells(source, settings.column, task.columns)
    words = []
    if task.columns.takes_words and holds_words(source, settings.column[0]):
        sizes = sql.transform(
            find_column(source, settings.column[0]), lambda w: sql.coalesce(sql.length(w), sql.lit(0))
        )
        words = [sizes.alias("lengths")]
    if task.generates and settings.label == WHOLE:
        label = sql.when(texts[0].cast("string").rlike(r"\S"), WHOLE)
    else:
        label = find_column(source, settings.label)
    groups = [find_column(source, name).cast("string") for name in group]
    named = (text.alias(f"text{place}") for place, text in enumerate(texts))
    return source.rows.select(*named, *words, label.alias("label"), _lot(texts, groups).alias("lot"))


def _lot(texts: Sequence[Column], groups: Sequence[Column]) -> Column:
    """Depends on nothing but the row, not even the seed, so that no model is ever compared on rows that it saw.

    Registered models record their split, so this belongs to their format.
    """
    drawn = sql.xxhash64(*texts)
    if groups:
        drawn = sql.when(sql.coalesce(*groups).isNull(), drawn).otherwise(sql.xxhash64(*groups))
    return sql.pmod(drawn, sql.lit(HASH_RANGE))


@contextmanager
def open_labelled(selected: DataFrame, settings: LabelSettings, owner: str) -> Iterator[LabelledRows]:
    """Reads what `select_labelled` gave, once for the whole block."""
    with cached(selected):
        texts = [name for name in selected.columns if name.startswith("text")]
        labels = READERS.get(settings.problem or "", read_labels)(selected, settings, owner)
        rows = selected.withColumn("label", labels.value)
        has_label = sql.col("label").isNotNull()
        has_text = sql.lit(True)
        for text in texts:
            has_text &= sql.col(text).isNotNull()
        counted = rows.agg(*map(sql.count_if, (has_label & has_text, ~has_label, has_label & ~has_text)))
        usable, unlabelled, textless = counted.collect()[0]
        if not usable:
            raise UsageError(
                f"No row of {owner} has both text and a label: {unlabelled:,} are unlabelled (null or -1), and "
                f"{textless:,} more have no text."
            )
        yield LabelledRows(rows.where(has_label & has_text), texts, labels, unlabelled, textless)
