"""Decides which validation and test splits the prepare job takes from the training rows, and which rows they get."""

from collections.abc import Collection, Mapping

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import BinaryType, StringType

from sparkhf.errors import UsageError
from sparkhf.settings.training import DEFAULT_VALIDATION_FRACTION, PrepareSettings
from sparkhf.spark.io.columns import exact_column, find_column
from sparkhf.spark.io.tables import Input
from sparkhf.spark.labels.stratify import with_split


def held_out_fractions(settings: PrepareSettings, input_splits: Collection[str], input_name: str) -> dict[str, float]:
    """Returns the share of the training rows to take for each split that the input lacks."""
    fractions = {}
    for split, fraction in (("validation", settings.validation_fraction), ("test", settings.test_fraction)):
        input_has_split = any(name.startswith(split) for name in input_splits)
        if fraction and input_has_split:
            raise UsageError(f'{input_name} has its own {split} split, so "{split}_fraction" does not apply.')
        if fraction:
            fractions[split] = fraction
        elif fraction is None and not input_has_split:
            fractions[split] = DEFAULT_VALIDATION_FRACTION
    return fractions


def assign_splits(
    train: Input, settings: PrepareSettings, fractions: Mapping[str, float], stratifies: bool
) -> DataFrame:
    """Returns the training rows with the column `stratify.SPLIT`, which holds "train" or a name in `fractions`."""
    group_columns = _group_columns(train, settings)
    stratum = find_column(train, settings.label) if stratifies else sql.lit(0)
    return with_split(train.rows, stratum, group_columns, fractions, settings.seed)


def _group_columns(train: Input, settings: PrepareSettings) -> list[Column]:
    """Returns the columns whose equal values stay in one split, so that no duplicate leaks into a held-out split.

    Unless the user names them, they are the text and binary columns, or else all columns, but never the label.
    """
    if settings.column:
        return [find_column(train, name) for name in settings.column]
    other_fields = [field for field in train.rows.schema if field.name.casefold() != settings.label.casefold()]
    if not other_fields:
        raise UsageError(f'{train.name} has no column but "{settings.label}".')
    content_fields = [field for field in other_fields if isinstance(field.dataType, StringType | BinaryType)]
    return [exact_column(field.name) for field in content_fields or other_fields]
