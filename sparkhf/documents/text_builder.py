"""Joins the pieces of a document's text, with one break wherever its structure has any."""

import re

from sparkhf.documents.parsed import HEADING_BREAK, PARAGRAPH_BREAK, check_text_size

TAB = "\t"
LINE_BREAK = "\n"
# Of the breaks that meet between two pieces, the last in this list stands for all.
BREAKS = ["", " ", TAB, LINE_BREAK, PARAGRAPH_BREAK, HEADING_BREAK]
NUMBER = re.compile("[-+\u2212]?\\d")


class TextBuilder:
    """Collects text. A break is written only between two pieces, so empty elements leave no trace.

    A table has a line for each row, and a tab before each cell but the first, so that an empty cell keeps its place.

    Attributes:
        is_raised: Whether a superscript has begun, and has no text yet.
    """

    def __init__(self) -> None:
        self.is_raised = False
        self._pieces: list[str] = []
        self._length = 0
        self._pending_break = ""
        # At the start of a cell, this takes the place of the breaks of the paragraphs in the cells.
        self._table_break = ""
        self._has_cell = False

    def add_break(self, text_break: str) -> None:
        self._pending_break = max(self._pending_break, text_break, key=BREAKS.index)

    def start_table(self) -> None:
        self._table_break = PARAGRAPH_BREAK

    def start_row(self) -> None:
        self._table_break = PARAGRAPH_BREAK if self._table_break.startswith(PARAGRAPH_BREAK) else LINE_BREAK
        self._has_cell = False

    def start_cell(self) -> None:
        self._table_break += TAB if self._has_cell else ""
        self._has_cell = True

    def end_table(self) -> None:
        self._table_break = ""
        self.add_break(PARAGRAPH_BREAK)

    def add_text(self, text: str) -> None:
        """Appends the text as it is. Raises RowError once there is too much."""
        if not text:
            return
        # Without a mark, ten to the third would read as 103.
        if self.is_raised and NUMBER.match(text):
            text = f"^{text}"
        starts_cell = self._table_break and self._pending_break != HEADING_BREAK
        text_break = self._table_break if starts_cell else self._pending_break
        self._pieces += [text_break if self._pieces else text_break.lstrip("\n "), text]
        self._pending_break = self._table_break = ""
        self.is_raised = False
        self._length += len(text)
        check_text_size(self._length)

    def build(self) -> str:
        return "".join(self._pieces)
