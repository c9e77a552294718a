"""Reads a label column, of whatever type, as names, lists of names or numbers."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql import types as kinds

from sparkhf.errors import UsageError, quote_names
from sparkhf.settings.training import LabelSettings
from sparkhf.spark.io.columns import trim_to_null
from sparkhf.spark.io.label_metadata import names_in_metadata

MAX_LABELS = 50_000
# So few whole numbers in a float column may well be classes.
FEW_VALUES = 10
# An integer in its one plain spelling, so that "007" stays a name.
NUMERAL = re.compile(r"0|-?[1-9][0-9]*")
GLUE_UNLABELLED = "-1"


@dataclass(frozen=True)
class Labels:
    problem: str
    value: Column  # null where a row is unlabelled
    minus_one: str  # what it was taken for
    names: list[str] = field(default_factory=list)
    numbers: dict[str, int] = field(default_factory=dict)  # by name, where the table holds numbers for its classes
    warnings: list[str] = field(default_factory=list)
    given_names: list[str] = field(default_factory=list)  # by the setting or the column's metadata


def validation_label_names(rows: DataFrame, asked: list[str], trained_with: list[str]) -> list[str]:
    """The setting "label_names" for validation rows: numbers mean what they did in training, unless they have names."""
    return asked or ([] if names_in_metadata(rows.schema["label"]) else trained_with)


def map_values(key: Column, mapping: Mapping[str, str]) -> Column:
    """`mapping` has every key. Spark searches a map entry by entry, so the usual ones do without."""
    if all(old == new for old, new in mapping.items()):
        return key
    if mapping.keys() == set(places := list(map(str, range(len(mapping))))):
        return sql.from_json(sql.lit(json.dumps([mapping[place] for place in places])), "array<string>")[
            key.cast("int")
        ]
    return sql.from_json(sql.lit(json.dumps(mapping)), "map<string,string>")[key]


def read_targets(rows: DataFrame, settings: LabelSettings, owner: str) -> Labels:
    """The text that a model should generate, as it is written."""
    label = sql.col("label")
    kind = rows.schema["label"].dataType
    if not isinstance(kind, kinds.StringType):
        raise UsageError(f'Column "{settings.label}" of {owner} is {kind.simpleString()}, and the target must be text.')
    value = sql.when(label.rlike(r"\S"), label) if settings.label else label
    return Labels(str(settings.problem), value, settings.minus_one)


def read_labels(rows: DataFrame, settings: LabelSettings, owner: str) -> Labels:
    """`rows` has the user's labels in a column "label". `owner` names the table, for messages."""
    column = rows.schema["label"]
    label = sql.col("label")
    what = f'Column "{settings.label}" of {owner}'
    names = settings.label_names or names_in_metadata(column)
    is_array = isinstance(column.dataType, kinds.ArrayType)
    kind = column.dataType.elementType if isinstance(column.dataType, kinds.ArrayType) else column.dataType
    if not isinstance(kind, kinds.StringType | kinds.BooleanType | kinds.NumericType):
        raise UsageError(f"{what} is {column.dataType.simpleString()}. Labels are text, numbers, booleans or arrays.")
    by_type = "regression" if isinstance(kind, kinds.FractionalType) and not names else "classification"
    problem = settings.problem or ("multi-label" if is_array else by_type)
    if is_array != (problem == "multi-label"):
        raise UsageError(f"{what} is {column.dataType.simpleString()}, which does not suit {problem}.")
    if problem == "regression":
        return _numbers(rows, settings, what)

    if not is_array:
        key = _key(label, kind)
    elif _is_multi_hot(rows, kind):
        places = sql.transform(label, lambda cell, place: sql.when(cell.cast("int") == 1, place.cast("string")))
        key = sql.array_compact(places)
        kind = kinds.IntegerType()
    else:
        key = sql.array_distinct(sql.array_compact(sql.transform(label, lambda cell: _key(cell, kind))))
    found = rows.select((sql.explode(key) if is_array else key).alias("key")).dropna().distinct().take(MAX_LABELS + 1)
    keys = {row[0] for row in found}
    if len(keys) > MAX_LABELS:
        raise UsageError(
            f'{what} has over {MAX_LABELS:,} different labels. If they are amounts, set "problem" to regression.'
        )
    if isinstance(kind, kinds.FractionalType) and (odd := [key for key in keys if not NUMERAL.fullmatch(key)]):
        raise UsageError(f"{what} holds {quote_names(sorted(odd), 3)}, and classes must be whole numbers.")

    negatives = {key for key in keys if NUMERAL.fullmatch(key) and int(key) < 0}
    minus_one = _meaning_of_minus_one(settings, others_negative=bool(negatives - {GLUE_UNLABELLED}))
    warnings = []
    if minus_one == "unlabelled" and GLUE_UNLABELLED in keys:
        keys.remove(GLUE_UNLABELLED)
        unlabelled = sql.array_contains(key, GLUE_UNLABELLED) if is_array else key == GLUE_UNLABELLED
        key = sql.when(~unlabelled, key)
        if settings.minus_one == "auto":
            warnings.append(
                f'{what} holds -1, which is taken for unlabelled. If it is a class, set "minus_one" to label.'
            )
    name_of, numbers = _name(keys, names, kind, what)
    value = sql.transform(key, lambda each: map_values(each, name_of)) if is_array else map_values(key, name_of)
    ordered = list(name_of.values())
    return Labels(problem, value, minus_one, ordered, numbers, warnings + list(_slips(list(name_of), what)), names)


def _key(cell: Column, kind: kinds.DataType) -> Column:
    """A class as text, or null for none."""
    if isinstance(kind, kinds.FractionalType):
        return sql.when(~sql.isnan(cell), sql.regexp_replace(trim_to_null(cell), r"\.0*$", ""))
    return trim_to_null(cell)


def _is_multi_hot(rows: DataFrame, kind: kinds.DataType) -> bool:
    """Whether the arrays have a 0 or 1 for each label, and do not list the labels that a row has."""
    if isinstance(kind, kinds.StringType):
        return False
    size = sql.size("label")
    binary = sql.forall("label", lambda cell: cell.cast("double").isin(0, 1))
    shapes = rows.where(sql.col("label").isNotNull()).select(size, binary).distinct().take(2)
    if len(shapes) == 2 and (isinstance(kind, kinds.BooleanType) or all(n > 2 and ok for n, ok in shapes)):
        raise UsageError("The labels look like a 0 or 1 for each label, but the arrays differ in length or hold nulls.")
    return len(shapes) == 1 and shapes[0][0] > 1 and bool(shapes[0][1])


def _name(keys: set[str], names: list[str], kind: kinds.DataType, what: str) -> tuple[dict[str, str], dict[str, int]]:
    """Each class's name, in the model's order; and by name, the numbers that stand for them in the table."""
    booleans = isinstance(kind, kinds.BooleanType)
    numerals = all(map(NUMERAL.fullmatch, keys))
    if booleans and len(names) not in (0, 2):
        raise UsageError(f"{what} is boolean, so it takes two label names, for false and true.")
    if booleans:
        name_of = dict(zip(("false", "true"), names or ("false", "true"), strict=True))
    elif names and numerals and not (isinstance(kind, kinds.StringType) and keys <= set(names)):
        name_of = {str(number): name for number, name in enumerate(names)}
    else:
        name_of = {key: key for key in names or sorted(keys, key=int if numerals else str)}
    if unnamed := sorted(keys - name_of.keys()):
        raise UsageError(
            f"{what} holds {quote_names(unnamed)}, which its {len(names)} label names do not cover: {quote_names(names)}."
        )
    if booleans:
        return name_of, {name: number for number, name in enumerate(name_of.values())}
    return name_of, {name: int(key) for key, name in name_of.items() if NUMERAL.fullmatch(key)}


def _slips(keys: Sequence[str], what: str) -> Iterator[str]:
    """Warnings of classes that look like slips in typing."""
    last = {key.casefold(): key for key in keys}
    if twins := [key for key in keys if last[key.casefold()] != key]:
        yield f'{what} holds both "{twins[0]}" and "{last[twins[0].casefold()]}", which count as two classes.'
    if blanks := [key for key in keys if re.fullmatch("#?n/a|nan|null", key, re.IGNORECASE)]:
        yield f"{what} holds {quote_names(blanks)}, which counts as a class. If it means no label, make it null."
    words = [key for key in keys if not re.fullmatch(r"[+-]?[0-9]*[.,]?[0-9]+", key)]
    if 0 < len(words) < len(keys) / 2:
        yield f"{what} holds mostly numbers, but also {quote_names(words, 3)}. So it is text, and each value is a class."


def _meaning_of_minus_one(settings: LabelSettings, others_negative: bool) -> str:
    return settings.minus_one if settings.minus_one != "auto" else "label" if others_negative else "unlabelled"


def _numbers(rows: DataFrame, settings: LabelSettings, what: str) -> Labels:
    if settings.label_names:
        raise UsageError('"label_names" does not apply to regression.')
    text = sql.trim(sql.col("label").cast("string"))
    number = sql.expr("try_cast(label AS double)")
    if wrong := rows.where((number.isNull() & (text != "")) | (sql.abs(number) == float("inf"))).take(1):
        raise UsageError(f"{what} holds {quote_names([str(wrong[0].label)])}, and regression needs finite numbers.")
    value = sql.when(~sql.isnan(number), number)
    facts = rows.agg(
        sql.bool_or((value < 0) & (value != -1)),
        sql.bool_or(value == -1),
        sql.bool_and(value % 1 == 0),
        sql.max(value) - sql.min(value),
    )
    others_negative, has_minus_one, whole, spread = facts.collect()[0]
    minus_one = _meaning_of_minus_one(settings, bool(others_negative))
    warnings = []
    if minus_one == "unlabelled" and has_minus_one:
        value = sql.when(value != -1, value)
        if settings.minus_one == "auto":
            warnings.append(
                f'{what} holds -1, which is taken for unlabelled. If it is a value, set "minus_one" to label.'
            )
    if whole and spread < FEW_VALUES and settings.problem is None:
        warnings.append(
            f'{what} holds floats, so this is regression. If they are classes, set "problem" to classification.'
        )
    return Labels("regression", value, minus_one, [settings.label], warnings=warnings)
