"""Joins the pieces of a document's text, with one break wherever its structure has any."""

from sparkhf.documents.parsed import HEADING_BREAK, PARAGRAPH_BREAK, check_text_size

CELL_BREAK = "\t"
LINE_BREAK = "\n"
# Of the breaks that meet between two pieces, the last in this list stands for all.
BREAKS = ["", " ", CELL_BREAK, LINE_BREAK, PARAGRAPH_BREAK, HEADING_BREAK]


class TextBuilder:
    """Collects text. A break is written only between two pieces, so empty elements leave no trace."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._length = 0
        self._pending_break = ""

    def add_break(self, text_break: str) -> None:
        self._pending_break = max(self._pending_break, text_break, key=BREAKS.index)

    def add_text(self, text: str) -> None:
        """Appends the text as it is. Raises RowError once there is too much."""
        if not text:
            return
        self._pieces += [self._pending_break, text] if self._pieces else [text]
        self._pending_break = ""
        self._length += len(text)
        check_text_size(self._length)

    def build(self) -> str:
        return "".join(self._pieces)
