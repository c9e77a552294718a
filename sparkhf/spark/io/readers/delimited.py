"""Reads CSV and TSV files as people save them, row by row on the driver, and passes them to Spark as Parquet files."""

import codecs
import csv
import gzip
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO
from uuid import uuid4

import chardet
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession

from sparkhf.errors import UsageError
from sparkhf.settings.files import CsvSettings
from sparkhf.settings.training import PrepareSettings
from sparkhf.spark.io.readers.csv_layout import (
    NO_DELIMITER,
    CsvLayout,
    ExpectedColumn,
    NumberedLine,
    candidate_delimiters,
    layout_from_header,
    layout_without_header,
)
from sparkhf.spark.io.readers.label_types import with_typed_labels
from sparkhf.spark.io.readers.structured import read_parquet
from sparkhf.tasks.text import MAX_CELL_BYTES

# The header is looked for among this many lines.
MAX_HEADER_LINE = 100
ROWS_PER_BATCH = 10_000
# These are the encodings that spreadsheets save, by chardet's name for each, with the codec that reads it.
CODECS = {"ascii": "utf-8-sig", "utf-8": "utf-8-sig", "utf-8-sig": "utf-8-sig", "utf-16": "utf-16", "cp1252": "cp1252"}
# chardet reads no more than this much of a file.
DETECTED_BYTES = 16 << 20
# ASCII bytes do not tell those encodings apart, and they can mislead chardet. It calls a file binary if it has many
# control characters, as logs do, or if its first column's name is a file signature, such as "ARROW1".
ASCII_TO_SPACES = bytes.maketrans(bytes(range(128)), b" " * 128)


class _MalformedRowError(UsageError):
    """A row does not fit the file's layout: it has the wrong number of cells, or its quotes do not match."""


def read_splits(
    spark: SparkSession, splits: Mapping[str, Sequence[str]], settings: PrepareSettings, folder: Path
) -> dict[str, DataFrame]:
    """Returns the rows of each split's files. All columns are text, except that the label's type is inferred.

    The Parquet files are written to `folder`, which the executors must be able to read.
    """
    rows_by_split = {}
    delimiters = set()
    for split, files in splits.items():
        # Splits other than the training split may lack the label column, as GLUE's test files do.
        expected = _expected_column(settings, requires_label=split == "train" or len(splits) == 1)
        rows_by_split[split], split_delimiters = read_files(spark, files, settings, expected, folder)
        delimiters |= split_delimiters
    if not settings.stratify:
        return rows_by_split
    # Spreadsheets delimit with the semicolon where the comma is the decimal separator.
    return with_typed_labels(rows_by_split, settings.label, settings.decimal, decimal_comma_likely=delimiters == {";"})


def _expected_column(settings: PrepareSettings, requires_label: bool) -> ExpectedColumn:
    """Returns the column to recognize a header by: the label, or the first input column if no label is read."""
    if not settings.stratify:
        return ExpectedColumn(settings.column[0] if settings.column else "text", setting="column")
    return ExpectedColumn(settings.label, setting="label" if requires_label else None)


def read_files(
    spark: SparkSession, files: Sequence[str], settings: CsvSettings, expected: ExpectedColumn, folder: Path
) -> tuple[DataFrame, set[str]]:
    """Returns the rows of the files, with every column as text, and the delimiters that the files have.

    The Parquet files are written to `folder`, which the executors must be able to read.
    """
    try:
        codecs.lookup(settings.encoding or "utf-8")
    except LookupError:
        raise UsageError(f'There is no encoding "{settings.encoding}". Try utf-8, utf-16 or cp1252.') from None
    # Python's limit for a cell is 128 KB. A cell past sparkhf's limit must fail its row alone, and not the file.
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_CELL_BYTES))
    parquet_files = [folder / f"{uuid4().hex}.parquet" for _ in files]
    delimiters = set()
    spellings: dict[str, str] = {}
    for file, parquet_file in zip(files, parquet_files, strict=True):
        encoding = settings.encoding or _encoding_of(file)
        layout = _find_layout(file, encoding, settings, expected)
        # A column keeps the letter case of the first file that has it, so that the files' schemas merge.
        layout = replace(layout, names=[spellings.setdefault(name.casefold(), name) for name in layout.names])
        delimiters.add(layout.delimiter)
        try:
            _convert_to_parquet(file, layout, encoding, parquet_file)
        except _MalformedRowError:
            if layout.delimiter != "\t":
                raise
            # Plain TSV has no quoting: a quote at the start of a cell is part of the text.
            _convert_to_parquet(file, replace(layout, quoting=csv.QUOTE_NONE), encoding, parquet_file)
    return read_parquet(spark, list(map(str, parquet_files))), delimiters


def _encoding_of(file: str) -> str:
    """Returns the codec for the file's encoding, as chardet detects it."""
    detector = chardet.UniversalDetector(max_bytes=DETECTED_BYTES, include_encodings=CODECS, compat_names=False)
    with _open(file, "latin-1") as text:
        while not detector.done and (block := text.read(1 << 20)):
            detector.feed(block.encode("latin-1").translate(ASCII_TO_SPACES))
    encoding = detector.close()["encoding"]
    if encoding is None:
        raise UsageError(f'{file} is not a text file. If it is one, name its "encoding".')
    return CODECS[encoding]


@contextmanager
def _open(file: str, encoding: str) -> Iterator[IO[str]]:
    """Opens a plain or gzipped file as text. A failure to read or decode it in the block raises UsageError."""
    open_file = gzip.open if file.lower().endswith(".gz") else open
    try:
        with open_file(file, "rt", encoding=encoding, newline="") as text:
            yield text
    except UnicodeError:
        raise UsageError(
            f'{file} is not {encoding.removesuffix("-sig")} text. Name its "encoding", such as cp1252 or utf-16.'
        ) from None
    except (OSError, EOFError) as error:
        raise UsageError(f"{file} cannot be read: {error}.") from None


def _find_layout(file: str, encoding: str, settings: CsvSettings, expected: ExpectedColumn) -> CsvLayout:
    delimiters = candidate_delimiters(settings)
    first_lines = _read_first_lines(file, encoding)
    if not first_lines:
        raise UsageError(f"{file} is empty.")
    if settings.header:
        return layout_without_header(first_lines, delimiters, names=settings.header)
    return layout_from_header(file, first_lines, delimiters, expected)


def _read_first_lines(file: str, encoding: str) -> list[NumberedLine]:
    """Returns the lines that may be the header, without blank lines and byte order marks."""
    with _open(file, encoding) as text:
        lines = (line.removeprefix("\ufeff") for line in islice(text, MAX_HEADER_LINE))
        return [(number, line) for number, line in enumerate(lines, 1) if line.strip()]


def _convert_to_parquet(file: str, layout: CsvLayout, encoding: str, parquet_file: Path) -> None:
    names = [name or f"column_{number}" for number, name in enumerate(layout.names, 1)]
    folded_names = [name.casefold() for name in names]
    if repeated := [name for name in names if folded_names.count(name.casefold()) > 1]:
        raise UsageError(f'The header of {file} has the column "{repeated[0]}" twice. Rename one.')
    schema = pa.schema([(name, pa.string()) for name in names])
    with _open(file, encoding) as text, pq.ParquetWriter(parquet_file, schema) as writer:
        rows = _read_rows(text, layout, file)
        while batch := list(islice(rows, ROWS_PER_BATCH)):
            columns = [list(column) for column in zip(*batch, strict=True)]
            writer.write(pa.table(columns, schema=schema))


def _read_rows(text: IO[str], layout: CsvLayout, file: str) -> Iterator[list[str | None]]:
    """Yields each data row with a cell for each column. An empty cell is None."""
    reader = csv.reader(
        islice(text, layout.skipped_lines, None),
        delimiter=layout.delimiter,
        quoting=layout.quoting,
        skipinitialspace=layout.delimiter not in ("\t", " ", NO_DELIMITER),
        strict=True,
    )
    header = [name.casefold() for name in layout.names]
    width = len(header)
    # A row need not have cells for the columns with no name at the end of the header.
    min_width = width - _count_trailing_blanks(header)
    line_number = layout.skipped_lines + 1
    try:
        for cells in reader:
            folded_cells = [cell.strip().casefold() for cell in cells]
            # Files that were concatenated repeat their header.
            is_data = any(folded_cells) and folded_cells != header
            if is_data:
                if len(cells) < min_width or any(folded_cells[width:]):
                    raise _MalformedRowError(
                        f"Line {line_number} of {file} has {len(cells)} cell(s), and the header {width}. Remove it if "
                        "it is no row, or quote any text that holds the delimiter or a line break."
                    )
                padded_cells = cells + [""] * width
                yield [cell or None for cell in padded_cells[:width]]
            line_number = layout.skipped_lines + reader.line_num + 1
    except csv.Error as error:
        raise _MalformedRowError(
            f"The row at line {line_number} of {file} cannot be read: {error}. Check its quotes."
        ) from None


def _count_trailing_blanks(names: Sequence[str]) -> int:
    return next(count for count, name in enumerate(reversed(names)) if name)
