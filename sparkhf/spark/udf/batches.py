"""What Spark hands a pandas UDF, as rows of cells."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import pandas as pd

from sparkhf.errors import UsageError
from sparkhf.tasks.base import MESSAGE_FIELDS, MESSAGES, Columns
from sparkhf.tasks.inputs import files, images

if TYPE_CHECKING:
    from sparkhf.engine.scorer import Cells


def rows_of(batch: tuple[Any, ...], columns: Columns) -> list[Cells]:
    first = _cells(batch[0], columns)
    return list(zip(first, *(_cells(column, Columns()) for column in batch[1:]), strict=True))


def _cells(column: pd.Series | pd.DataFrame, columns: Columns) -> list[str | bytes | None]:
    if isinstance(column, pd.DataFrame):
        return _from_struct(column, columns.medium)
    return [None if null else _cell(cell, columns) for cell, null in zip(column.tolist(), column.isna(), strict=True)]


def _cell(cell: Any, columns: Columns) -> str | bytes:
    if isinstance(cell, str | bytes | bytearray):
        return bytes(cell) if isinstance(cell, bytearray) else cell
    is_array = hasattr(cell, "__len__")
    if is_array and columns.takes_words and all(word is None or isinstance(word, str) for word in cell):
        return " ".join(word or "" for word in cell)
    if is_array and columns.takes_messages and all(turn is None or isinstance(turn, dict) for turn in cell):
        turns = [{name.lower(): value for name, value in (turn or {}).items()} for turn in cell]
        return (
            MESSAGES
            + json.dumps([{name: turn.get(name) for name in MESSAGE_FIELDS} for turn in turns], default=list).encode()
        )
    given = f"a column of {'array' if is_array else type(cell).__name__} values"
    if columns.medium == "text":
        raise UsageError(f'The model takes text, and was given {given}. Cast it to "string".')
    raise UsageError(f"The UDF was given {given}. {files.describe_accepted_files(columns.medium)}")


def _from_struct(struct: pd.DataFrame, medium: str) -> list[str | bytes | None]:
    if medium == "text":
        raise UsageError('The model takes text, and was given a struct. Name its text field, as in "review.body".')
    fields = set(struct.columns)
    any_file = Columns("image")
    if fields >= {*images.SPARK_SIZES, "data"}:
        # Null rows have turned the sizes into floats.
        sizes = struct[list(images.SPARK_SIZES)].fillna(-1).astype(int).to_numpy().tolist()
        headers = (images.SPARK_IMAGE + b"%d %d %d;" % tuple(own) for own in sizes)
        pixels: list[Any] = _cells(struct["data"], any_file)
        return [None if own is None else header + own for header, own in zip(headers, pixels, strict=True)]
    for field in fields & set(files.CONTENT_FIELDS):
        has_path = struct["path"].notna() if "path" in fields else [False] * len(struct)
        pairs = zip(_cells(struct[field], any_file), has_path, strict=True)
        return [files.ONLY_A_PATH if content is None and path else content for content, path in pairs]
    raise UsageError(
        f"The UDF was given a struct of {', '.join(struct.columns)}. {files.describe_accepted_files(medium)}"
    )
