"""The *description* of an output table: its input, its key, and what made each of its columns.

Format 2 has it in the record of every commit, so it changes with the rows and comes back with a RESTORE. A run needs
no other job's settings or model: the description tells it how to hash what that job's predictions read.
"""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from itertools import takewhile
from typing import Any

from sparkhf.spark.io.cells import holds_messages
from sparkhf.spark.io.columns import column_or_none, have_same_names, visible_names
from sparkhf.spark.io.output import Output
from sparkhf.spark.io.table_names import is_path
from sparkhf.spark.io.tables import Input
from sparkhf.tasks import TASKS
from sparkhf.tasks.base import Columns
from sparkhf.tasks.builtin.any_pipeline import AnyPipeline
from sparkhf.tasks.inputs.template import Template


@dataclass(frozen=True)
class CellRule:
    """How a prediction's input columns become the cells that are hashed. `Columns` describes the first five fields.

    Attributes:
        samples: Whether the row's key is one more cell, or None if a record of format 1 does not tell.
        time_zone: The session's time zone, if a template writes a timestamp in it.
    """

    medium: Any = "text"
    takes_words: bool = False
    takes_messages: bool = False
    by_name: bool = False
    template: str | None = None
    samples: bool | None = False
    time_zone: str | None = None

    def as_columns(self, names: Collection[str]) -> Columns:
        return Columns(
            self.medium,
            usual=(tuple(names),),
            takes_words=self.takes_words,
            takes_messages=self.takes_messages,
            by_name=self.by_name,
            template=None if self.template is None else Template(self.template),
        )


@dataclass(frozen=True)
class PredictionRecord:
    """What made a prediction's column.

    Attributes:
        model: The model's name, with its commit or its registered version.
        column: The columns that it reads, in the order of its cells.
        result_columns: The output's column with its results or, if they are flattened, one for each field.
        select: The columns of the input that its job carries. None stands for all.
        cells: How its input is hashed, or None if a record of format 1 does not tell.
        options: Its task's options, "max_length" and "precision". Long values are cut, so they are for people to read.
        where: Its own condition. That is for people too: no run executes SQL that it finds in a table.
        depends_on: The predictions whose results its columns or its condition read.
    """

    model: str
    fingerprint: str
    task: str | None
    column: list[str]
    result_columns: list[str]
    select: list[str] | None
    cells: CellRule | None
    options: dict[str, Any] = field(default_factory=dict)
    where: str | None = None
    depends_on: list[str] = field(default_factory=list)

    def column_names(self, name: str) -> list[str]:
        """Returns all of the output's columns that belong to the prediction of this name."""
        return [*self.result_columns, key_column_name(name)]


@dataclass(frozen=True)
class TableDescription:
    """What an output table holds. Any of its columns that is not among `columns` is its users'.

    Attributes:
        input: The path of the input, or None for a DataFrame or a view.
        input_id: The Delta id of the input, if it is a Delta table.
        input_name: The input's name in lower case, if the job found it in the catalog.
        columns: The columns that sparkhf writes: the carried ones, and those of all predictions.
    """

    input: str | None
    input_id: str | None
    input_name: str | None
    key: list[str]
    columns: list[str]
    predictions: dict[str, PredictionRecord]

    def as_record(self) -> dict[str, Any]:
        return asdict(self)

    def has_input_of(self, other: "TableDescription") -> bool:
        """Returns whether both have the same input: a table that was moved or made anew counts as the same."""
        ours, theirs = ((each.input, each.input_id, each.input_name) for each in (self, other))
        return ours == theirs or any(own is not None and own == their for own, their in zip(ours, theirs, strict=True))

    def has_key_of(self, other: "TableDescription") -> bool:
        return have_same_names(self.key, other.key)

    def means_the_same_as(self, other: "TableDescription") -> bool:
        """Returns whether later runs would act alike on both. Another name for the same model makes no difference."""
        have_same_rules = _without_models(self.predictions) == _without_models(other.predictions)
        return self.has_input_of(other) and self.has_key_of(other) and have_same_rules


def catalog_name(source: Input) -> str | None:
    return source.reference.lower() if source.reference and not is_path(source.reference) else None


def key_column_name(prediction_name: str) -> str:
    return f"{prediction_name}_key"


def _without_models(predictions: Mapping[str, PredictionRecord]) -> dict[str, PredictionRecord]:
    return {name: replace(each, model="", fingerprint="", options={}) for name, each in predictions.items()}


def models_in(record: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Returns the "model", "fingerprint" and "task" of each prediction in a commit's record, of either format."""
    return record["predictions"] if "predictions" in record else {record["output_column"]: record}


def read_description(output: Output, stored_names: list[str], source: Input) -> TableDescription:
    """Returns the description of a table that the job wrote, and that has these columns now."""
    record = output.ownership.record
    if record["format"] == 1:
        return _describe_format_1(output, stored_names, source)
    predictions = {
        name: PredictionRecord(**{**entry, "cells": entry["cells"] and CellRule(**entry["cells"])})
        for name, entry in record["predictions"].items()
    }
    entries = {name: record[name] for name in ("input", "input_id", "input_name", "key", "columns")}
    return TableDescription(**entries, predictions=predictions)


def _describe_format_1(output: Output, stored_names: list[str], source: Input) -> TableDescription:
    """Works the description out from a record of format 1, which names one model, and from the table's columns."""
    record = output.ownership.record
    name = record["output_column"]
    input_names = visible_names(source)
    result_columns = _find_result_columns(name, [each for each in stored_names if each not in input_names])
    prediction_columns = [*result_columns, key_column_name(name)]
    users_columns = output.ownership.columns_added_by_others(prediction_columns, input_names)
    carried = [each for each in stored_names if each not in (*prediction_columns, *users_columns)]
    prediction = PredictionRecord(
        model=record["model"],
        fingerprint=record["fingerprint"],
        task=record.get("task"),
        column=record["column"],
        result_columns=result_columns,
        select=None if set(carried) >= set(input_names) else carried,
        cells=_guess_cell_rule(record, source),
    )
    return TableDescription(
        input=record.get("input"),
        input_id=record.get("input_id"),
        # Such a record says nothing of a view, so that is taken to be the one of this run.
        input_name=None if record.get("input") or source.location else catalog_name(source),
        key=record.get("key", []),
        columns=[*carried, *prediction_columns],
        predictions={name: prediction},
    )


def _find_result_columns(name: str, stored_names: list[str]) -> list[str]:
    """Returns the result's column or else its flattened fields, which stand just before the prediction key."""
    if name in stored_names or key_column_name(name) not in stored_names:
        return [name]
    before_key = stored_names[: stored_names.index(key_column_name(name))]
    return list(takewhile(lambda each: each.startswith(f"{name}_"), reversed(before_key)))[::-1] or [name]


def _guess_cell_rule(record: Mapping[str, Any], source: Input) -> CellRule | None:
    """Returns the rule that follows from a record's task and columns, or None if that depends on its options too."""
    task = next((task for task in TASKS if task.name == record.get("task")), None)
    names = record["column"]
    if task is None or task is AnyPipeline:
        return None
    if not task.generates:
        return CellRule(task.columns.medium, task.columns.takes_words)
    # A prompt's template orders several columns, and the record lacks it.
    if len(names) > 1 or column_or_none(source, names[0]) is None:
        return None
    takes_messages = holds_messages(source, names[0])
    return CellRule(takes_messages=takes_messages, by_name=not takes_messages, samples=None)
