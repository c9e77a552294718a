"""Reads CSV and TSV files as people save them, row by row on the driver, and passes them to Spark as Parquet files."""

import codecs
import csv
import gzip
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import IO

import chardet
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame

from sparkhf.errors import UsageError, without_password
from sparkhf.settings.files import CsvSettings
from sparkhf.settings.training import PrepareSettings
from sparkhf.spark.io.readers.csv_layout import (
    CsvLayout,
    ExpectedColumn,
    NumberedLine,
    candidate_delimiters,
    layout_from_header,
    layout_without_header,
)
from sparkhf.spark.io.readers.csv_rows import MalformedRowError, RowReader
from sparkhf.spark.io.readers.formats import suffix_of
from sparkhf.spark.io.readers.label_types import with_typed_labels
from sparkhf.spark.io.readers.parquet import read_parquet
from sparkhf.spark.io.readers.reading import Reading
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


@dataclass(frozen=True)
class CsvFile:
    """A plain or gzipped file. Messages call it by `name`, its path or URI, and the driver has it at `path`."""

    name: str
    path: Path

    @contextmanager
    def open(self, encoding: str) -> Iterator[IO[str]]:
        """Opens the file as text. A failure to read or decode it in the block raises UsageError."""
        open_file = gzip.open if self.name.lower().endswith(".gz") else open
        try:
            with open_file(self.path, "rt", encoding=encoding, newline="") as text:
                yield text
        except UnicodeError:
            raise UsageError(
                f'{self.name} is not {encoding.removesuffix("-sig")} text. Name its "encoding", such as cp1252 or '
                "utf-16."
            ) from None
        except (OSError, EOFError) as error:
            raise UsageError(f"{self.name} cannot be read: {error}.") from None


def read_splits(
    reading: Reading, splits: Mapping[str, Sequence[str]], settings: PrepareSettings
) -> dict[str, DataFrame]:
    """Returns the rows of each split's files. All columns are text, except that the label's type is inferred."""
    rows_by_split = {}
    delimiters = set()
    for split, files in splits.items():
        # Splits other than the training split may lack the label column, as GLUE's test files do.
        expected = _expected_column(settings, requires_label=split == "train" or len(splits) == 1)
        rows_by_split[split], split_delimiters = read_files(reading, files, settings, expected)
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
    reading: Reading, files: Sequence[str], settings: CsvSettings, expected: ExpectedColumn
) -> tuple[DataFrame, set[str]]:
    """Returns the rows of the files, with every column as text, and the delimiters that the files have."""
    try:
        codecs.lookup(settings.encoding or "utf-8")
    except LookupError:
        raise UsageError(f'There is no encoding "{settings.encoding}". Try utf-8, utf-16 or cp1252.') from None
    # Python's limit for a cell is 128 KB. A cell past sparkhf's limit must fail its row alone, and not the file.
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_CELL_BYTES))
    folder = reading.new_folder()
    parquet_files = [folder / f"{number}.parquet" for number in range(len(files))]
    delimiters = set()
    spellings: dict[str, str] = {}
    for file, parquet_file in zip(files, parquet_files, strict=True):
        with reading.on_driver(file) as path:
            csv_file = CsvFile(without_password(file), path)
            delimiter, warnings = convert_file(csv_file, settings, expected, parquet_file, spellings)
        delimiters.add(delimiter)
        reading.warnings += warnings
    return read_parquet(reading, list(map(str, parquet_files))), delimiters


def convert_file(
    file: CsvFile,
    settings: CsvSettings,
    expected: ExpectedColumn,
    parquet_file: Path,
    spellings: dict[str, str] | None = None,
) -> tuple[str, list[str]]:
    """Writes a file's rows as Parquet. Returns its delimiter, and warnings about lines that may have been misread.

    `spellings` has the column names of earlier files, by their folded case, and gains this file's. A column keeps the
    letter case of the first file that has it, so that the files' schemas merge.
    """
    spellings = {} if spellings is None else spellings
    encoding = settings.encoding or _encoding_of(file)
    layout = _find_layout(file, encoding, settings, expected)
    layout = replace(layout, names=[spellings.setdefault(name.casefold(), name) for name in layout.names])
    return layout.delimiter, _convert_with_right_quoting(file, layout, encoding, settings.quoting, parquet_file)


def _convert_with_right_quoting(
    file: CsvFile, layout: CsvLayout, encoding: str, quoting: bool | None, parquet_file: Path
) -> list[str]:
    """Converts a file, with its quotes read as the setting "quoting" says or as they seem meant. Returns warnings."""
    plain_layout = replace(layout, quoting=csv.QUOTE_NONE)
    if quoting is not None:
        return _convert_to_parquet(
            file, RowReader(file.name, layout if quoting else plain_layout), encoding, parquet_file
        )

    # Plain TSV has no quoting: a quote at the start of a cell is part of the text.
    is_tsv = layout.delimiter == "\t" or (layout.has_one_column and suffix_of(file.name) != ".csv")
    reader = RowReader(file.name, layout)
    try:
        warnings = _convert_to_parquet(file, reader, encoding, parquet_file)
    except MalformedRowError:
        if not is_tsv:
            raise
        return _convert_to_parquet(file, RowReader(file.name, plain_layout), encoding, parquet_file)
    if reader.doubtful_quote_line is None or (layout.has_one_column and not is_tsv):
        return warnings
    doubt = (
        f"A quote at line {reader.doubtful_quote_line} of {file.name} joins lines that could each be a row. Set "
        '"quoting" to false if each line is a row, and to true if the quote opens a text of several lines.'
    )
    if layout.has_one_column:
        raise UsageError(doubt)
    if is_tsv:
        return _convert_to_parquet(file, RowReader(file.name, plain_layout), encoding, parquet_file)
    return [*warnings, doubt]


def _encoding_of(file: CsvFile) -> str:
    """Returns the codec for the file's encoding, as chardet detects it."""
    detector = chardet.UniversalDetector(max_bytes=DETECTED_BYTES, include_encodings=CODECS, compat_names=False)
    with file.open("latin-1") as text:
        while not detector.done and (block := text.read(1 << 20)):
            detector.feed(block.encode("latin-1").translate(ASCII_TO_SPACES))
    encoding = detector.close()["encoding"]
    if encoding is None:
        raise UsageError(f'{file.name} is not a text file. If it is one, name its "encoding".')
    return CODECS[encoding]


def _find_layout(file: CsvFile, encoding: str, settings: CsvSettings, expected: ExpectedColumn) -> CsvLayout:
    delimiters = candidate_delimiters(settings)
    first_lines = _read_first_lines(file, encoding)
    if not first_lines:
        raise UsageError(f"{file.name} is empty.")
    if settings.header:
        return layout_without_header(first_lines, delimiters, names=settings.header)
    return layout_from_header(file.name, first_lines, delimiters, expected)


def _read_first_lines(file: CsvFile, encoding: str) -> list[NumberedLine]:
    """Returns the lines that may be the header, without blank lines and byte order marks."""
    with file.open(encoding) as text:
        lines = (line.removeprefix("\ufeff") for line in islice(text, MAX_HEADER_LINE))
        return [(number, line) for number, line in enumerate(lines, 1) if line.strip()]


def _convert_to_parquet(file: CsvFile, reader: RowReader, encoding: str, parquet_file: Path) -> list[str]:
    """Writes the file's rows as Parquet, and returns the reader's warnings."""
    names = [name or f"column_{number}" for number, name in enumerate(reader.layout.names, 1)]
    folded_names = [name.casefold() for name in names]
    if repeated := [name for name in names if folded_names.count(name.casefold()) > 1]:
        raise UsageError(f'The header of {file.name} has the column "{repeated[0]}" twice. Rename one.')
    schema = pa.schema([(name, pa.string()) for name in names])
    with file.open(encoding) as text, pq.ParquetWriter(parquet_file, schema) as writer:
        rows = reader.read(text)
        while batch := list(islice(rows, ROWS_PER_BATCH)):
            columns = [list(column) for column in zip(*batch, strict=True)]
            writer.write(pa.table(columns, schema=schema))
    return reader.list_warnings()
