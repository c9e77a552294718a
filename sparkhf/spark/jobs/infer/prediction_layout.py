"""The columns of one of the run's own predictions: those that it reads, and those that hold its results."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pyspark.sql import Column, Window
from pyspark.sql import functions as sql
from pyspark.sql.types import StructType

from sparkhf.errors import UsageError
from sparkhf.spark.io.cells import MAX_CELL_BYTES, type_of
from sparkhf.spark.io.columns import exact_column, filter_input, find_column
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.infer.description import CellRule, PredictionRecord, key_column_name
from sparkhf.spark.jobs.infer.hashing import (
    CORRECTION_MARK,
    FINGERPRINT_DIGITS,
    ModelCells,
    extract_input_hash,
    input_hash,
    row_digest,
    sampling_cell,
)
from sparkhf.spark.jobs.infer.predictions import Prediction
from sparkhf.spark.jobs.infer.sharing import ColumnPlan
from sparkhf.tasks.base import MESSAGES

HEADER_BYTES = 256
# Every commit's record has the options, so one that is longer than this, such as a list of choices, is cut there.
MAX_RECORDED_OPTION_CHARACTERS = 1000
# A condition with one of these may pick other rows tomorrow: it reads the clock, chance, or another table.
UNSTEADY_SQL = re.compile(
    r"\b(current_\w+|curdate|now|localtimestamp|rand\w*|uuid|shuffle|reflect|java_method|select)\b|timestamp\s*\(\s*\)",
    re.IGNORECASE,
)


class ResultColumns(NamedTuple):
    """The prediction key of a table's rows, and their result as a struct, even if the table has it flattened."""

    key: Column
    result: Column


def name_result_columns(prediction: Prediction, key: Column, result: Column) -> dict[str, Column]:
    """Returns the columns that a prediction adds to the output, by name: the result or its fields, and the key."""
    name = prediction.name
    if prediction.settings.flatten:
        columns = {f"{name}_{field}": result[field] for field in prediction.model.fields}
    else:
        columns = {name: result}
    return {**columns, key_column_name(name): key}


def null_result_columns(prediction: Prediction) -> ResultColumns:
    return ResultColumns(sql.lit(None).cast("string"), sql.lit(None).cast(prediction.model.result_type))


class PredictionLayout:
    """Builds the column expressions that hash a prediction's input, and that read and write its results.

    A prediction that depends on no other reads the input's rows. One that does reads rows that are laid out as the
    output's, with the carried columns and the results so far.

    Args:
        prediction: The model and its settings.
        index: A number that no other prediction of the run has.
        readable: Rows of the kind that it reads.
        depends_on: The names of the predictions whose results it reads.
        key_text: The row's key as text, or None if the job has no key.
        plan: What the output has already.

    Attributes:
        fields: The Spark SQL type of each field of the result.
        has_wide_results: Whether results are so large that the stored ones are read only if one can be reused.
        fingerprints: The fingerprints that stand for this model and these options. New results get the first.
        key_prefix: What comes before the input hash in the prediction key of a new result.
        numbers_rows: Whether a row's input hash depends on the other rows.
        read_types: The Spark SQL types of the columns that the model reads.
        former_name: Its name in the output so far, which is its own unless it is renamed.
        hash_name, texts_name, key_name, result_name, old_truncated_name: Its columns in the changes. See changes.py.
    """

    def __init__(
        self,
        prediction: Prediction,
        index: int,
        readable: Input,
        depends_on: list[str],
        key_text: Column | None,
        plan: ColumnPlan,
    ) -> None:
        model = prediction.model
        self.prediction = prediction
        self.model = model
        self.name = prediction.name
        self.message_prefix = prediction.request.message_prefix
        self.settings = prediction.settings
        self.where = prediction.request.where
        self.depends_on = depends_on
        self.key_text = key_text
        self.task = model.task
        self.fields = model.fields
        self.result_type = model.result_type
        self.has_wide_results = "embedding" in model.fields
        self.fingerprints = model.spec.accepted_fingerprints
        self.key_prefix = f"{self.fingerprints[0][:FINGERPRINT_DIGITS]}:"
        self.model_cells = ModelCells(readable, self.settings.column, self.task.columns)
        self.read_types = [
            type_of(readable, find_column(readable, name)).simpleString() for name in self.settings.column
        ]
        filter_input(readable, self.where)  # This refuses a condition that Spark cannot apply.
        # Such a task numbers the rows that have the same prompt, so a new row can change the input of an old one.
        self.numbers_rows = self.task.samples and key_text is None and not self.task.repeats
        if self.numbers_rows and depends_on:
            raise UsageError('To sample from the result of another prediction, give a "key" or a "seed".')
        writes_timestamp = self.task.columns.by_name and any("timestamp" in each for each in self.read_types)
        self.time_zone = readable.rows.sparkSession.conf.get("spark.sql.session.timeZone") if writes_timestamp else None

        self.former_name = plan.former_names.get(self.name, self.name)
        stored_records = plan.stored.predictions if plan.stored else {}
        self._same_model_names = [
            name for name, each in stored_records.items() if each.fingerprint in self.fingerprints
        ]
        self.hash_name = f"hash{index}"
        self.texts_name = f"texts{index}"
        self.key_name = f"key{index}"
        self.result_name = f"result{index}"
        self.old_truncated_name = f"old_truncated{index}"

    @property
    def is_steady(self) -> bool:
        """Whether a row's input hash can change only with the row."""
        return not self.model_cells.are_paths and not UNSTEADY_SQL.search(self.where or "")

    # The input

    def hash_and_texts(self, carried: Sequence[Column]) -> tuple[Column, Column]:
        """Returns the input hash, and a struct of the cells: `text0`, `text1`, ..., which may be images or audio too.

        The hash is null if a cell is null, or the prediction's "where" does not hold.
        """
        extra_cells = [sampling_cell(self._row_identity(carried))] if self.task.samples else []
        cells_hash = self.model_cells.hash(extra_cells, self._correction_mark())
        if self.where is not None:
            cells_hash = sql.when(sql.expr(self.where), cells_hash)
        # A few bytes past the limit make the row an error, and no more of a huge cell need travel.
        max_bytes = MAX_CELL_BYTES[self.task.columns.medium] + len(MESSAGES) + 1
        cells = enumerate([*self.model_cells.cells, *extra_cells])
        return cells_hash, sql.struct(*(sql.substring(cell, 1, max_bytes).alias(f"text{at}") for at, cell in cells))

    def _correction_mark(self) -> Column | None:
        """Returns bytes that are empty, except for an input for which release 0.1.0 may have stored a wrong result."""
        if not self.task.corrected_inputs:
            return None
        # The text that spans lie in is the last cell. Of an image, only the header is looked at.
        cell = self.model_cells.cells[-1]
        if self.task.columns.medium != "text" and not self.model_cells.are_paths:
            cell = sql.substring(cell, 1, HEADER_BYTES)
        is_corrected = cell.cast("string").rlike(self.task.corrected_inputs)
        return sql.when(is_corrected, CORRECTION_MARK).otherwise("").cast("binary")

    def _row_identity(self, carried: Sequence[Column]) -> Column:
        """Returns the row's key. With neither a key nor a seed, it is the row's number among those with its prompt."""
        if self.key_text is not None:
            return self.key_text
        if not self.numbers_rows:
            return sql.lit("")
        prompt_hash = input_hash(self.model_cells.cells)
        digest = row_digest([*carried, prompt_hash.alias(key_column_name(self.name))])
        same_prompt = Window.partitionBy(sql.coalesce(prompt_hash, sql.hex(digest))).orderBy(digest)
        return sql.row_number().over(same_prompt)

    # The results

    def output_columns(self, change: Column) -> dict[str, Column]:
        """Returns its columns of the output by name, from a struct of a change that has its results."""
        return name_result_columns(self.prediction, change[self.key_name], change[self.result_name])

    def stored_columns(self, schema: StructType) -> ResultColumns:
        """Returns its key and result in a table with this schema, or nulls if the table lacks them."""
        return self.find_columns(schema, self.name) or null_result_columns(self.prediction)

    def stored_hash(self, schema: StructType) -> Column:
        return extract_input_hash(self.stored_columns(schema).key)

    def reusable_columns(self, schema: StructType) -> ResultColumns | None:
        """Returns the stored results to look its inputs up in: its own, or those of this model under another name."""
        found = (self.find_columns(schema, name) for name in (self.former_name, *self._same_model_names))
        return next((columns for columns in found if columns is not None), None)

    def find_columns(self, schema: StructType, name: str) -> ResultColumns | None:
        """Returns the key and the result, flattened or not, of the prediction of that name, if it has this type."""
        types = types_by_name(schema)
        key = exact_column(key_column_name(name))
        if key_column_name(name) not in types:
            return None
        if types.get(name) == self.result_type:
            return ResultColumns(key, exact_column(name))
        if all(types.get(f"{name}_{field}") == field_type for field, field_type in self.fields.items()):
            return ResultColumns(key, sql.struct(*(exact_column(f"{name}_{each}").alias(each) for each in self.fields)))
        return None

    def is_from_this_model(self, prediction_key: Column) -> Column:
        """Returns whether a prediction key is of this model and these options, under any of their fingerprints."""
        # They travel as one literal, since there may be hundreds of fingerprints and each literal is a call to the JVM.
        joined = " ".join(fingerprint[:FINGERPRINT_DIGITS] for fingerprint in self.fingerprints)
        accepted = sql.split(sql.lit(joined), " ")
        return sql.array_contains(accepted, sql.substring(prediction_key, 1, FINGERPRINT_DIGITS))

    def is_reusable(self, prediction_key: Column) -> Column:
        """Returns whether a stored result under this key, if it is no error, spares scoring its input again."""
        return sql.lit(True) if self.settings.on_model_change == "keep" else self.is_from_this_model(prediction_key)

    def describe(self) -> PredictionRecord:
        """Returns what the output's description is to say of this prediction."""
        model = self.model
        columns = self.task.columns
        template = columns.template.text if columns.template else None
        options = {**model.spec.options, "max_length": model.spec.max_length, "precision": model.spec.precision}
        *result_columns, _ = name_result_columns(self.prediction, *null_result_columns(self.prediction))
        return PredictionRecord(
            model=model.resolved.name,
            fingerprint=model.spec.fingerprint,
            task=model.spec.task,
            column=list(self.settings.column),
            result_columns=result_columns,
            select=list(self.settings.select) or None,
            cells=CellRule(
                columns.medium,
                columns.takes_words,
                columns.takes_messages,
                columns.by_name,
                template,
                self.task.samples,
                self.time_zone,
            ),
            options=_shorten({**options, "template": template} if template else options),
            where=self.where,
            depends_on=self.depends_on,
        )


def types_by_name(schema: StructType) -> dict[str, str]:
    return {field.name: field.dataType.simpleString() for field in schema}


def _shorten(options: Mapping[str, Any]) -> dict[str, Any]:
    shortened = {}
    for name, value in options.items():
        text = json.dumps(value)
        is_long = len(text) > MAX_RECORDED_OPTION_CHARACTERS
        shortened[name] = f"{text[:MAX_RECORDED_OPTION_CHARACTERS]}..." if is_long else value
    return shortened
