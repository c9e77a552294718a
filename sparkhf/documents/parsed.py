"""What a parser makes of a file, and the limits that all parsers keep to."""

from dataclasses import dataclass

from sparkhf.errors import RowError
from sparkhf.tasks.text import MAX_CELL_BYTES

MAX_FILE_BYTES = 256 << 20
MAX_PAGES = 10_000
# This is for the XML in a DOCX file, which takes about ten times its size in memory. Images are never unpacked.
MAX_UNPACKED_BYTES = 128 << 20

TOO_LARGE_ERROR = f"The file is larger than the limit of {MAX_FILE_BYTES >> 20} MiB."
# A parser puts these before a paragraph and before a heading. So the text shows its structure, and has no markup.
PARAGRAPH_BREAK = "\n\n"
HEADING_BREAK = "\n\n\n"


@dataclass(frozen=True)
class Parsed:
    """The text of a file.

    Attributes:
        page_starts: For a PDF, the offset in the text at which each page starts.
        warning: A sentence on what the text lacks. Like an error, it is the same for all files with that fault.
    """

    text: str
    page_starts: list[int] | None = None
    warning: str | None = None


def check_text_size(size: int) -> None:
    """Raises RowError if a text of that many bytes, or characters, is more than a model may be given."""
    if size > MAX_CELL_BYTES:
        raise RowError(f"The file's text is larger than the limit of {MAX_CELL_BYTES >> 20} MiB.")
