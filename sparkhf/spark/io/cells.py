"""Turns a table's columns into the cells that a task reads.

`sparkhf.spark.udf.batches` does the same inside a UDF, which sees no schema.
"""

from collections.abc import Sequence
from functools import reduce
from operator import or_

from pyspark.sql import Column
from pyspark.sql import functions as sql
from pyspark.sql.types import ArrayType, BinaryType, DataType, StringType, StructType

from sparkhf.errors import UsageError
from sparkhf.spark.io.columns import (
    column_or_none,
    exact_column,
    find_column,
    is_conversation_type,
    raw_json_name,
    text_column,
)
from sparkhf.spark.io.tables import Input
from sparkhf.tasks import text
from sparkhf.tasks.base import MESSAGE_FIELDS, MESSAGES, Columns
from sparkhf.tasks.inputs import audio, files, images
from sparkhf.tasks.inputs.template import Template

MAX_CELL_BYTES = {"text": text.MAX_CELL_BYTES, "image": images.MAX_BYTES, "audio": audio.MAX_BYTES}


def default_columns(source: Input, candidates: Sequence[Sequence[str] | None]) -> list[str]:
    """Returns the first list of names in `candidates` whose columns are all in the input.

    If there is no such list, it returns the first list, so that a later error names those columns.
    """
    name_lists = [list(names) for names in candidates if names]
    for names in name_lists:
        if all(column_or_none(source, name) is not None for name in names):
            return names
    return name_lists[0]


def type_of(source: Input, column: Column) -> DataType:
    return source.rows.select(column).schema[0].dataType


def holds_words(source: Input, name: str) -> bool:
    """Returns whether the column holds arrays of strings, as text that is split into words does."""
    return type_of(source, find_column(source, name)).simpleString() == "array<string>"


def holds_messages(source: Input, name: str) -> bool:
    """Returns whether the column holds conversations: arrays of maps, or of structs with a role and a content."""
    return is_conversation_type(type_of(source, find_column(source, name)))


def input_cells(source: Input, names: Sequence[str], columns: Columns) -> list[Column]:
    """Returns the named columns in the form that a task reads. `columns` says what the task takes.

    Every cell is binary, except for a file's path. So text that is not valid UTF-8 fails its own row, and not Arrow's
    whole batch.
    """
    if columns.by_name:
        cells = [find_column(source, name).cast("string").cast("binary") for name in columns.ordered(names)]
        return _fill_template(columns.template, cells) if columns.template else cells
    if columns.takes_messages and holds_messages(source, names[0]):
        return [_conversation_cell(source, names[0])]
    if columns.medium != "text":
        first_cell = _media_cell(source, names[0], columns.medium)
    elif columns.takes_words and holds_words(source, names[0]):
        first_cell = sql.array_join(find_column(source, names[0]), " ", "").cast("binary")
    else:
        first_cell = text_column(source, names[0]).cast("binary")
    other_cells = [text_column(source, name).cast("binary") for name in names[1:]]
    return [first_cell, *other_cells]


def _fill_template(template: Template, cells: list[Column]) -> list[Column]:
    """Does what `Template.fill` does, in SQL."""
    first_cells = cells[: -len(template.names)]
    values = cells[-len(template.names) :]
    parts = [
        sql.coalesce(values[part], sql.lit(b"")) if isinstance(part, int) else sql.lit(part) for part in template.parts
    ]
    return [*first_cells, sql.when(sql.coalesce(*values).isNotNull(), sql.concat(*parts))]


def _message_type(source: Input, name: str) -> DataType:
    conversation_type = type_of(source, find_column(source, name))
    assert isinstance(conversation_type, ArrayType)
    return conversation_type.elementType


def _conversation_cell(source: Input, name: str) -> Column:
    """Returns the messages as JSON, after the prefix that tells a conversation from plain text.

    A conversation of only roles and texts is written as release 0.1.0 wrote it, so that its stored result is found.
    """
    conversation = find_column(source, name)
    message_type = _message_type(source, name)

    def keep_role_and_content(message: Column) -> Column:
        return sql.struct(*(message[field].alias(field) for field in MESSAGE_FIELDS))

    def has_other_fields(message: Column) -> Column:
        if isinstance(message_type, StructType):
            has_parts = any(
                field.name.lower() == "content" and not isinstance(field.dataType, StringType) for field in message_type
            )
            other_values = [message[field] for field in message_type.names if field.lower() not in MESSAGE_FIELDS]
            return reduce(or_, (value.isNotNull() for value in other_values), sql.lit(has_parts))
        return sql.size(sql.map_filter(message, lambda key, value: ~key.isin(*MESSAGE_FIELDS) & value.isNotNull())) > 0

    plain_json = sql.to_json(sql.transform(conversation, keep_role_and_content), {"ignoreNullFields": "true"})
    whole_json = sql.to_json(conversation, {"ignoreNullFields": "false", "timeZone": "UTC"})
    is_rich = sql.exists(conversation, has_other_fields)
    if raw_json_name(name) in source.rows.columns:
        # A schema that is inferred from JSON sorts keys, adds other rows' keys, and may turn content parts into text.
        whole_json = exact_column(raw_json_name(name))
        is_rich |= whole_json.rlike(r'(?i)"content"\s*:\s*[\[{]')
    as_json = sql.when(is_rich, whole_json).otherwise(plain_json)
    return sql.concat(sql.lit(MESSAGES), as_json.cast("binary"))


def _media_cell(source: Input, name: str, medium: str) -> Column:
    """Returns an image or audio column as bytes or paths. It may also hold Spark's images, or structs with bytes."""
    column = find_column(source, name)
    data_type = type_of(source, column)
    if isinstance(data_type, BinaryType | StringType):
        return column
    fields = set(data_type.names) if isinstance(data_type, StructType) else set()
    if fields >= {*images.SPARK_IMAGE_SIZE_FIELDS, "data"}:
        sizes = sql.concat_ws(" ", *(column[size] for size in images.SPARK_IMAGE_SIZE_FIELDS))
        header = sql.concat(sizes, sql.lit(";"))
        return sql.concat(sql.lit(images.SPARK_IMAGE_PREFIX), header.cast("binary"), column["data"])
    if content_field := files.find_content_field(fields):
        content = column[content_field]
        has_path = column["path"].isNotNull() if "path" in fields else sql.lit(False)
        return sql.coalesce(content, sql.when(has_path, sql.lit(files.PATH_ONLY_CELL)))
    raise UsageError(
        f'Column "{name}" of {source.name} is {data_type.simpleString()}. {files.describe_accepted_files(medium)}'
    )


def file_stamp_column(path: Column) -> Column:
    """Returns the size and modification time of the file at each path, as one string."""
    return sql.udf(lambda cell: None if cell is None else files.file_stamp(cell), "string")(path)
