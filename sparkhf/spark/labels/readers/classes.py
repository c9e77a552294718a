"""Reads a label column as classes: one name for each row, or an array of names.

A *key* is a class as the table writes it, cast to text, such as "1" or "true". Its *name* is what the model calls it.
"""

import re
from collections.abc import Iterator, Sequence

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import BooleanType, DataType, FractionalType, IntegerType, StringType

from sparkhf.errors import UsageError, quote_names
from sparkhf.settings.training import LabelSettings
from sparkhf.spark.io.columns import trim_to_null
from sparkhf.spark.labels.readers.base import MAX_LABELS, Labels
from sparkhf.spark.labels.readers.helpers import map_values

# An integer in its one plain spelling, so that "007" stays a name.
INTEGER = re.compile(r"0|-?[1-9][0-9]*")
# GLUE and other datasets give their unlabelled rows this label.
MINUS_ONE = "-1"


def read_classes(
    rows: DataFrame, settings: LabelSettings, description: str, problem: str, value_type: DataType, names: list[str]
) -> Labels:
    """Reads the column "label" of `rows`, which holds values of `value_type` or, for "multi-label", arrays of them.

    `names` are the names that the user or the column's metadata give to the classes 0, 1, 2 and so on.
    """
    is_array = problem == "multi-label"
    if is_array:
        key, value_type = _array_keys(rows, value_type)
    else:
        key = _key(sql.col("label"), value_type)
    keys = _distinct_keys(rows, sql.explode(key) if is_array else key, value_type, description)

    has_other_negatives = any(INTEGER.fullmatch(each) and int(each) < -1 for each in keys)
    minus_one = meaning_of_minus_one(settings, has_other_negatives)
    warnings = []
    if minus_one == "unlabelled" and MINUS_ONE in keys:
        keys.remove(MINUS_ONE)
        is_unlabelled = sql.array_contains(key, MINUS_ONE) if is_array else key == MINUS_ONE
        key = sql.when(~is_unlabelled, key)
        if settings.minus_one == "auto":
            warnings.append(
                f'{description} holds -1, which is taken for unlabelled. If it is a class, set "minus_one" to label.'
            )

    name_by_key = _name_classes(keys, names, value_type, description)
    warnings += _typo_warnings(list(name_by_key), description)
    value = sql.transform(key, lambda each: map_values(each, name_by_key)) if is_array else map_values(key, name_by_key)
    return Labels(
        problem,
        value,
        minus_one,
        names=list(name_by_key.values()),
        numbers=_numbers_by_name(name_by_key, value_type),
        warnings=warnings,
        given_names=names,
        classes=sql.col("label") if is_array else sql.array("label"),
    )


def meaning_of_minus_one(settings: LabelSettings, has_other_negatives: bool) -> str:
    """Returns "label" or "unlabelled". Unless the user says, -1 is a label only beside other negative ones."""
    if settings.minus_one != "auto":
        return settings.minus_one
    return "label" if has_other_negatives else "unlabelled"


def _key(cell: Column, value_type: DataType) -> Column:
    """Returns a class as text, or null for none. The float 2.0 gives "2"."""
    if isinstance(value_type, FractionalType):
        return sql.when(~sql.isnan(cell), sql.regexp_replace(trim_to_null(cell), r"\.0*$", ""))
    return trim_to_null(cell)


def _array_keys(rows: DataFrame, value_type: DataType) -> tuple[Column, DataType]:
    """Returns the keys of each row's labels, and the type of the values that those keys stand for."""
    if _is_multi_hot(rows, value_type):
        indices = sql.transform("label", lambda cell, index: sql.when(cell.cast("int") == 1, index.cast("string")))
        return sql.array_compact(indices), IntegerType()
    keys = sql.transform("label", lambda cell: _key(cell, value_type))
    return sql.array_distinct(sql.array_compact(keys)), value_type


def _is_multi_hot(rows: DataFrame, value_type: DataType) -> bool:
    """Returns whether the arrays have a 0 or 1 for each label, and do not list the labels that a row has."""
    if isinstance(value_type, StringType):
        return False
    size = sql.size("label").alias("size")
    is_binary = sql.forall("label", lambda cell: cell.cast("double").isin(0, 1)).alias("is_binary")
    shapes = rows.where(sql.col("label").isNotNull()).select(size, is_binary).distinct().take(2)
    looks_multi_hot = isinstance(value_type, BooleanType) or all(shape.size > 2 and shape.is_binary for shape in shapes)
    if len(shapes) == 2 and looks_multi_hot:
        raise UsageError("The labels look like a 0 or 1 for each label, but the arrays differ in length or hold nulls.")
    return len(shapes) == 1 and shapes[0].size > 1 and bool(shapes[0].is_binary)


def _distinct_keys(rows: DataFrame, key: Column, value_type: DataType, description: str) -> set[str]:
    """Returns the keys that occur. Refuses too many, and floats that are not whole numbers."""
    keys = {row.key for row in rows.select(key.alias("key")).dropna().distinct().take(MAX_LABELS + 1)}
    if len(keys) > MAX_LABELS:
        raise UsageError(
            f'{description} has over {MAX_LABELS:,} different labels. If they are amounts, set "problem" to regression.'
        )
    if isinstance(value_type, FractionalType) and (fractions := [each for each in keys if not INTEGER.fullmatch(each)]):
        raise UsageError(f"{description} holds {quote_names(sorted(fractions), 3)}, and classes must be whole numbers.")
    return keys


def _name_classes(keys: set[str], names: list[str], value_type: DataType, description: str) -> dict[str, str]:
    """Returns the name for each key, in the order of the model's outputs."""
    all_integers = all(map(INTEGER.fullmatch, keys))
    keys_are_the_names = isinstance(value_type, StringType) and keys <= set(names)
    if isinstance(value_type, BooleanType):
        if len(names) not in (0, 2):
            raise UsageError(f"{description} is boolean, so it takes two label names, for false and true.")
        name_by_key = dict(zip(("false", "true"), names or ("false", "true"), strict=True))
    elif names and all_integers and not keys_are_the_names:
        name_by_key = {str(number): name for number, name in enumerate(names)}
    else:
        name_by_key = {key: key for key in names or sorted(keys, key=int if all_integers else str)}
    if unnamed := sorted(keys - name_by_key.keys()):
        raise UsageError(
            f"{description} holds {quote_names(unnamed)}, which its {len(names)} label names do not cover: "
            f"{quote_names(names)}."
        )
    return name_by_key


def _numbers_by_name(name_by_key: dict[str, str], value_type: DataType) -> dict[str, int]:
    """Returns the number that stands for each class in the table. False is 0, and true is 1."""
    if isinstance(value_type, BooleanType):
        return {name: number for number, name in enumerate(name_by_key.values())}
    return {name: int(key) for key, name in name_by_key.items() if INTEGER.fullmatch(key)}


def _typo_warnings(keys: Sequence[str], description: str) -> Iterator[str]:
    """Yields a warning for each kind of class that looks like a slip in typing."""
    by_folded_key = {key.casefold(): key for key in keys}
    if repeated := [key for key in keys if by_folded_key[key.casefold()] != key]:
        other_case = by_folded_key[repeated[0].casefold()]
        yield f'{description} holds both "{repeated[0]}" and "{other_case}", which count as two classes.'
    if missing := [key for key in keys if re.fullmatch("#?n/a|nan|null", key, re.IGNORECASE)]:
        shown = quote_names(missing)
        yield f"{description} holds {shown}, which counts as a class. If it means no label, make it null."
    words = [key for key in keys if not re.fullmatch(r"[+-]?[0-9]*[.,]?[0-9]+", key)]
    if 0 < len(words) < len(keys) / 2:
        yield (
            f"{description} holds mostly numbers, but also {quote_names(words, 3)}. So it is text, and each value is a "
            "class."
        )
