"""The label reader of token classification: entities, given as a tag for each word or as spans of characters."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import ArrayType, IntegralType, StringType, StructType

from sparkhf.errors import UsageError, quote_names
from sparkhf.settings.training import LabelSettings
from sparkhf.spark.io.columns import trim_to_null
from sparkhf.spark.io.label_metadata import names_in_metadata
from sparkhf.spark.labels.findings import Findings
from sparkhf.spark.labels.outcomes import sum_outcomes
from sparkhf.spark.labels.readers.base import MAX_LABELS, LabelReader, Labels
from sparkhf.spark.labels.readers.helpers import find_field, in_model_order, map_values
from sparkhf.tasks.inputs.tags import OUTSIDE, entity_spans
from sparkhf.tasks.objectives.base import Objective
from sparkhf.tasks.objectives.entities import Entities
from sparkhf.tasks.parts import ModelParts

# `words` has the offset at which each word starts, and that at which one more would. It is null for character spans.
LABEL_TYPE = "struct<spans:array<struct<start:int,end:int,label:string>>,words:array<int>>"
LABEL_FIELDS = ("label", "type", "tag", "entity_group", "entity")


class EntityReader(LabelReader):
    """Reads a row's entities as LABEL_TYPE. The rows have the text in "text0" and, if it was words, "word_lengths"."""

    def read(self, rows: DataFrame, settings: LabelSettings, description: str) -> Labels:
        column = rows.schema["label"]
        element_type = column.dataType.elementType if isinstance(column.dataType, ArrayType) else None
        tag_names = settings.label_names or names_in_metadata(column)
        if isinstance(element_type, StringType | IntegralType):
            value, names = _read_word_tags(rows, tag_names, description)
        elif isinstance(element_type, StructType):
            value, names = _read_character_spans(rows, element_type, description)
        else:
            raise UsageError(
                f"{description} is {column.dataType.simpleString()}. Entities are an array of tags, one for each word, "
                "or an array of structs with start, end and label."
            )
        if len(names) > MAX_LABELS:
            raise UsageError(f"{description} has over {MAX_LABELS:,} kinds of entity.")
        return Labels(
            self.task.problem,
            value,
            settings.minus_one,
            names=sorted(names),
            warnings=_letter_case_warnings(names, description),
            given_names=tag_names,
            classes=sql.col("label.spans.label"),
        )

    def build_objective(self, rows: DataFrame, labels: Labels, parts: ModelParts) -> Entities:
        tags = [OUTSIDE, *(f"{position}-{name}" for name in labels.names for position in "BI")]
        return Entities(in_model_order(tags, parts.config))

    def rename_classes(self, label: Column, names: Mapping[str, str]) -> Column:
        spans = sql.transform(label["spans"], lambda span: span.withField("label", map_values(span["label"], names)))
        return label.withField("spans", spans)

    def objective_of_model(self, problem: str) -> Entities:
        return Entities([f"B-{name}" for name in self.model_labels])

    def compute_metrics(self, units: DataFrame, objective: Objective) -> dict[str, Findings]:
        return {
            slice_name: Findings(objective.compute_metrics(outcomes, count), confusion=outcomes)
            for slice_name, (outcomes, count) in sum_outcomes(units, objective).items()
        }


def _letter_case_warnings(names: set[str], description: str) -> list[str]:
    by_folded_name = {name.casefold(): name for name in names}
    if repeated := [name for name in names if by_folded_name[name.casefold()] != name]:
        return [f"{description} holds {quote_names(repeated)} in two letter cases, which count as two kinds."]
    return []


def _distinct_elements(rows: DataFrame, arrays: Column) -> list[Any]:
    """Returns the distinct elements of a column of arrays, up to enough tags to be past MAX_LABELS."""
    return [row[0] for row in rows.select(sql.explode(arrays)).distinct().take(2 * MAX_LABELS + 2)]


def _read_word_tags(rows: DataFrame, tag_names: Sequence[str], description: str) -> tuple[Column, set[str]]:
    """Returns the labels, and the kinds of entity in them, from an array with a tag for each word."""
    if "word_lengths" not in rows.columns:
        raise UsageError(f"{description} has a tag for each word, so the text must be an array of those words.")
    label = sql.col("label")
    word_lengths = sql.col("word_lengths")
    complete = rows.where(label.isNotNull() & word_lengths.isNotNull())
    sizes = complete.select(sql.size(label).alias("tags"), sql.size(word_lengths).alias("words"))
    if uneven := sizes.where("tags != words").take(1):
        raise UsageError(
            f"{description} must have a tag for each word, and a row has {uneven[0].tags} for {uneven[0].words} words."
        )
    tags = {value: _normalize_tag(value, tag_names, description) for value in _distinct_elements(rows, label)}

    def to_spans(values: list[Any] | None, lengths: list[int] | None) -> Any:
        if values is None:
            return None
        if lengths is None:
            return [], None
        # The task joins the words with single spaces.
        starts = [0, *accumulate(length + 1 for length in lengths)]
        entities = entity_spans([tags[value] for value in values])
        return [(starts[first], starts[last + 1] - 1, name) for first, last, name in entities], starts

    names = {name for tag in tags.values() for _, _, name in entity_spans([tag])}
    return sql.udf(to_spans, LABEL_TYPE, useArrow=False)(label, word_lengths), names


def _normalize_tag(value: str | int | None, tag_names: Sequence[str], description: str) -> str:
    """Returns a tag such as "B-PER" for any of its spellings: "b_PER", or its number in `tag_names`."""
    if value is None or not str(value).strip():
        raise UsageError(f'{description} has a blank tag. A word outside any entity has the tag "O".')
    if isinstance(value, int) or (tag_names and value.isdigit()):
        if not 0 <= int(value) < len(tag_names):
            raise UsageError(
                f'{description} holds the tag {value}. Give each number\'s name with "label_names", '
                "as in O B-PER I-PER."
            )
        value = tag_names[int(value)]
    tag = value.strip()
    if tag[1:2] in ("-", "_") and tag[0] in "bieslu" + "BIESLU":
        return f"{tag[0].upper()}-{tag[2:]}"
    return OUTSIDE if tag == "o" else tag


def _read_character_spans(rows: DataFrame, struct: StructType, description: str) -> tuple[Column, set[str]]:
    """Returns the labels, and the kinds of entity in them, from an array of structs with start, end and label."""
    name_field = find_field(struct, LABEL_FIELDS)
    if not (name_field and find_field(struct, ["start"]) and find_field(struct, ["end"])):
        raise UsageError(
            f"{description} has the fields {quote_names(struct.names)}, and an entity needs start, end and label."
        )

    def to_span(given: Column) -> Column:
        start = given["start"].cast("int").alias("start")
        end = given["end"].cast("int").alias("end")
        return sql.struct(start, end, trim_to_null(given[name_field]).alias("label"))

    spans = sql.array_sort(sql.array_distinct(sql.transform(sql.array_compact("label"), to_span)))
    _check_spans(rows, spans, description)
    value = sql.struct(spans.alias("spans"), sql.lit(None).cast("array<int>").alias("words"))
    return sql.when(sql.col("label").isNotNull(), value), set(_distinct_elements(rows, spans["label"]))


def _check_spans(rows: DataFrame, spans: Column, description: str) -> None:
    """Refuses an entity that has no label, lies outside its text, or overlaps the one before it."""
    text_length = sql.length(sql.col("text0").cast("string"))
    by_row = rows.select(text_length.alias("size"), spans.alias("spans")).dropna()
    by_span = by_row.select("size", "spans", sql.posexplode("spans").alias("index", "span"))
    span = sql.col("span")
    previous = sql.get("spans", sql.col("index") - 1)
    is_inside = (span["start"] >= 0) & (span["start"] < span["end"]) & (span["end"] <= sql.col("size"))
    fault = (
        sql.when(span["label"].isNull(), "has no label")
        .when(~is_inside.eqNullSafe(True), sql.format_string("does not lie in its text of %d characters", "size"))
        .when(span["start"] < previous["end"], "overlaps another, and a word can have only one label")
    )
    if faulty := by_span.select("span.start", "span.end", fault.alias("fault")).dropna(subset="fault").take(1):
        start, end, reason = faulty[0]
        raise UsageError(f"{description} has an entity from {start} to {end}, which {reason}.")
