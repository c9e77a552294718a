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

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession

from sparkhf.errors import UsageError, did_you_mean, some
from sparkhf.spark.importing.label_types import with_typed_labels
from sparkhf.spark.importing.structured import read_parquet
from sparkhf.tasks.text import MAX_CELL_BYTES
from sparkhf.training_settings import PrepareSettings

DELIMITERS = ",\t;|"
# The header is looked for among this many lines.
HEAD_LINES = 100
ROWS_AT_ONCE = 10_000


@dataclass(frozen=True)
class Layout:
    delimiter: str
    names: Sequence[str]
    skip: int  # the lines before the data
    quoting: Any = csv.QUOTE_MINIMAL


class _Misfit(UsageError):
    """A row that the layout does not fit."""


def read_splits(
    spark: SparkSession, splits: Mapping[str, Sequence[str]], job: PrepareSettings, folder: Path
) -> dict[str, DataFrame]:
    try:
        codecs.lookup(job.encoding)
    except LookupError:
        raise UsageError(f'There is no encoding "{job.encoding}". Try utf-8, utf-16 or cp1252.') from None
    # Python's own limit is 128 KB.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_BYTES))
    frames, delimiters = {}, set()
    for number, (split, files) in enumerate(splits.items()):
        targets = [folder / f"{number}-{part}.parquet" for part in range(len(files))]
        for file, target in zip(files, targets, strict=True):
            # Other splits may lack the label column, as GLUE's test files do.
            layout = _find_layout(file, job, needs_label=split == "train" or len(splits) == 1)
            delimiters.add(layout.delimiter)
            try:
                _convert(file, layout, job.encoding, target)
            except _Misfit:
                if layout.delimiter != "\t":
                    raise
                # Plain TSV has no quoting: a quote at the start of a cell is part of the text.
                _convert(file, replace(layout, quoting=csv.QUOTE_NONE), job.encoding, target)
        frames[split] = read_parquet(spark, list(map(str, targets)))
    # Spreadsheets take the semicolon where the comma is the decimal mark.
    return with_typed_labels(frames, job.label, job.decimal, commas_likely=delimiters == {";"})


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


def _find_layout(file: str, job: PrepareSettings, needs_label: bool) -> Layout:
    """The header is the first line that has the label column's name in a cell."""
    delimiters = {"tab": "\t", "\\t": "\t"}.get(job.delimiter or "", job.delimiter) or DELIMITERS
    if job.delimiter and len(delimiters) != 1:
        raise UsageError('"delimiter" is one character, or the word tab.')
    with _open(file, job.encoding) as text:
        head = [(number, line) for number, line in enumerate(islice(text, HEAD_LINES), 1) if line.strip()]
    if not head:
        raise UsageError(f"{file} is empty.")

    def cells(line: str, delimiter: str) -> list[str]:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]

    if job.header:
        fits = {mark: sum(len(cells(line, mark)) == len(job.header) for _, line in head) for mark in delimiters}
        return Layout(max(fits, key=fits.__getitem__), job.header, skip=0)
    candidates = [Layout(mark, cells(line, mark), number) for number, line in head for mark in delimiters]
    candidates = [layout for layout in candidates if sum(map(bool, layout.names)) > 1]
    for layout in candidates:
        if job.label.casefold() in map(str.casefold, layout.names):
            # One spelling in all files.
            return replace(
                layout, names=[job.label if n.casefold() == job.label.casefold() else n for n in layout.names]
            )
    first = [layout for layout in candidates if layout.skip == candidates[0].skip]
    likeliest = max(first, key=lambda layout: len(layout.names), default=Layout(",", [head[0][1].strip()], head[0][0]))
    if needs_label:
        raise UsageError(
            f'{file} has no header line with a column "{job.label}".{did_you_mean(job.label, likeliest.names)} Line '
            f'{likeliest.skip} has {some(likeliest.names)}. Set "label" or "delimiter", or "header" if it has none.'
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
    lines, width = islice(text, layout.skip, None), len(layout.names)
    spaced = layout.delimiter not in "\t "
    reader = csv.reader(lines, delimiter=layout.delimiter, quoting=layout.quoting, skipinitialspace=spaced, strict=True)
    header, start = [name.casefold() for name in layout.names], layout.skip + 1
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
