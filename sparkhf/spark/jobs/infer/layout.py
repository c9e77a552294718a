"""The output's columns, and the keys and digests by which input rows are matched with stored ones.

- The *carried* columns are those of the input that the output holds too.
- A *cell* is a value that the model reads, and the *input hash* is the SHA-256 of a row's cells.
- The *prediction key* stands beside each result: the start of the model's fingerprint, a colon, and the input hash.
- A row's *digest* covers its carried columns and its input hash, so it changes whenever the row must be written again.
- A row's *id* is the user's "key" or, without one, its digest.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as sql
from pyspark.sql.types import StringType, StructField, StructType

from sparkhf.settings.scoring import InferSettings
from sparkhf.spark.io.cells import (
    MAX_CELL_BYTES,
    file_stamp_column,
    input_cells,
    may_hold_other_message_fields,
    type_of,
)
from sparkhf.spark.io.columns import (
    check_key_types,
    check_name_is_free,
    column_or_none,
    digest_of,
    exact_column,
    find_column,
    visible_names,
)
from sparkhf.spark.io.output import check_storable
from sparkhf.spark.io.tables import Input
from sparkhf.spark.udf.predict import CheckedModel
from sparkhf.tasks.base import MESSAGES, ROW_KEY

# A prediction key starts with this many digits of the model's fingerprint.
FINGERPRINT_DIGITS = 16
# Digests are most of what a comparison shuffles. Among a trillion rows, two share this many bytes once in 10^15 tables.
DIGEST_BYTES = 16
CORRECTION_MARK = "corrected"
HEADER_BYTES = 256


def input_hash(cells: Sequence[Column], mark: Column | None = None) -> Column:
    """Returns the SHA-256 of binary cells, or null if any cell is null.

    Each cell comes after its length, so that "ab" and "c" do not hash like "a" and "bc". The bytes of `mark`, if there
    are any, come last.
    """
    parts = []
    for cell in cells:
        length_prefix = sql.concat(sql.length(cell), sql.lit(":")).cast("binary")
        parts += [length_prefix, cell]
    if mark is not None:
        parts.append(mark)
    return sql.sha2(sql.concat(*parts), 256)


def extract_input_hash(prediction_key: Column) -> Column:
    return sql.substring(prediction_key, FINGERPRINT_DIGITS + 2, 64)


class ResultColumns(NamedTuple):
    """The prediction key of a table's rows, and their result as a struct, even if the table has it flattened."""

    key: Column
    result: Column


class OutputLayout:
    """Builds the column expressions that turn input rows into output rows, and that read stored rows back.

    Creating it raises UsageError if a column is missing, has the name of a result's column, or does not suit Delta.

    Attributes:
        fields: The Spark SQL type of each field of the result.
        has_wide_results: Whether results are so large that the stored ones are read only if one can be reused.
        fingerprints: The fingerprints that stand for this model and these options. New results get the first.
        prediction_key_prefix: What comes before the input hash in the prediction key of a new result.
        cells: The cells, as expressions on the input.
        reads_files: Whether the cells are paths. Then a row can change although the table does not.
        may_differ_from_first_release: Whether some rows may have another input hash than release 0.1.0 gave them.
        numbers_rows: Whether a row's input hash depends on the other rows.
        read_types: The Spark SQL types of the columns that the model reads.
        keys: The columns of the user's "key", as expressions that work on the input and on the output.
        carried: The carried columns as expressions on the input, by their names in the output.
        text_names: `text0`, `text1`, ...: the cells in `to_comparable_rows`, which may also be images or audio.
        id_names: `id0`, `id1`, ...: the names that `to_comparable_rows` gives the columns of the id.
        schema: The output's schema.
    """

    def __init__(self, source: Input, settings: InferSettings, model: CheckedModel) -> None:
        # Only the names are checked here, since a column of a type that Delta refuses may not be carried.
        check_storable(StructType([StructField(name, StringType()) for name in source.rows.columns]), settings.output)
        self.settings = settings
        self.task = model.task
        self.fields = model.fields
        self.has_wide_results = "embedding" in model.fields
        self.result_type = model.result_type
        self.fingerprints = model.spec.accepted_fingerprints
        self.prediction_key_prefix = f"{self.fingerprints[0][:FINGERPRINT_DIGITS]}:"
        self.prediction_key_name = f"{settings.output_column}_key"
        self.cells = input_cells(source, settings.column, model.task.columns)
        self.max_cell_bytes = MAX_CELL_BYTES[model.task.columns.medium]
        self.reads_files = isinstance(type_of(source, self.cells[0]), StringType)
        has_rich_messages = self.task.columns.takes_messages and may_hold_other_message_fields(
            source, settings.column[0]
        )
        self.may_differ_from_first_release = bool(self.task.corrected_inputs) or has_rich_messages
        self.keys = [find_column(source, name) for name in settings.key]
        self.key_types = [type_of(source, key).simpleString() for key in self.keys]
        check_key_types(self.key_types, settings.key)
        self.carried = _find_carried_columns(source, settings)
        # Such a task numbers the rows that have the same prompt, so a new row can change the input of an old one.
        self.numbers_rows = self.task.samples and not self.keys and not self.task.repeats
        self.read_types = [type_of(source, find_column(source, name)).simpleString() for name in settings.column]
        # A task that samples gets one more cell, from `_sampling_cell`.
        cell_count = len(self.cells) + (1 if self.task.samples else 0)
        self.text_names = [f"text{index}" for index in range(cell_count)]
        self.id_names = [f"id{index}" for index in range(len(self.keys) or 1)]

        self.carried_input = Input(source.rows.select(*self.carried.values()), source.name)
        null_results = self._name_result_columns(sql.lit(None).cast(self.result_type), sql.lit(None).cast("string"))
        for name in null_results:
            check_name_is_free(self.carried_input, name)
        named_results = [column.alias(name) for name, column in null_results.items()]
        self.schema = self.carried_input.rows.select("*", *named_results).schema
        check_storable(self.schema, settings.output)

    def to_comparable_rows(self, rows: DataFrame, *more: Column, stored: bool = False) -> DataFrame:
        """Returns the input's rows, or with `stored` the output's, in the form in which the job compares them.

        The columns are:

        - `row`: a struct of the carried columns.
        - `hash`: the input hash, or null if a cell is null.
        - `digest`: the row's digest.
        - `id0`, `id1`, ...: the row's id.
        - `text0`, `text1`, ...: the cells.
        - Any `more` columns.
        """
        carried = [exact_column(name) for name in self.carried] if stored else list(self.carried.values())
        file_stamps = [file_stamp_column(self.cells[0])] if self.reads_files else []
        cells = list(self.cells)
        if self.task.samples:
            cells.append(self._sampling_cell(carried))
        cells_hash = input_hash([cell.cast("binary") for cell in cells + file_stamps], self._correction_mark())
        digest = self._digest(carried, cells_hash)
        # A few bytes past the limit make the row an error, and no more of a huge cell need travel.
        texts = [sql.substring(cell, 1, self.max_cell_bytes + len(MESSAGES) + 1) for cell in cells]
        return rows.select(
            sql.struct(*carried).alias("row"),
            cells_hash.alias("hash"),
            digest.alias("digest"),
            *with_aliases(self.keys or [digest], self.id_names),
            *with_aliases(texts, self.text_names),
            *more,
        )

    def _correction_mark(self) -> Column | None:
        """Returns bytes that are empty, except for an input for which release 0.1.0 may have stored a wrong result."""
        if not self.task.corrected_inputs:
            return None
        # The text that spans lie in is the last cell. Of an image, only the header is looked at.
        cell = self.cells[-1]
        if self.task.columns.medium != "text" and not self.reads_files:
            cell = sql.substring(cell, 1, HEADER_BYTES)
        is_corrected = cell.cast("string").rlike(self.task.corrected_inputs)
        return sql.when(is_corrected, CORRECTION_MARK).otherwise("").cast("binary")

    def _sampling_cell(self, carried: Sequence[Column]) -> Column:
        """Returns the extra cell that gives a row samples of its own, though other rows have the same prompt.

        It holds the row's key. With neither a key nor a seed, it holds the row's number among those with its prompt.
        """
        if self.keys:
            # The key is taken as text, so that neither a wider type nor the session's time zone draws new samples.
            key_values = [
                sql.unix_micros(key) if key_type == "timestamp" else key
                for key, key_type in zip(self.keys, self.key_types, strict=True)
            ]
            identity = sql.to_json(sql.array(*(value.cast("string") for value in key_values)))
        elif self.task.repeats:
            identity = sql.lit("")
        else:
            prompt_hash = input_hash(self.cells)
            digest = self._digest(carried, prompt_hash)
            same_prompt = Window.partitionBy(sql.coalesce(prompt_hash, sql.hex(digest))).orderBy(digest)
            identity = sql.row_number().over(same_prompt)
        return sql.concat(sql.lit(ROW_KEY), identity.cast("string").cast("binary"))

    def stored_digest(self, schema: StructType) -> Column:
        """Returns the digest of a row in an output table with this schema, which may lack new columns of the input."""
        carried = [exact_column(name) for name in self.carried if name in schema.names]
        return self._digest(carried, extract_input_hash(exact_column(self.prediction_key_name)))

    def stored_ids(self, schema: StructType) -> list[Column]:
        """Returns the id of a row in an output table with this schema."""
        return self.keys or [self.stored_digest(schema)]

    def _digest(self, carried: Sequence[Column], cells_hash: Column) -> Column:
        digest = digest_of(sql.struct(*carried, cells_hash.alias(self.prediction_key_name)))
        return sql.substring(digest, 1, DIGEST_BYTES)

    def can_merge_into(self, schema: StructType) -> bool:
        """Returns whether a table with this schema has the output's columns, but for new ones of the input."""
        output_types = _types_by_name(self.schema)
        stored_types = _types_by_name(schema)
        result_names = set(output_types) - set(self.carried)
        required_names = result_names | set(_find_top_level_columns(self.settings.key, self.carried))
        return stored_types.items() <= output_types.items() and required_names <= set(stored_types)

    def carries_model_inputs(self) -> bool:
        """Returns whether the output holds all columns that the model reads, so that a stored row can be scored."""
        return all(column_or_none(self.carried_input, name) is not None for name in self.settings.column)

    def find_result_columns(self, schema: StructType) -> ResultColumns | None:
        """Returns the prediction key and the result in a table with this schema, if a result has this run's type.

        The result may be flattened or not, and may have any name. This run's "output_column" is tried first.
        """
        types = _types_by_name(schema)
        candidates = [
            name.removesuffix("_key") for name in reversed(types) if name.endswith("_key") and name not in self.carried
        ]
        for name in sorted(candidates, key=lambda candidate: candidate != self.settings.output_column):
            if types.get(name) == self.result_type:
                return ResultColumns(exact_column(f"{name}_key"), exact_column(name))
            if all(types.get(f"{name}_{field}") == field_type for field, field_type in self.fields.items()):
                result = sql.struct(*(exact_column(f"{name}_{field}").alias(field) for field in self.fields))
                return ResultColumns(exact_column(f"{name}_key"), result)
        return None

    def result_columns(self, schema: StructType) -> ResultColumns:
        """Returns the prediction key and the result in a table that is known to have them."""
        columns = self.find_result_columns(schema)
        assert columns, "the table has this layout"
        return columns

    def is_from_this_model(self, prediction_key: Column) -> Column:
        """Returns whether a prediction key is of this run's model and options, under any of their fingerprints."""
        # They travel as one literal, since there may be hundreds of fingerprints and each literal is a call to the JVM.
        joined = " ".join(fingerprint[:FINGERPRINT_DIGITS] for fingerprint in self.fingerprints)
        accepted = sql.split(sql.lit(joined), " ")
        return sql.array_contains(accepted, sql.substring(prediction_key, 1, FINGERPRINT_DIGITS))

    def is_reusable(self, prediction_key: Column) -> Column:
        """Returns whether a stored result under this key, if it is no error, spares scoring its input again."""
        return sql.lit(True) if self.settings.on_model_change == "keep" else self.is_from_this_model(prediction_key)

    def output_columns(self, change: Column) -> dict[str, Column]:
        """Returns the output's columns by name, from a struct that has `row`, `key` and `result`."""
        carried = {name: change["row"][name] for name in self.carried}
        return {**carried, **self._name_result_columns(change["result"], change["key"])}

    def _name_result_columns(self, result: Column, prediction_key: Column) -> dict[str, Column]:
        """Returns the columns that the job adds, by name: the result or its flattened fields, and the key."""
        name = self.settings.output_column
        if self.settings.flatten:
            columns = {f"{name}_{field}": result[field] for field in self.fields}
        else:
            columns = {name: result}
        return {**columns, self.prediction_key_name: prediction_key}


def with_aliases(columns: Sequence[Column], names: Sequence[str]) -> list[Column]:
    return [column.alias(name) for column, name in zip(columns, names, strict=True)]


def _types_by_name(schema: StructType) -> dict[str, str]:
    return {field.name: field.dataType.simpleString() for field in schema}


def _find_top_level_columns(names: Sequence[str], columns: Collection[str]) -> Iterator[str]:
    """Yields, for each name, the column that has it or that holds it as a nested field, if there is such a column."""
    for name in names:
        # The name may be written as a, `a`, a.b or `a.b`.c.
        spellings = (name, name.strip("`"), name.split(".")[0].strip("`"), name[1:].split("`")[0])
        matches = [column for spelling in spellings for column in columns if column.lower() == spelling.lower()]
        if matches:
            yield matches[0]


def _find_carried_columns(source: Input, settings: InferSettings) -> dict[str, Column]:
    """Returns the input's columns that the output holds, by their names there: all, or the key's and "select"."""
    input_names = visible_names(source)
    if not settings.select:
        return {name: exact_column(name).alias(name) for name in input_names}
    input_spelling = {name.lower(): name for name in input_names}
    carried = {}
    for selected in [*_find_top_level_columns(settings.key, input_names), *settings.select]:
        column = find_column(source, input_spelling.get(selected.lower(), selected))
        # Spark names a nested field by the last part of its path.
        name = source.rows.select(column).columns[0]
        carried[name] = column.alias(name)
    return carried
