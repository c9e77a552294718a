"""The hashes by which rows and results are matched. They are part of the output's format.

- A *cell* is a value that a model reads, and the *input hash* is the SHA-256 of a row's cells.
- The *prediction key* stands beside each result: the start of the model's fingerprint, a colon, and the input hash.
- A row's *digest* covers its carried columns and input hashes, so it changes whenever the row must be written again.
"""

from collections.abc import Sequence

from pyspark.sql import Column
from pyspark.sql import functions as sql
from pyspark.sql.types import StringType

from sparkhf.spark.io.cells import file_stamp_column, input_cells, type_of
from sparkhf.spark.io.columns import digest_of
from sparkhf.spark.io.tables import Input
from sparkhf.tasks.base import ROW_KEY, UNREADABLE, Columns

# A prediction key starts with this many digits of the model's fingerprint.
FINGERPRINT_DIGITS = 16
# Digests are most of what a comparison shuffles. Among a trillion rows, two share this many bytes once in 10^15 tables.
DIGEST_BYTES = 16
# This is hashed after the cells of an input for which release 0.1.0 may have stored a wrong result.
CORRECTION_MARK = "corrected"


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


def row_digest(named_columns: Sequence[Column]) -> Column:
    """Returns the digest of a row's carried columns and input hashes. A null counts like a column that is not there."""
    return sql.substring(digest_of(sql.struct(*named_columns)), 1, DIGEST_BYTES)


def sampling_cell(identity: Column) -> Column:
    """Returns the extra cell that gives a row samples of its own, though other rows have the same prompt."""
    return sql.concat(sql.lit(ROW_KEY), identity.cast("string").cast("binary"))


def key_as_text(keys: Sequence[Column], key_types: Sequence[str]) -> Column:
    """Returns a row's key as text that neither a wider type nor the session's time zone changes."""
    values = [
        sql.unix_micros(key) if key_type == "timestamp" else key for key, key_type in zip(keys, key_types, strict=True)
    ]
    return sql.to_json(sql.array(*(value.cast("string") for value in values)))


class ModelCells:
    """The cells that a model reads of each row. Creating it raises UsageError if a column is missing or does not suit.

    Attributes:
        cells: The cells, as expressions on the `source`.
        are_paths: Whether the cells are the paths of files. Then a row can change although the table does not.
    """

    def __init__(self, source: Input, names: Sequence[str], columns: Columns) -> None:
        self.cells = input_cells(source, names, columns)
        for name in source.read_errors.keys() & set(names) if columns.medium == "text" else ():
            unreadable = sql.concat(sql.lit(UNREADABLE), source.read_errors[name].cast("binary"))
            self.cells[-1] = sql.coalesce(unreadable, self.cells[-1])
        self.are_paths = columns.medium != "text" and isinstance(type_of(source, self.cells[0]), StringType)

    def hash(self, extra_cells: Sequence[Column], mark: Column | None) -> Column:
        """Returns the input hash of these cells, the extra ones, and the size and time of any file."""
        file_stamps = [file_stamp_column(self.cells[0])] if self.are_paths else []
        return input_hash([cell.cast("binary") for cell in (*self.cells, *extra_cells, *file_stamps)], mark)
