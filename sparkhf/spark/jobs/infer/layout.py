"""The output's columns, and the keys and digests by which input rows are matched with stored ones."""

from collections.abc import Sequence

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as sql
from pyspark.sql.types import StringType, StructField, StructType

from sparkhf.settings.scoring import InferSettings
from sparkhf.spark.io.cells import MAX_CELL_BYTES, file_stamp_column, input_cells, type_of
from sparkhf.spark.io.columns import check_name_is_free, column_or_none, digest_of, exact_column, find_column
from sparkhf.spark.io.output import check_storable
from sparkhf.spark.io.tables import Input
from sparkhf.spark.udf.predict import CheckedModel
from sparkhf.tasks.base import MESSAGES, ROW_KEY

# A prediction key is this many digits of the model's fingerprint, a colon, and the input's hash.
MODEL_DIGITS = 16


def input_hash(cells: Sequence[Column]) -> Column:
    """SHA-256 over binary cells, each after its length so that their borders count. Null if any cell is."""
    marked = [part for cell in cells for part in (sql.concat(sql.length(cell), sql.lit(":")).cast("binary"), cell)]
    return sql.sha2(sql.concat(*marked), 256)


def hash_in(key: Column) -> Column:
    return sql.substring(key, MODEL_DIGITS + 2, 64)


class OutputLayout:
    def __init__(self, source: Input, job: InferSettings, model: CheckedModel) -> None:
        check_storable(StructType([StructField(name, StringType()) for name in source.rows.columns]), job.output)
        self.job = job
        self.fields = model.fields
        self.result_type = model.result_type
        self.fingerprints = model.spec.accepted_fingerprints
        self.key_prefix = f"{self.fingerprints[0][:MODEL_DIGITS]}:"
        self.cells = input_cells(source, job.column, model.task.columns)
        self.most_bytes = MAX_CELL_BYTES[model.task.columns.medium]
        # Then a row can change although the table does not.
        self.reads_files = isinstance(type_of(source, self.cells[0]), StringType)
        self.keys = [find_column(source, name) for name in job.key]
        self.key_kinds = [(key, type_of(source, key).simpleString()) for key in self.keys]
        self.carried = _carried(source, job)
        self.key_column = f"{job.output_column}_key"
        self.task = model.task
        self.texts = [f"text{place}" for place in range(len(self.cells) + self.task.samples)]
        self.ids = [f"id{place}" for place in range(len(self.keys) or 1)]

        self.kept = Input(source.rows.select(*self.carried.values()), source.name)
        results = self._result_columns(sql.lit(None).cast(self.result_type), sql.lit(None).cast("string"))
        for name in results:
            check_name_is_free(self.kept, name)
        self.schema = self.kept.rows.select("*", *(value.alias(name) for name, value in results.items())).schema
        check_storable(self.schema, job.output)

    def shape(self, rows: DataFrame, *more: Column, stored: bool = False) -> DataFrame:
        """Input rows, or the input's part of `stored` ones, as: row, hash, digest, the ids and the texts."""
        carried = [exact_column(name) for name in self.carried] if stored else list(self.carried.values())
        stamps = [file_stamp_column(self.cells[0])] if self.reads_files else []
        cells = [*self.cells, *([self._identity(carried)] if self.task.samples else [])]
        hashed = input_hash([cell.cast("binary") for cell in (*cells, *stamps)])
        digest = self._digest(carried, hashed)
        # A few bytes past the limit make the row an error, and no more of a huge cell need travel.
        texts = [sql.substring(cell, 1, self.most_bytes + len(MESSAGES) + 1) for cell in cells]
        columns = [sql.struct(*carried), hashed, digest, *(self.keys or [digest]), *texts]
        names = ["row", "hash", "digest", *self.ids, *self.texts]
        return rows.select(*with_aliases(columns, names), *more)

    def _identity(self, carried: Sequence[Column]) -> Column:
        """What gives a row samples of its own: its key, else with no seed its number among the rows with its prompt."""
        if self.keys:
            # As text, so that neither a wider type nor the session's time zone draws anew.
            values = (sql.unix_micros(key) if kind == "timestamp" else key for key, kind in self.key_kinds)
            told = sql.to_json(sql.array(*(value.cast("string") for value in values)))
        elif self.task.repeats:
            told = sql.lit("")
        else:
            whole = self._digest(carried, prompt := input_hash(self.cells))
            told = sql.row_number().over(Window.partitionBy(sql.coalesce(prompt, sql.hex(whole))).orderBy(whole))
        return sql.concat(sql.lit(ROW_KEY), told.cast("string").cast("binary"))

    def stored_digest(self, schema: StructType) -> Column:
        present = [exact_column(name) for name in self.carried if name in schema.names]
        return self._digest(present, hash_in(exact_column(self.key_column)))

    def stored_ids(self, schema: StructType) -> list[Column]:
        """What identifies a stored row: its key or, without one, all that it holds."""
        return self.keys or [self.stored_digest(schema)]

    def _digest(self, carried: Sequence[Column], hashed: Column) -> Column:
        return digest_of(sql.struct(*carried, hashed.alias(self.key_column)))

    def fits(self, schema: StructType) -> bool:
        """Whether a table with these columns lacks at most some new ones of the input."""
        wanted = _types(self.schema)
        found = _types(schema)
        needed = set(wanted) - set(self.carried) | {name for key in self.job.key for name in _root(key, self.carried)}
        return found.items() <= wanted.items() and needed <= set(found)

    def holds_texts(self) -> bool:
        return all(column_or_none(self.kept, name) is not None for name in self.job.column)

    def stored_result(self, schema: StructType) -> tuple[Column, Column] | None:
        """The prediction key and result in a table of these columns, flattened or not, under any name."""
        found = _types(schema)
        names = [
            name.removesuffix("_key") for name in reversed(found) if name.endswith("_key") and name not in self.carried
        ]
        for name in sorted(names, key=lambda name: name != self.job.output_column):
            if found.get(name) == self.result_type:
                return exact_column(f"{name}_key"), exact_column(name)
            if all(found.get(f"{name}_{field}") == kind for field, kind in self.fields.items()):
                return exact_column(f"{name}_key"), sql.struct(
                    *(exact_column(f"{name}_{f}").alias(f) for f in self.fields)
                )
        return None

    def own_result(self, schema: StructType) -> tuple[Column, Column]:
        found = self.stored_result(schema)
        assert found, "the table has this layout"
        return found

    def is_own(self, key: Column) -> Column:
        """Whether a prediction key is that of this run's model and options, under any of their fingerprints."""
        # One literal: there may be hundreds of fingerprints, and each literal is a call to the JVM.
        accepted = sql.split(sql.lit(" ".join(each[:MODEL_DIGITS] for each in self.fingerprints)), " ")
        return sql.array_contains(accepted, sql.substring(key, 1, MODEL_DIGITS))

    def usable(self, key: Column) -> Column:
        """Whether a result under this key, if it is no error, spares scoring."""
        return sql.lit(True) if self.job.on_model_change == "keep" else self.is_own(key)

    def final(self, change: Column) -> dict[str, Column]:
        """The output's columns, from a struct of row, key and result."""
        carried = {name: change["row"][name] for name in self.carried}
        return {**carried, **self._result_columns(change["result"], change["key"])}

    def _result_columns(self, result: Column, key: Column) -> dict[str, Column]:
        name = self.job.output_column
        parts = {f"{name}_{field}": result[field] for field in self.fields} if self.job.flatten else {name: result}
        return {**parts, self.key_column: key}


def with_aliases(columns: Sequence[Column], names: Sequence[str]) -> list[Column]:
    return [column.alias(name) for column, name in zip(columns, names, strict=True)]


def _types(schema: StructType) -> dict[str, str]:
    return {field.name: field.dataType.simpleString() for field in schema}


def _root(name: str, columns: Sequence[str] | dict[str, Column]) -> list[str]:
    """The column that is `name`, or that holds it as a field."""
    spellings = (name, name.strip("`"), name.split(".")[0].strip("`"), name[1:].split("`")[0])
    return next(([column] for spelled in spellings for column in columns if column.lower() == spelled.lower()), [])


def _carried(source: Input, job: InferSettings) -> dict[str, Column]:
    """The input's columns that the output holds, by their names there."""
    names = source.rows.columns
    spelled = {name.lower(): name for name in source.rows.columns}
    carried = {}
    for asked in [*(root for key in job.key for root in _root(key, names)), *job.select] if job.select else names:
        column = find_column(source, spelled.get(asked.lower(), asked)) if job.select else exact_column(asked)
        name = source.rows.select(column).columns[0] if job.select else asked
        carried[name] = column.alias(name)
    return carried
