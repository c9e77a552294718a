"""Converts the batches that Spark hands a pandas UDF into rows that the scorer can take.

A row is a tuple of *cells*, and a cell is text, bytes or None. Arrays and structs are encoded as text or bytes too, so
that rows can be hashed, and equal rows are scored only once.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import pandas as pd

from sparkhf.errors import UsageError
from sparkhf.tasks.base import MESSAGES, Columns
from sparkhf.tasks.inputs import files, images

if TYPE_CHECKING:
    from sparkhf.engine.scorer import Cells

Cell = str | bytes | None


def batch_to_rows(batch: tuple[Any, ...], columns: Columns) -> list[Cells]:
    """Returns the rows of a batch, which has a Series for each column, or a DataFrame for a struct column.

    `columns` says what the task accepts in its first column. All later columns are read as text.
    """
    first_column = _column_to_cells(batch[0], columns)
    later_columns = [_column_to_cells(column, Columns()) for column in batch[1:]]
    return list(zip(first_column, *later_columns, strict=True))


def _column_to_cells(column: pd.Series | pd.DataFrame, columns: Columns) -> list[Cell]:
    if isinstance(column, pd.DataFrame):
        return _struct_to_cells(column, columns.medium)
    values = zip(column.tolist(), column.isna(), strict=True)
    return [None if is_null else _value_to_cell(value, columns) for value, is_null in values]


def _value_to_cell(value: Any, columns: Columns) -> str | bytes:
    """Converts a value that is not null. Raises UsageError if the task does not accept its type."""
    if isinstance(value, str | bytes | bytearray):
        return bytes(value) if isinstance(value, bytearray) else value
    is_array = hasattr(value, "__len__")
    if is_array and columns.takes_words and _holds_only(value, str):
        return " ".join(word or "" for word in value)
    if is_array and columns.takes_messages and _holds_only(value, dict):
        return _encode_conversation(value)
    description = f"a column of {'array' if is_array else type(value).__name__} values"
    if columns.medium == "text":
        raise UsageError(f'The model takes text, and was given {description}. Cast it to "string".')
    raise UsageError(f"The UDF was given {description}. {files.describe_accepted_files(columns.medium)}")


def _holds_only(array: Iterable[Any], element_type: type) -> bool:
    """Returns whether each element of the array is null or of this type."""
    return all(element is None or isinstance(element, element_type) for element in array)


def _encode_conversation(messages: Iterable[dict[str, Any] | None]) -> bytes:
    """Returns the prefix MESSAGES, followed by the chat messages as JSON."""
    return MESSAGES + json.dumps(_to_json_value(list(messages))).encode()


def _to_json_value(value: Any) -> Any:
    """Converts a value that pandas holds inside an array of structs into one that JSON has."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(name): _to_json_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_json_value, value))
    if isinstance(value, float | Decimal):
        # pandas turns whole numbers into floats wherever one of them is null, and that null into NaN.
        number = float(value)
        if math.isnan(number):
            return None
        return int(number) if number.is_integer() else number
    return value if value is None or isinstance(value, str | int) else str(value)


def _struct_to_cells(struct: pd.DataFrame, medium: str) -> list[Cell]:
    """Converts a column of Spark's image structs, or of structs that hold a file. Raises UsageError for any other."""
    if medium == "text":
        raise UsageError('The model takes text, and was given a struct. Name its text field, as in "review.body".')
    fields = set(struct.columns)
    if fields >= {*images.SPARK_IMAGE_SIZE_FIELDS, "data"}:
        return _spark_images_to_cells(struct)
    if content_field := files.find_content_field(fields):
        return _file_structs_to_cells(struct, content_field)
    raise UsageError(
        f"The UDF was given a struct of {', '.join(struct.columns)}. {files.describe_accepted_files(medium)}"
    )


def _spark_images_to_cells(struct: pd.DataFrame) -> list[Cell]:
    """Returns the pixels of each image, after a header with its width, height and number of channels."""
    # Null rows have turned the sizes into floats.
    sizes = struct[list(images.SPARK_IMAGE_SIZE_FIELDS)].fillna(-1).astype(int).to_numpy().tolist()
    headers = (images.SPARK_IMAGE_PREFIX + b"%d %d %d;" % tuple(size) for size in sizes)
    pixel_data: list[Any] = _binary_field_to_cells(struct["data"])
    return [None if pixels is None else header + pixels for header, pixels in zip(headers, pixel_data, strict=True)]


def _file_structs_to_cells(struct: pd.DataFrame, content_field: str) -> list[Cell]:
    """Returns the content of each file, or PATH_ONLY_CELL for a struct that has a path and no content."""
    has_paths = struct["path"].notna() if "path" in struct.columns else [False] * len(struct)
    contents = _binary_field_to_cells(struct[content_field])
    return [
        files.PATH_ONLY_CELL if content is None and has_path else content
        for content, has_path in zip(contents, has_paths, strict=True)
    ]


def _binary_field_to_cells(field: pd.Series) -> list[Cell]:
    # Images and audio are converted alike, so "image" stands for any file.
    return _column_to_cells(field, Columns(medium="image"))
