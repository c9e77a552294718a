"""A table's columns as the cells that a task reads. `batches` does the same for a UDF, which sees no schema."""

from collections.abc import Sequence

from pyspark.sql import Column
from pyspark.sql import functions as sql
from pyspark.sql import types as kinds

from sparkhf.errors import UsageError
from sparkhf.spark.io.columns import column_or_none, find_column, text_column
from sparkhf.spark.io.tables import Input
from sparkhf.tasks import text
from sparkhf.tasks.base import MESSAGE_FIELDS, MESSAGES, Columns
from sparkhf.tasks.inputs import audio, files, images

MAX_CELL_BYTES = {"text": text.MAX_CELL_BYTES, "image": images.MAX_BYTES, "audio": audio.MAX_BYTES}


def default_columns(source: Input, candidates: Sequence[Sequence[str] | None]) -> list[str]:
    """The first candidate that the table has; else the first of all, for the error to name."""
    given = [list(names) for names in candidates if names]
    return next((names for names in given if all(column_or_none(source, n) is not None for n in names)), given[0])


def type_of(source: Input, column: Column) -> kinds.DataType:
    return source.rows.select(column).schema[0].dataType


def holds_words(source: Input, name: str) -> bool:
    return type_of(source, find_column(source, name)).simpleString() == "array<string>"


def holds_messages(source: Input, name: str) -> bool:
    turn = getattr(type_of(source, find_column(source, name)), "elementType", None)
    return isinstance(turn, kinds.MapType) or set(map(str.lower, getattr(turn, "names", ()))) >= set(MESSAGE_FIELDS)


def input_cells(source: Input, names: Sequence[str], columns: Columns) -> list[Column]:
    """Bytes, but for paths. So text that is not valid UTF-8 fails its own row, and not Arrow's whole batch."""
    if columns.by_name:
        return [find_column(source, name).cast("string").cast("binary") for name in columns.ordered(names)]
    if columns.takes_messages and holds_messages(source, names[0]):
        turns = sql.transform(
            find_column(source, names[0]), lambda turn: sql.struct(*(turn[n].alias(n) for n in MESSAGE_FIELDS))
        )
        return [sql.concat(sql.lit(MESSAGES), sql.to_json(turns).cast("binary"))]
    if columns.medium != "text":
        first = _file(source, names[0], columns.medium)
    elif columns.takes_words and holds_words(source, names[0]):
        first = sql.array_join(find_column(source, names[0]), " ", "").cast("binary")
    else:
        first = text_column(source, names[0]).cast("binary")
    return [first, *(text_column(source, name).cast("binary") for name in names[1:])]


def _file(source: Input, name: str, medium: str) -> Column:
    column = find_column(source, name)
    kind = type_of(source, column)
    if isinstance(kind, kinds.BinaryType | kinds.StringType):
        return column
    fields = set(kind.names) if isinstance(kind, kinds.StructType) else set()
    if fields >= {*images.SPARK_SIZES, "data"}:
        header = sql.concat(sql.concat_ws(" ", *(column[size] for size in images.SPARK_SIZES)), sql.lit(";"))
        return sql.concat(sql.lit(images.SPARK_IMAGE), header.cast("binary"), column["data"])
    for field in fields & set(files.CONTENT_FIELDS):
        has_path = column["path"].isNotNull() if "path" in fields else sql.lit(False)
        return sql.coalesce(column[field], sql.when(has_path, sql.lit(files.ONLY_A_PATH)))
    raise UsageError(
        f'Column "{name}" of {source.name} is {kind.simpleString()}. {files.describe_accepted_files(medium)}'
    )


def file_stamp_column(path: Column) -> Column:
    """The file's size and time."""
    return sql.udf(lambda cell: None if cell is None else files.file_stamp(cell), "string")(path)
