"""Splits the text of a CSV file into rows, and keeps note of the lines that it does not take for rows."""

import csv
from collections.abc import Iterable, Iterator
from itertools import islice

from sparkhf.errors import UsageError
from sparkhf.spark.io.readers.csv_layout import NO_DELIMITER, CsvLayout


class MalformedRowError(UsageError):
    """A row does not fit the file's layout: it has the wrong number of cells, or its quotes do not match."""


class RowReader:
    """Reads one file's rows, once.

    Attributes:
        doubtful_quote_line: The number of the first line where a quoted cell joins lines that each have a row's cells.
        rows_above_header: How many lines above the header have as many cells as a row.
        repeated_headers: How many later lines repeat the header, as they do in files that were concatenated.
    """

    def __init__(self, file: str, layout: CsvLayout) -> None:
        self.file = file
        self.layout = layout
        self.header = [name.casefold() for name in layout.names]
        # A row need not have cells for the columns with no name at the end of the header.
        self.min_width = max(index for index, name in enumerate(self.header, 1) if name)
        self.doubtful_quote_line: int | None = None
        self.rows_above_header = 0
        self.repeated_headers = 0
        self._lines_of_row: list[str] = []

    def read(self, text: Iterable[str]) -> Iterator[list[str | None]]:
        """Yields each data row with a cell for each column. An empty cell is None."""
        layout = self.layout
        lines = iter(text)
        lines_above_header = list(islice(lines, layout.skipped_lines))[:-1]
        self.rows_above_header = sum(
            len(list(filter(str.strip, line.split(layout.delimiter)))) >= self.min_width for line in lines_above_header
        )
        reader = csv.reader(
            self._record(lines),
            delimiter=layout.delimiter,
            quoting=layout.quoting,
            skipinitialspace=layout.delimiter not in ("\t", " ", NO_DELIMITER),
            strict=True,
        )
        width = len(self.header)
        line_number = layout.skipped_lines + 1
        try:
            for cells in reader:
                if self._is_data(cells, line_number):
                    padded_cells = cells + [""] * width
                    yield [cell or None for cell in padded_cells[:width]]
                line_number += len(self._lines_of_row)
                self._lines_of_row.clear()
        except csv.Error as error:
            cause = str(error).replace(f"'{NO_DELIMITER}'", "end of line")
            raise MalformedRowError(
                f"The row at line {line_number} of {self.file} cannot be read: {cause}. Check its quotes, or set "
                '"quoting" to false if they are ordinary characters.'
            ) from None

    def _record(self, lines: Iterable[str]) -> Iterator[str]:
        for line in lines:
            self._lines_of_row.append(line)
            yield line

    def _is_data(self, cells: list[str], line_number: int) -> bool:
        """Returns whether the cells are neither blank nor a header. Raises MalformedRowError if they do not fit."""
        width = len(self.header)
        folded_cells = [cell.strip().casefold() for cell in cells]
        if not any(folded_cells):
            return False
        # With one column, a text that equals the column's name is likelier than a second header.
        if folded_cells == self.header and (line_number == 1 or not self.layout.has_one_column):
            self.repeated_headers += line_number > 1
            return False
        if len(cells) < self.min_width or any(folded_cells[width:]):
            raise MalformedRowError(
                f"Line {line_number} of {self.file} has {len(cells)} cell(s), and the header {width}. Remove it if "
                "it is no row, or quote any text that holds the delimiter or a line break."
            )
        if self.doubtful_quote_line is None and len(self._lines_of_row) > 1:
            cell_counts = {line.count(self.layout.delimiter) + 1 for line in self._lines_of_row if line.strip()}
            if cell_counts == {width}:
                self.doubtful_quote_line = line_number
        return True

    def list_warnings(self) -> list[str]:
        """Returns a warning for each kind of line that was left out, and that could have been a row."""
        warnings = []
        if self.rows_above_header:
            warnings.append(
                f"The header of {self.file} is line {self.layout.skipped_lines}. {self.rows_above_header} line(s) "
                "above it have as many cells as a row, and are not read."
            )
        if self.repeated_headers:
            warnings.append(f"{self.repeated_headers:,} line(s) of {self.file} repeat its header, and are not read.")
        return warnings
