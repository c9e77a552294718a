"""Finds and checks the label column of the prepare job's input, and stores the names of its classes."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import ArrayType, IntegralType

from sparkhf.errors import UsageError
from sparkhf.settings.training import LabelSettings, PrepareSettings
from sparkhf.spark.io.cells import default_columns, holds_words, type_of
from sparkhf.spark.io.columns import exact_column, find_column
from sparkhf.spark.io.label_metadata import names_as_metadata, names_in_metadata
from sparkhf.spark.io.tables import Input
from sparkhf.spark.labels.readers.base import MAX_LABELS
from sparkhf.spark.labels.readers.classifier import read_labels
from sparkhf.tasks import TASKS

# A label column with one of these names holds free text, and not classes.
FREE_TEXT_LABELS = ("answer", "answers", "summary", "completion")


def with_default_label(settings: PrepareSettings, train: Input) -> PrepareSettings:
    """Returns the settings with a label column. Unless the user named it, it is the first that any task knows."""
    if not settings.stratify or "label" in settings.model_fields_set:
        return settings
    candidates = [[name] for task in TASKS for name in task.usual_labels]
    label = default_columns(train, candidates)[0]
    return settings.model_copy(update={"label": label})


def can_stratify_by_label(train: Input, settings: PrepareSettings) -> bool:
    """Returns whether the splits are to be stratified, and the label column holds classes or numbers to do it by.

    Entities, answers and text to generate are neither.
    """
    if not settings.stratify:
        return False
    try:
        label_type = type_of(train, find_column(train, settings.label))
    except UsageError as error:
        raise UsageError(f'{error} For rows with no label, set "stratify" to false.') from None
    if "struct<" in label_type.simpleString() or settings.label.lower() in FREE_TEXT_LABELS:
        return False
    other_columns = [name for name in train.rows.columns if name.lower() != settings.label.lower()]
    word_columns = [name for name in other_columns if holds_words(train, name)]
    if not isinstance(label_type, ArrayType):
        return True
    return not any(_has_tag_for_each_word(train, settings.label, words) for words in word_columns)


def _has_tag_for_each_word(train: Input, label_column: str, word_column: str) -> bool:
    """Returns whether the two columns' arrays are equally long in every row, as they are for token classification."""
    is_same_length = sql.size(exact_column(word_column)) == sql.size(find_column(train, label_column))
    return train.rows.where(~is_same_length).isEmpty()


def check_labels(train: Input, settings: PrepareSettings) -> tuple[list[str], list[str]]:
    """Returns the class names and the warnings that training would find. Refuses now what training would refuse."""
    rows = train.rows.select(find_column(train, settings.label).alias("label"))
    # Integers with too many different values to be classes are amounts.
    is_regression = isinstance(rows.schema[0].dataType, IntegralType) and rows.distinct().count() > MAX_LABELS
    label_settings = LabelSettings(
        label=settings.label, label_names=settings.label_names, problem="regression" if is_regression else None
    )
    labels = read_labels(rows, label_settings, f'Column "{settings.label}" of {train.name}')
    class_names = [] if labels.problem == "regression" else labels.names
    return class_names, labels.warnings


def with_label_names(rows: DataFrame, settings: PrepareSettings) -> DataFrame:
    """Returns the rows with the setting "label_names" in the label column's metadata. Other class names are kept."""
    columns = []
    for field in rows.schema:
        is_label = field.name.casefold() == settings.label.casefold()
        names = settings.label_names if is_label and settings.label_names else names_in_metadata(field)
        metadata = dict(field.metadata)
        if names:
            metadata.update(names_as_metadata(names))
        columns.append(exact_column(field.name).alias(field.name, metadata=metadata))
    return rows.select(*columns)
