"""Finds the delimiter and the header line of a CSV file from its first lines."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from sparkhf.errors import UsageError, did_you_mean, quote_names
from sparkhf.settings.files import CsvSettings

DEFAULT_DELIMITERS = ",\t;|"
# A file of one column is read with this delimiter, which text does not hold.
NO_DELIMITER = "\x1f"

# A line of a file, after its number. The first line has the number 1.
NumberedLine = tuple[int, str]


@dataclass(frozen=True)
class CsvLayout:
    """How a CSV file is split into rows and cells.

    Attributes:
        delimiter: The character between cells.
        names: The names of the columns. A name may be empty.
        skipped_lines: The number of lines before the data. The header, if there is one, is the last of them.
        quoting: One of the `csv.QUOTE_` constants.
    """

    delimiter: str
    names: Sequence[str]
    skipped_lines: int
    quoting: Any = csv.QUOTE_MINIMAL

    @property
    def has_one_column(self) -> bool:
        return sum(map(bool, self.names)) == 1


@dataclass(frozen=True)
class ExpectedColumn:
    """A column by which a file's header line is recognized.

    Attributes:
        name: The column's name. The file may have it in any letter case.
        setting: The setting that names the column, "column" or "label". It is None if the file may lack the column.
    """

    name: str
    setting: str | None


def candidate_delimiters(settings: CsvSettings) -> str:
    """Returns the characters to try as the delimiter: the one that the user gave, or else the usual ones."""
    if not settings.delimiter:
        return DEFAULT_DELIMITERS
    if settings.delimiter in ("tab", "\\t"):
        return "\t"
    if len(settings.delimiter) != 1:
        raise UsageError('"delimiter" is one character, or the word tab.')
    return settings.delimiter


def layout_without_header(first_lines: Sequence[NumberedLine], delimiters: str, names: Sequence[str]) -> CsvLayout:
    """Returns the layout of a file with no header line. Its delimiter gives the most lines a cell for each name."""

    def count_fitting_lines(delimiter: str) -> int:
        return sum(len(_split_line(line, delimiter)) == len(names) for _, line in first_lines)

    if not any(names):
        raise UsageError('"header" names no column.')
    is_delimiter_given = len(delimiters) == 1
    candidates = delimiters if is_delimiter_given or len(names) > 1 else delimiters + NO_DELIMITER
    return CsvLayout(max(candidates, key=count_fitting_lines), names, skipped_lines=0)


def layout_from_header(
    file: str, first_lines: Sequence[NumberedLine], delimiters: str, expected: ExpectedColumn
) -> CsvLayout:
    """Returns the layout of a file whose header is the first line that has the expected column in a cell.

    If no line has it and the file may lack it, the header is the first line of several cells.
    """
    is_input_column = expected.setting == "column"
    candidates = _candidate_layouts(first_lines, delimiters, allows_single_column=is_input_column)
    if matches := [layout for layout in candidates if expected.name.casefold() in map(str.casefold, layout.names)]:
        layout = matches[0]
        earliest = min(matches, key=lambda match: match.skipped_lines)
        if earliest is not layout and not _is_title(
            file, earliest, layout, first_lines, is_delimiter_given=len(delimiters) == 1
        ):
            return earliest
        return layout if is_input_column else _with_spelling(layout, expected.name)

    likeliest = _likeliest_layout(candidates, first_lines[0])
    if expected.setting:
        raise UsageError(
            f'{file} has no header line with a column "{expected.name}".{did_you_mean(expected.name, likeliest.names)} '
            f'Line {likeliest.skipped_lines} has {quote_names(likeliest.names)}. Set "{expected.setting}" or '
            '"delimiter", or "header" if it has none.'
        )
    return likeliest


def _is_title(
    file: str, single: CsvLayout, several: CsvLayout, first_lines: Sequence[NumberedLine], is_delimiter_given: bool
) -> bool:
    """Returns whether a line with only the column's name is a title, and not the header of a file of one column.

    A later line also has that name, among several cells. It may be the header, or a text such as "call, text, or
    email us". Raises UsageError if the lines below it leave both open.
    """
    lines_below = [line for number, line in first_lines if number > several.skipped_lines]
    rows_below = list(csv.reader(lines_below, delimiter=several.delimiter, skipinitialspace=True))
    fitting_rows = sum(len(cells) == len(several.names) for cells in rows_below)
    if 2 * fitting_rows <= len(rows_below):
        return False
    later_line = dict(first_lines)[several.skipped_lines]
    has_lines_between = any(single.skipped_lines < number < several.skipped_lines for number, _ in first_lines)
    if is_delimiter_given or not (has_lines_between or f"{several.delimiter} " in later_line):
        return True
    raise UsageError(
        f"Line {single.skipped_lines} of {file} may be its header, and so may line {several.skipped_lines}. If the "
        f'file has one column, set "header" to {single.names[0]}. If it has several, set "delimiter".'
    )


def _candidate_layouts(
    first_lines: Sequence[NumberedLine], delimiters: str, allows_single_column: bool
) -> list[CsvLayout]:
    """Returns a layout for each line that may be the header and each delimiter, in the order in which to try them."""
    layouts = _layouts_for(first_lines, delimiters)
    multi_column = [layout for layout in layouts if sum(map(bool, layout.names)) > 1]
    if not allows_single_column:
        return multi_column
    # A file of one column has no delimiter, and its commas may well be unquoted.
    return multi_column + _layouts_for(first_lines, NO_DELIMITER) + layouts


def _layouts_for(first_lines: Sequence[NumberedLine], delimiters: str) -> list[CsvLayout]:
    return [
        CsvLayout(delimiter, _split_line(line, delimiter), skipped_lines=number)
        for number, line in first_lines
        for delimiter in delimiters
    ]


def _likeliest_layout(candidates: Sequence[CsvLayout], first_line: NumberedLine) -> CsvLayout:
    """Returns the widest layout for the first candidate's line. With no candidate, `first_line` names one column."""
    if not candidates:
        number, line = first_line
        return CsvLayout(",", [line.strip()], skipped_lines=number)
    same_line = [layout for layout in candidates if layout.skipped_lines == candidates[0].skipped_lines]
    return max(same_line, key=lambda layout: len(layout.names))


def _with_spelling(layout: CsvLayout, spelling: str) -> CsvLayout:
    """Returns the layout with `spelling` in place of the names that differ from it only in letter case."""
    names = [spelling if name.casefold() == spelling.casefold() else name for name in layout.names]
    return replace(layout, names=names)


def _split_line(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]
