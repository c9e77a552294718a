"""Reads labels that are places in the text: entities, from word tags or character spans, and answers."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql import types as kinds

from sparkhf.errors import UsageError, quote_names
from sparkhf.settings.training import LabelSettings
from sparkhf.spark.io.columns import trim_to_null
from sparkhf.spark.io.label_metadata import names_in_metadata
from sparkhf.spark.labels.classes import MAX_LABELS, Labels
from sparkhf.tasks.inputs.tags import entity_spans

# `words` has where each word starts, and where one more would; it is null for character spans.
ENTITIES = "struct<spans:array<struct<start:int,end:int,label:string>>,words:array<int>>"
LABEL_FIELDS = ("label", "type", "tag", "entity_group", "entity")
START_FIELDS = ("answer_start", "start")


def read_entities(rows: DataFrame, settings: LabelSettings, owner: str) -> Labels:
    """`rows` has "text0", "label" and, if the text was given as words, their "lengths"."""
    column = rows.schema["label"]
    what = f'Column "{settings.label}" of {owner}'
    kind = column.dataType.elementType if isinstance(column.dataType, kinds.ArrayType) else None
    names = settings.label_names or names_in_metadata(column)
    if isinstance(kind, kinds.StringType | kinds.IntegralType):
        if "lengths" not in rows.columns:
            raise UsageError(f"{what} has a tag for each word, so the text must be an array of those words.")
        value, labels = _from_tags(rows, kind, names, what)
    elif isinstance(kind, kinds.StructType):
        value, labels = _from_spans(rows, kind, what)
    else:
        raise UsageError(
            f"{what} is {column.dataType.simpleString()}. Entities are an array of tags, one for each word, or an "
            "array of structs with start, end and label."
        )
    if len(labels) > MAX_LABELS:
        raise UsageError(f"{what} has over {MAX_LABELS:,} kinds of entity.")
    folded = {label.casefold(): label for label in labels}
    twins = [label for label in labels if folded[label.casefold()] != label]
    warnings = [f"{what} holds {quote_names(twins)} in two letter cases, which count as two kinds."] if twins else []
    return Labels("entities", value, settings.minus_one, sorted(labels), warnings=warnings, given_names=names)


def _distinct(rows: DataFrame, arrays: Column) -> list[Any]:
    return [row[0] for row in rows.select(sql.explode(arrays)).distinct().take(2 * MAX_LABELS + 2)]


def _from_tags(rows: DataFrame, kind: kinds.DataType, names: Sequence[str], what: str) -> tuple[Column, set[str]]:
    label = sql.col("label")
    lengths = sql.col("lengths")
    both = rows.where(label.isNotNull() & lengths.isNotNull())
    if uneven := both.select(sql.size(label), sql.size(lengths)).where(sql.size(label) != sql.size(lengths)).take(1):
        raise UsageError(
            f"{what} must have a tag for each word, and a row has {uneven[0][0]} for {uneven[0][1]} words."
        )
    tags = {found: _tag(found, names, what) for found in _distinct(rows, label)}

    def as_spans(own: list[Any] | None, sizes: list[int] | None) -> Any:
        if own is None or sizes is None:
            return None if own is None else ([], None)
        starts = [0, *accumulate(size + 1 for size in sizes)]
        found = entity_spans([tags[each] for each in own])
        return [(starts[first], starts[last + 1] - 1, name) for first, last, name in found], starts

    labels = {name for tag in tags.values() for _, _, name in entity_spans([tag])}
    return sql.udf(as_spans, ENTITIES, useArrow=False)(label, lengths), labels


def _tag(found: str | int | None, names: Sequence[str], what: str) -> str:
    if found is None or not str(found).strip():
        raise UsageError(f'{what} has a blank tag. A word outside any entity has the tag "O".')
    if isinstance(found, int) or (names and found.isdigit()):
        if not 0 <= int(found) < len(names):
            raise UsageError(
                f'{what} holds the tag {found}. Give each number\'s name with "label_names", as in O B-PER I-PER.'
            )
        found = names[int(found)]
    tag = found.strip()
    return (
        f"{tag[0].upper()}-{tag[2:]}"
        if tag[1:2] in ("-", "_") and tag[0] in "bieslu" + "BIESLU"
        else {"o": "O"}.get(tag, tag)
    )


def _field(kind: kinds.StructType, names: Sequence[str]) -> str | None:
    return next((name for name in names if name in map(str.lower, kind.names)), None)


def _from_spans(rows: DataFrame, kind: kinds.StructType, what: str) -> tuple[Column, set[str]]:
    if not ((name := _field(kind, LABEL_FIELDS)) and _field(kind, ["start"]) and _field(kind, ["end"])):
        raise UsageError(f"{what} has the fields {quote_names(kind.names)}, and an entity needs start, end and label.")

    def as_span(given: Column) -> Column:
        places = (given[edge].cast("int").alias(edge) for edge in ("start", "end"))
        return sql.struct(*places, trim_to_null(given[name]).alias("label"))

    spans = sql.array_sort(sql.array_distinct(sql.transform(sql.array_compact("label"), as_span)))
    placed = rows.select(sql.length(sql.col("text0").cast("string")).alias("size"), spans.alias("spans")).dropna()
    each = placed.select("size", "spans", sql.posexplode("spans").alias("place", "span"))
    span = sql.col("span")
    earlier = sql.get("spans", sql.col("place") - 1)
    inside = (span["start"] >= 0) & (span["start"] < span["end"]) & (span["end"] <= sql.col("size"))
    problem = (
        sql.when(span["label"].isNull(), "has no label")
        .when(~inside.eqNullSafe(True), sql.format_string("does not lie in its text of %d characters", "size"))
        .when(span["start"] < earlier["end"], "overlaps another, and a word can have only one label")
    )
    for start, end, why in each.select("span.start", "span.end", problem.alias("why")).dropna(subset="why").take(1):
        raise UsageError(f"{what} has an entity from {start} to {end}, which {why}.")
    value = sql.struct(spans.alias("spans"), sql.lit(None).cast("array<int>").alias("words"))
    return sql.when(sql.col("label").isNotNull(), value), set(_distinct(rows, spans["label"]))


def read_answers(rows: DataFrame, settings: LabelSettings, owner: str) -> Labels:
    """As an array of text and start, which may be null. An empty array says that the context has no answer."""
    whole = kind = rows.schema["label"].dataType
    given = label = sql.col("label")
    if isinstance(kind, kinds.StructType) and isinstance(
        rows.select(label["text"] if _field(kind, ["text"]) else label).schema[0].dataType, kinds.ArrayType
    ):
        start = _field(kind, START_FIELDS)  # SQuAD's struct of arrays
        answers = sql.transform(
            label["text"], lambda text, at: _answer(text, sql.get(label[start], at) if start else None)
        )
    else:
        given, kind = (label, kind.elementType) if isinstance(kind, kinds.ArrayType) else (sql.array(label), kind)
        if isinstance(kind, kinds.StringType):
            answers = sql.transform(given, lambda text: _answer(text, None))
        elif isinstance(kind, kinds.StructType) and (text_field := _field(kind, ("text", "answer"))):
            start = _field(kind, START_FIELDS)
            answers = sql.transform(given, lambda one: _answer(one[text_field], one[start] if start else None))
        else:
            raise UsageError(
                f'Column "{settings.label}" of {owner} is {whole.simpleString()}. Answers are text, or structs with '
                "text and answer_start, or arrays of either."
            )
    value = sql.filter(answers, lambda answer: answer["text"].isNotNull())
    return Labels("answers", sql.when(label.isNotNull(), value), settings.minus_one)


def _answer(text: Column, start: Column | None) -> Column:
    return sql.struct(
        trim_to_null(text).alias("text"), (sql.lit(None) if start is None else start).cast("int").alias("start")
    )
