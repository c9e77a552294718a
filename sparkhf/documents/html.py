"""Reads the text of an HTML page with lxml. The page is only read: no script runs, and nothing is fetched."""

import re
from collections.abc import Mapping

import chardet

from sparkhf.documents.parsed import HEADING_BREAK, MAX_FILE_BYTES, PARAGRAPH_BREAK, Parsed
from sparkhf.documents.text_builder import LINE_BREAK, TextBuilder
from sparkhf.errors import RowError

# What these elements hold is code, or is not shown as text.
UNREAD_TAGS = {"script", "style", "template", "noscript", "iframe", "noframes", "noembed", "annotation"}
HEADING_TAGS = {"h1", "h2", "h3", "h4", "h5", "h6"}
BLOCK_TAGS = {
    *("title", "p", "div", "pre", "blockquote", "ul", "ol", "dl", "figure", "hr", "address", "form"),
    *("section", "article", "header", "footer", "main", "nav", "aside", "details", "fieldset", "center"),
}
LINE_TAGS = {"br", "li", "dt", "dd", "caption", "figcaption", "summary", "legend", "option"}
BREAK_BY_TAG = {
    **dict.fromkeys(BLOCK_TAGS | HEADING_TAGS, PARAGRAPH_BREAK),
    **dict.fromkeys(LINE_TAGS, LINE_BREAK),
    **dict.fromkeys(("button", "label", "text"), " "),
}
TABLE_STARTS = {
    "table": TextBuilder.start_table,
    "tr": TextBuilder.start_row,
    **dict.fromkeys(("td", "th"), TextBuilder.start_cell),
}
# Outside <pre>, a browser shows each run of these as one space.
WHITESPACE = re.compile(r"[ \t\r\n\f]+")


def parse_html(content: bytes) -> Parsed:
    """Returns the page's title and text, without its scripts, styles, comments and tags."""
    from lxml import etree

    encoding = chardet.detect(content, max_bytes=MAX_FILE_BYTES, prefer_superset=True)["encoding"]
    if encoding is None:
        raise RowError("The HTML file is broken: it holds no text in any known encoding.")
    parser = etree.HTMLParser(target=_TextCollector(), no_network=True, huge_tree=True)
    parser.feed(content.decode(encoding, "replace"))
    text = parser.close()
    warning = "Some characters are not valid in the page's encoding, and were read as U+FFFD."
    return Parsed(text, warning=warning if "\ufffd" in text else None)


class _TextCollector:
    """A target for lxml's parser, which calls its methods in the page's order and builds no tree."""

    def __init__(self) -> None:
        self.text = TextBuilder()
        self.unread_depth = 0
        self.preformatted_depth = 0

    def start(self, tag: str, attributes: Mapping[str, str]) -> None:
        self.text.add_break(HEADING_BREAK if tag in HEADING_TAGS else BREAK_BY_TAG.get(tag, ""))
        if tag in TABLE_STARTS:
            TABLE_STARTS[tag](self.text)
        self.text.is_raised |= tag == "sup"
        self.unread_depth += tag in UNREAD_TAGS
        self.preformatted_depth += tag == "pre"

    def end(self, tag: str) -> None:
        self.text.add_break(BREAK_BY_TAG.get(tag, ""))
        if tag == "table":
            self.text.end_table()
        self.text.is_raised &= tag != "sup"
        self.unread_depth -= tag in UNREAD_TAGS
        self.preformatted_depth -= tag == "pre"

    def data(self, data: str) -> None:
        if self.unread_depth:
            return
        if self.preformatted_depth:
            self.text.add_text(data)
            return
        for index, words in enumerate(re.split("^ | $", WHITESPACE.sub(" ", data))):
            self.text.add_break(" " if index else "")
            self.text.add_text(words)

    def close(self) -> str:
        return self.text.build()
