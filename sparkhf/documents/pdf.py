"""Reads the text of a PDF with PDFium, the library in Chrome."""

import re
from contextlib import closing
from typing import Any

from sparkhf.documents.parsed import MAX_PAGES, Parsed, check_text_size
from sparkhf.errors import RowError

# Where a hyphen splits a word over two lines, PDFium joins the lines and puts one of these for the hyphen.
LINE_END_HYPHEN = re.compile("[\x02\ufffe](.?)")
LINE_END = re.compile(r"(?<! ) *\r?\n")


def parse_pdf(content: bytes) -> Parsed:
    """Returns a line of text for each printed line. Raises RowError for a broken, encrypted, scanned or huge file."""
    import pypdfium2 as pdfium

    try:
        with closing(pdfium.PdfDocument(content)) as document:
            return _read_pages(document)
    except pdfium.PdfiumError as error:
        if re.search("password|security", str(error), re.IGNORECASE):
            raise RowError("The PDF file is encrypted. Save a copy without its password.") from None
        raise RowError("The PDF file is broken, or was cut short.") from None


def _read_pages(document: Any) -> Parsed:
    if len(document) > MAX_PAGES:
        raise RowError(f"The PDF file has more pages than the limit of {MAX_PAGES:,}.")
    texts = []
    page_starts = []
    length = 0
    has_scanned_page = False
    for page in document:
        with closing(page):
            text = _read_page(page)
            has_scanned_page = has_scanned_page or (not text and _has_image(page))
        page_starts.append(length)
        texts.append(text)
        length += len(text)
        check_text_size(length)
    if has_scanned_page and not length:
        raise RowError("The PDF file is scanned: its pages are images, with no text. Run OCR on it first.")
    warning = "Some pages are images with no text, as scanned ones are, and were not read."
    return Parsed("".join(texts), page_starts, warning if has_scanned_page else None)


def _read_page(page: Any) -> str:
    """Returns a page's lines. Its end is like any line's, so that text which moves to the next page stays the same."""
    with closing(page.get_textpage()) as text_page:
        text = text_page.get_text_range()
    lines = LINE_END.sub("\n", LINE_END_HYPHEN.sub(_join_word, text)).replace("\xad", "").strip()
    return f"{lines}\n" if lines else ""


def _join_word(hyphen: re.Match[str]) -> str:
    """Keeps a hyphen that surely belongs to the word, as in COVID-19."""
    next_character = hyphen[1]
    return f"-{next_character}" if next_character.isupper() or next_character.isdigit() else next_character


def _has_image(page: Any) -> bool:
    from pypdfium2.raw import FPDF_PAGEOBJ_IMAGE

    return any(True for _ in page.get_objects(filter=[FPDF_PAGEOBJ_IMAGE]))
