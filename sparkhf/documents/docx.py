"""Reads the text of a Word document: its body, tables and text boxes, and then its footnotes and endnotes.

Tracked changes count as accepted. Page headers and footers, and comments, are left out.
"""

import io
import zipfile
import zlib
from typing import Any

from sparkhf.documents.parsed import HEADING_BREAK, MAX_UNPACKED_BYTES, PARAGRAPH_BREAK, Parsed
from sparkhf.documents.text_builder import LINE_BREAK, TAB, TextBuilder
from sparkhf.errors import RowError

# Tags are named without their namespaces here, since those differ between Word's "strict" and usual formats.
# A Fallback repeats a text box for old programs. The others hold text that was taken out, or only settings.
UNREAD_TAGS = {"Fallback", "del", "moveFrom", "pPr", "rPr"}
BREAK_BY_TAG = {"p": PARAGRAPH_BREAK, "br": LINE_BREAK, "cr": LINE_BREAK, "tab": TAB}
# These stand for a character. The last two are a fraction's denominator and a root in an equation.
TEXT_BY_TAG = {"noBreakHyphen": "-", "den": "/", "rad": "\u221a"}
TABLE_STARTS = {"tbl": TextBuilder.start_table, "tr": TextBuilder.start_row, "tc": TextBuilder.start_cell}
# A paragraph at this outline level is no heading.
BODY_TEXT_LEVEL = "9"
NOTE_PARTS = ("footnotes", "endnotes")
# These are raised by zipfile for a damaged or unusual archive, and SyntaxError by lxml.
READ_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OSError, SyntaxError)


def parse_docx(content: bytes) -> Parsed:
    """Returns the document's text. Raises RowError if the file is broken, or unpacks to too much."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return _read_document(_Package(archive))
    except RowError:
        raise
    except READ_ERRORS:
        raise RowError("The DOCX file is broken, or was cut short.") from None


class _Package:
    """The XML parts in the archive's folder "word". Only those that are asked for are unpacked."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.archive = archive
        self.unpacked_bytes = 0

    def read(self, name: str) -> Any:
        """Returns the root element of a part, or None if there is no such part."""
        from lxml import etree

        # Word on the web calls the main part document2.xml.
        paths = [path for path in (f"word/{name}.xml", f"word/{name}2.xml") if path in self.archive.namelist()]
        if not paths:
            return None
        size = self.archive.getinfo(paths[0]).file_size
        self.unpacked_bytes += size
        if self.unpacked_bytes > MAX_UNPACKED_BYTES:
            raise RowError(f"The DOCX file unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 20} MiB.")
        parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True)
        # Asking for the stated size keeps zipfile from unpacking more, should the archive lie.
        with self.archive.open(paths[0]) as file:
            return etree.fromstring(file.read(size), parser)


def _read_document(package: _Package) -> Parsed:
    document = package.read("document")
    if document is None:
        raise RowError("The file is a ZIP archive, but no Word document.")
    heading_styles = _find_heading_styles(package.read("styles"))
    text = TextBuilder()
    for part in (document, *map(package.read, NOTE_PARTS)):
        if part is not None:
            _add_element(text, part, heading_styles)
    whole_text = text.build()
    if not whole_text.strip() and document.find(".//{*}drawing") is not None:
        raise RowError("The DOCX file is scanned: it has images, and no text. Run OCR on it first.")
    has_embedded_file = document.find(".//{*}altChunk") is not None
    warning = "The document embeds another file, which was not read. Saving it in Word merges the two."
    return Parsed(whole_text, warning=warning if has_embedded_file else None)


def _add_element(text: TextBuilder, element: Any, heading_styles: set[str | None]) -> None:
    tag = str(element.tag).rpartition("}")[2]
    if tag in UNREAD_TAGS:
        return
    text_break = BREAK_BY_TAG.get(tag, "")
    text.add_break(HEADING_BREAK if tag == "p" and _is_heading(element, heading_styles) else text_break)
    if tag in TABLE_STARTS:
        TABLE_STARTS[tag](text)
    text.add_text((element.text or "") if tag == "t" else TEXT_BY_TAG.get(tag, ""))
    is_raised = tag == "sup" or (tag == "r" and _attribute(element.find("{*}rPr/{*}vertAlign"), "val") == "superscript")
    text.is_raised |= is_raised
    for child in element:
        _add_element(text, child, heading_styles)
    text.is_raised &= not is_raised
    text.add_break(text_break)
    if tag == "tbl":
        text.end_table()


def _is_heading(paragraph: Any, heading_styles: set[str | None]) -> bool:
    style = _attribute(paragraph.find("{*}pPr/{*}pStyle"), "val")
    return style in heading_styles or _has_outline_level(paragraph)


def _find_heading_styles(styles: Any) -> set[str | None]:
    """Returns the ids of the styles for headings. Word translates the ids, but not the names."""
    ids = set()
    for style in () if styles is None else styles.iterfind("{*}style"):
        name = (_attribute(style.find("{*}name"), "val") or "").lower()
        if name == "title" or name.startswith("heading ") or _has_outline_level(style):
            ids.add(_attribute(style, "styleId"))
    return ids - {None}


def _has_outline_level(element: Any) -> bool:
    return _attribute(element.find("{*}pPr/{*}outlineLvl"), "val") not in (None, BODY_TEXT_LEVEL)


def _attribute(element: Any, name: str) -> str | None:
    """Returns an attribute that is in the element's own namespace, or None if it or the element is missing."""
    return None if element is None else element.get(f"{element.tag.rpartition('}')[0]}}}{name}")
