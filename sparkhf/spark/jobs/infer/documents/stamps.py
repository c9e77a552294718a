"""The `document_key`, which every row of a document has. It is part of the output's format.

Its three parts are joined by colons:

1. The *source stamp* changes whenever the document must be read again. It covers the document's id, the plan's
   fingerprint, and a file's size and modification time or else the hash of the cell.
2. The *row stamp* covers the document's other columns.
3. The *checksum* of the document's rows shows whether someone has edited or deleted any of them in the output.
"""

from collections.abc import Sequence

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.spark.io.cells import type_of
from sparkhf.spark.io.columns import column_or_none, digest_of, exact_column, find_column
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.infer.documents.plan import KEY_COLUMN, DocumentPlan
from sparkhf.spark.jobs.infer.hashing import key_as_text

ID_DIGITS = 32
STAMP_DIGITS = 16


def document_id(rows: Input, plan: DocumentPlan) -> Column:
    """Returns a hash of the document's key. It is null if any part of the key is, or if the rows lack one."""
    keys = [key for name in plan.key if (key := column_or_none(rows, name)) is not None]
    if len(keys) < len(plan.key):
        return sql.lit(None).cast("string")
    key_text = key_as_text(keys, [type_of(rows, key).simpleString() for key in keys])
    has_null = sql.array_contains(sql.array(*(key.isNull() for key in keys)), True)
    return sql.when(~has_null, _hash(key_text, ID_DIGITS))


def stored_document_id(stored: DataFrame, plan: DocumentPlan) -> Column:
    return document_id(Input(stored, "the output"), plan)


def source_stamp(source: Input, plan: DocumentPlan) -> Column:
    content = [sql.col("size"), sql.unix_millis("modified")] if source.files else [sql.sha2(plan.cell(source), 256)]
    parts = [document_id(source, plan), sql.lit(plan.fingerprint), *(each.cast("string") for each in content)]
    return _hash(sql.concat_ws(":", *parts), STAMP_DIGITS)


def row_stamp(source: Input, plan: DocumentPlan) -> Column:
    columns = [exact_column(name) for name in plan.kept_names if name.lower() != plan.column.lower()]
    columns = columns or [find_column(source, plan.key[0])]
    return sql.substring(sql.lower(sql.hex(digest_of(sql.struct(*columns)))), 1, STAMP_DIGITS)


def row_checksum(values: Sequence[Column]) -> Column:
    """Returns a number for one row. A document's checksum is the sum of those of its rows."""
    texts = (sql.coalesce(value.cast("string"), sql.lit("")) for value in values)
    return sql.crc32(sql.concat_ws(":", *texts).cast("binary"))


def join_key(source: Column, row: Column, checksum: Column) -> Column:
    return sql.concat_ws(":", source, row, checksum.cast("string"))


def split_stored_key() -> list[Column]:
    """Returns the three parts of the output's `document_key`, as text."""
    return [sql.get(sql.split(KEY_COLUMN, ":"), index) for index in range(3)]


def _hash(text: Column, digits: int) -> Column:
    return sql.substring(sql.sha2(text, 256), 1, digits)
