"""Finds out what kind of document a file is, and has the parser for that kind read it."""

import codecs
import re

from sparkhf.documents.docx import parse_docx
from sparkhf.documents.html import parse_html
from sparkhf.documents.parsed import MAX_FILE_BYTES, TOO_LARGE_ERROR, Parsed, check_text_size
from sparkhf.documents.pdf import parse_pdf
from sparkhf.errors import RowError, require

# The packages of the extra "documents" that the parsers import.
PARSER_PACKAGES = ("pypdfium2", "lxml")
TEXT_SUFFIXES = (".txt", ".text", ".md")
HTML_SUFFIXES = (".html", ".htm", ".xhtml")
BINARY_SUFFIXES = (".pdf", ".docx")

# A file's kind shows within this many bytes of its start.
HEADER_BYTES = 1024
PDF_HEADER = re.compile(rb"(^|\n)\s*%PDF-\d")
ZIP_HEADER = b"PK\x03\x04"
RTF_HEADER = b"{\\rtf"
# Word 97 saves in this container, and so does any later Word once a document has a password.
OLE_HEADER = b"\xd0\xcf\x11\xe0"
ENCRYPTED_STREAM_NAME = "EncryptedPackage".encode("utf-16-le")
PAGE_TAG = re.compile(rb"<(!doctype html|html|head|body)[\s>]", re.IGNORECASE)


def require_parsers(purpose: str) -> None:
    """Raises UsageError if a package that the parsers import is missing. `purpose` starts the message."""
    for package in PARSER_PACKAGES:
        require(package, purpose, extra="documents")


def parse(content: bytes, suffix: str | None = None) -> Parsed:
    """Returns the text of a PDF, HTML, DOCX or text file. Raises RowError, with the cause, if it cannot be read.

    `suffix` is that of the file's name, in lower case. Without one, only the content tells the kind.
    """
    if len(content) > MAX_FILE_BYTES:
        raise RowError(TOO_LARGE_ERROR)
    if suffix in TEXT_SUFFIXES:
        return _read_text(content, "The text is not valid UTF-8. Save the file in that encoding.")
    parsed = _parse_by_content(content, suffix)
    check_text_size(len(parsed.text.encode()))
    if not parsed.text.strip():
        raise RowError("The file has no text.")
    return parsed


def _parse_by_content(content: bytes, suffix: str | None) -> Parsed:
    header = content[:HEADER_BYTES].removeprefix(codecs.BOM_UTF8)
    if header.startswith(ZIP_HEADER):
        return parse_docx(content)
    if PDF_HEADER.search(header):
        return parse_pdf(content)
    if header.startswith(OLE_HEADER):
        if ENCRYPTED_STREAM_NAME in content:
            raise RowError("The DOCX file is encrypted. Save a copy without its password.")
        raise RowError("The file is in an old format of Office, such as .doc. Save it as DOCX.")
    if header.startswith(RTF_HEADER):
        raise RowError("The file is in Rich Text Format. Save it as DOCX.")
    if suffix in BINARY_SUFFIXES:
        kind = suffix[1:].upper()
        raise RowError(f"The {kind} file is broken: it does not start as a {kind} file does.")
    if suffix in HTML_SUFFIXES or _looks_like_html(header, content):
        return parse_html(content)
    return _read_text(content, "The file is no PDF, HTML or DOCX file, and no text in UTF-8.")


def needs_parsing(content: bytes) -> bool:
    """Returns whether the bytes are surely those of a file, and no text."""
    return content.startswith((b"%PDF-", ZIP_HEADER, OLE_HEADER))


def _looks_like_html(header: bytes, content: bytes) -> bool:
    """Returns whether the file is a page, or a fragment of one. Markdown may start with a tag, but seldom ends so."""
    is_fragment = content[-HEADER_BYTES:].rstrip().endswith(b">")
    return header.lstrip().startswith(b"<") and (is_fragment or bool(PAGE_TAG.search(header)))


def _read_text(content: bytes, error: str) -> Parsed:
    check_text_size(len(content))
    try:
        return Parsed(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise RowError(error) from None
