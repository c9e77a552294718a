"""CSV and TSV files as people save them, read row by row on the driver and passed to Spark as Parquet files."""

import codecs
import csv
import gzip
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import IO, Any
from uuid import uuid4

import chardet
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession

from sparkhf.errors import UsageError, did_you_mean, quote_names
from sparkhf.settings.files import CsvSettings
from sparkhf.settings.training import PrepareSettings
from sparkhf.spark.io.readers.label_types import with_typed_labels
from sparkhf.spark.io.readers.structured import read_parquet
from sparkhf.tasks.text import MAX_CELL_BYTES

DELIMITERS = ",\t;|"
# The header is looked for among this many lines.
HEAD_LINES = 100
ROWS_AT_ONCE = 10_000
NO_DELIMITER = "\x1f"
# The encodings that spreadsheets save, by chardet's name for each, with the codec that reads it.
CODECS = {"ascii": "utf-8-sig", "utf-8": "utf-8-sig", "utf-8-sig": "utf-8-sig", "utf-16": "utf-16", "cp1252": "cp1252"}
DETECTED_BYTES = 16 << 20
# chardet calls a file binary if it has many control characters, as logs and files with the delimiter \x01 do.
CONTROLS_TO_SPACES = bytes.maketrans(bytes(range(32)), b" " * 32)


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: Sequence[str]
    skip: int  # the lines before the data
    quoting: Any = csv.QUOTE_MINIMAL


@dataclass(frozen=True)
class Reading:
    anchor: str  # a column that the header is known by
    setting: str | None  # the one that names it; None if the file may lack it
    asked: CsvSettings


class _Misfit(UsageError):
    """A row that the layout does not fit."""


def read_splits(
    spark: SparkSession, splits: Mapping[str, Sequence[str]], job: PrepareSettings, folder: Path
) -> dict[str, DataFrame]:
    frames = {}
    delimiters = set()
    for split, files in splits.items():
        # Other splits may lack the label column, as GLUE's test files do.
        setting = "label" if split == "train" or len(splits) == 1 else None
        reading = Reading(job.label, setting, job)
        if not job.stratify:
            reading = Reading(next(iter(job.column), "text"), "column", job)
        frames[split], found = read_files(spark, files, reading, folder)
        delimiters |= found
    # Spreadsheets take the semicolon where the comma is the decimal mark.
    if not job.stratify:
        return frames
    return with_typed_labels(frames, job.label, job.decimal, commas_likely=delimiters == {";"})


def read_files(spark: SparkSession, files: Sequence[str], reading: Reading, folder: Path) -> tuple[DataFrame, set[str]]:
    """The rows, with every column as text, and the delimiters that were found."""
    try:
        codecs.lookup(reading.asked.encoding or "utf-8")
    except LookupError:
        raise UsageError(f'There is no encoding "{reading.asked.encoding}". Try utf-8, utf-16 or cp1252.') from None
    # Python's own limit is 128 KB. A cell past sparkhf's is an error of its row alone.
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_CELL_BYTES))
    targets = [folder / f"{uuid4().hex}.parquet" for _ in files]
    delimiters = set()
    spellings: dict[str, str] = {}
    for file, target in zip(files, targets, strict=True):
        encoding = reading.asked.encoding or _encoding_of(file)
        layout = _find_layout(file, reading, encoding)
        # One spelling in all files.
        layout = replace(layout, names=[spellings.setdefault(name.casefold(), name) for name in layout.names])
        delimiters.add(layout.delimiter)
        try:
            _convert(file, layout, encoding, target)
        except _Misfit:
            if layout.delimiter != "\t":
                raise
            # Plain TSV has no quoting: a quote at the start of a cell is part of the text.
            _convert(file, replace(layout, quoting=csv.QUOTE_NONE), encoding, target)
    return read_parquet(spark, list(map(str, targets))), delimiters


def _encoding_of(file: str) -> str:
    """Returns the codec for the file's encoding, as chardet detects it."""
    detector = chardet.UniversalDetector(max_bytes=DETECTED_BYTES, include_encodings=CODECS, compat_names=False)
    with _open(file, "latin-1") as text:
        while not detector.done and (block := text.read(1 << 20)):
            detector.feed(block.encode("latin-1").translate(CONTROLS_TO_SPACES))
    return CODECS[detector.close()["encoding"] or ""]


@contextmanager
def _open(file: str, encoding: str) -> Iterator[IO[str]]:
    try:
        with (gzip.open if file.lower().endswith(".gz") else open)(file, "rt", encoding=encoding, newline="") as text:
            yield text
    except UnicodeError:
        raise UsageError(
            f'{file} is not {encoding.removesuffix("-sig")} text. Name its "encoding", such as cp1252 or utf-16.'
        ) from None
    except (OSError, EOFError) as error:
        raise UsageError(f"{file} cannot be read: {error}.") from None


def _find_layout(file: str, reading: Reading, encoding: str) -> Layout:
    """The header is the first line that has the anchor in a cell."""
    job = reading.asked
    anchor = reading.anchor
    delimiters = {"tab": "\t", "\\t": "\t"}.get(job.delimiter or "", job.delimiter) or DELIMITERS
    if job.delimiter and len(delimiters) != 1:
        raise UsageError('"delimiter" is one character, or the word tab.')
    with _open(file, encoding) as text:
        lines = (line.removeprefix("\ufeff") for line in islice(text, HEAD_LINES))
        head = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if not head:
        raise UsageError(f"{file} is empty.")

    def cells(line: str, delimiter: str) -> list[str]:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]

    if job.header:
        fits = {mark: sum(len(cells(line, mark)) == len(job.header) for _, line in head) for mark in delimiters}
        return Layout(max(fits, key=fits.__getitem__), job.header, skip=0)
    every = [Layout(mark, cells(line, mark), number) for number, line in head for mark in delimiters]
    candidates = [layout for layout in every if sum(map(bool, layout.names)) > 1]
    if reading.setting == "column":
        # A file of one column has no delimiter, and its commas may well be unquoted.
        candidates += [Layout(NO_DELIMITER, cells(line, NO_DELIMITER), number) for number, line in head] + every
    for layout in candidates:
        if anchor.casefold() in map(str.casefold, layout.names):
            if reading.setting == "column":
                return layout
            return replace(layout, names=[anchor if n.casefold() == anchor.casefold() else n for n in layout.names])
    first = [layout for layout in candidates if layout.skip == candidates[0].skip]
    likeliest = max(first, key=lambda layout: len(layout.names), default=Layout(",", [head[0][1].strip()], head[0][0]))
    if reading.setting:
        raise UsageError(
            f'{file} has no header line with a column "{anchor}".{did_you_mean(anchor, likeliest.names)} Line '
            f'{likeliest.skip} has {quote_names(likeliest.names)}. Set "{reading.setting}" or "delimiter", or "header" if it '
            "has none."
        )
    return likeliest


def _convert(file: str, layout: Layout, encoding: str, target: Path) -> None:
    names = [name or f"column_{place}" for place, name in enumerate(layout.names, 1)]
    folded = [name.casefold() for name in names]
    if twice := [name for name in names if folded.count(name.casefold()) > 1]:
        raise UsageError(f'The header of {file} has the column "{twice[0]}" twice. Rename one.')
    schema = pa.schema([(name, pa.string()) for name in names])
    with _open(file, encoding) as text, pq.ParquetWriter(target, schema) as writer:
        rows = _rows(text, layout, file)
        while part := list(islice(rows, ROWS_AT_ONCE)):
            writer.write(pa.table(list(map(list, zip(*part, strict=True))), schema=schema))


def _rows(text: IO[str], layout: Layout, file: str) -> Iterator[list[str | None]]:
    lines = islice(text, layout.skip, None)
    width = len(layout.names)
    spaced = layout.delimiter not in f"\t {NO_DELIMITER}"
    reader = csv.reader(lines, delimiter=layout.delimiter, quoting=layout.quoting, skipinitialspace=spaced, strict=True)
    header = [name.casefold() for name in layout.names]
    start = layout.skip + 1
    least = width - _trailing_blanks(header)
    try:
        for cells in reader:
            plain = [cell.strip().casefold() for cell in cells]
            # Files that were joined repeat their header.
            if any(plain) and plain != header:
                if len(cells) < least or any(plain[width:]):
                    raise _Misfit(
                        f"Line {start} of {file} has {len(cells)} cell(s), and the header {width}. Remove it if it is "
                        "no row, or quote any text that holds the delimiter or a line break."
                    )
                yield [cell or None for cell in (cells + [""] * width)[:width]]
            start = layout.skip + reader.line_num + 1
    except csv.Error as error:
        raise _Misfit(f"The row at line {start} of {file} cannot be read: {error}. Check its quotes.") from None


def _trailing_blanks(names: Sequence[str]) -> int:
    return next(count for count, name in enumerate(reversed(names)) if name)
