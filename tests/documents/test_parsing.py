"""Each kind of file gives its text, and a file that cannot be read gives the cause."""

import http.server
import io
import threading
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkhf.documents import docx as docx_parser
from sparkhf.documents.parsed import MAX_FILE_BYTES, MAX_PAGES
from sparkhf.documents.parsing import parse
from sparkhf.errors import RowError
from tests.helpers.documents import WORD, docx_of, encrypted_pdf, html_of, paragraphs, pdf_of, scan, zip_of

TEXTS = paragraphs(6)


def words(*texts):
    return " ".join(texts).split()


def encrypted_docx():
    from msoffcrypto.format.ooxml import OOXMLFile

    file = io.BytesIO()
    OOXMLFile(io.BytesIO(docx_of("Plot", TEXTS))).encrypt("secret", file)
    return file.getvalue()


def test_pdf_gives_its_words_and_the_start_of_each_page():
    parsed = parse(pdf_of(TEXTS[:2], TEXTS[2:3], TEXTS[3:]), ".pdf")
    ends = [*parsed.page_starts[1:], None]
    pages = [parsed.text[start:end].split() for start, end in zip(parsed.page_starts, ends, strict=True)]
    assert pages == [words(*TEXTS[:2]), words(TEXTS[2]), words(*TEXTS[3:])]
    assert parsed.warning is None


def test_text_that_moves_to_another_page_stays_the_same():
    assert parse(pdf_of(TEXTS[:2], TEXTS[2:])).text == parse(pdf_of(TEXTS[:4], TEXTS[4:])).text


def test_pdf_from_matplotlib_keeps_letters_beyond_ascii():
    from matplotlib.figure import Figure

    figure = Figure()
    figure.text(0.1, 0.5, "Größe des Cafés")
    file = io.BytesIO()
    figure.savefig(file, format="pdf")
    assert parse(file.getvalue()).text == "Größe des Cafés\n"


def test_pdf_with_some_scanned_pages_is_read_with_a_warning():
    parsed = parse(pdf_of(TEXTS[:1], None, TEXTS[1:2]))
    assert parsed.text.split() == words(*TEXTS[:2])
    assert "Some pages are images" in parsed.warning


def test_pdf_that_only_forbids_edits_is_read():
    assert parse(encrypted_pdf(password="")).text == "The film was good.\n"


@pytest.mark.parametrize("make", [docx_of, html_of])
@pytest.mark.parametrize("named", [True, False])
def test_paragraphs_come_without_markup_whether_or_not_the_file_has_a_name(make, named):
    suffix = {docx_of: ".docx", html_of: ".html"}[make] if named else None
    assert parse(make("Plot", TEXTS), suffix).text == "\n\n".join(["Plot", *TEXTS])


def test_docx_gives_headings_and_tables_in_their_places():
    def add_more(document):
        document.add_heading("Cast", level=2)
        table = document.add_table(2, 2)
        for cell, text in zip([*table.row_cells(0), *table.row_cells(1)], ["a", "b", "", "d"], strict=True):
            cell.text = text
        document.add_paragraph("one\ttwo\nthree")
        document.sections[0].header.paragraphs[0].text = "Page header"

    assert parse(docx_of("Plot", ["Good."], add_more)).text == "Plot\n\nGood.\n\n\nCast\n\na\tb\n\td\n\none\ttwo\nthree"


def test_docx_keeps_powers_and_fractions_from_reading_as_other_numbers():
    power = '<w:r><w:t>10</w:t></w:r><w:r><w:rPr><w:vertAlign w:val="superscript"/></w:rPr><w:t>3</w:t></w:r>'
    fraction = '<f xmlns="urn:math"><num><r><t>1</t></r></num><den><r><t>2</t></r></den></f>'
    document = f'<w:document xmlns:w="{WORD}"><w:p>{power}</w:p><w:p>{fraction}</w:p></w:document>'
    assert parse(zip_of({"word/document.xml": document})).text == "10^3\n\n1/2"


def test_pdf_joins_a_split_word_and_keeps_the_hyphen_of_a_name():
    text = parse(pdf_of(["the inter-<br/>national COVID-<br/>19 and Franco-<br/>German talks"])).text
    assert text == "the international COVID-19 and Franco-German talks\n"


def test_docx_has_insertions_text_boxes_and_notes_once_and_no_deletions():
    box = "<w:txbxContent><w:p><w:r><w:t>box</w:t></w:r></w:p></w:txbxContent>"
    body = (
        '<w:p><w:ins><w:r><w:t xml:space="preserve">new </w:t></w:r></w:ins><w:del><w:r><w:delText>old</w:delText>'
        "</w:r></w:del><w:r><w:instrText>PAGE</w:instrText></w:r><w:hyperlink><w:r><w:t>link</w:t></w:r></w:hyperlink>"
        f'<m:AlternateContent xmlns:m="urn:m"><m:Choice>{box}</m:Choice><m:Fallback>{box}</m:Fallback>'
        "</m:AlternateContent></w:p>"
    )
    parts = {
        "word/document.xml": f'<w:document xmlns:w="{WORD}"><w:body>{body}</w:body></w:document>',
        "word/footnotes.xml": f'<w:footnotes xmlns:w="{WORD}"><w:p><w:r><w:t>note</w:t></w:r></w:p></w:footnotes>',
    }
    assert parse(zip_of(parts)).text == "new link\n\nbox\n\nnote"


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("<title>T</title><style>p{}</style><!-- c --><p>a <b>b</b>c &amp;\n d</p>", "T\n\na bc & d"),
        ("<p>a</p><h2>H</h2><ul><li>1<li>2</ul>x<br>y", "a\n\n\nH\n\n1\n2\n\nx\ny"),
        ("<table><tr><th>a</th><td>b</td></tr><tr><td>c</td><td>d</td></tr></table>", "a\tb\nc\td"),
        ("x<table><tr><td><p>a</p></td><td><p>b</p></td><tr><td></td><td>d</td></table>y", "x\n\na\tb\n\td\n\ny"),
        ("10<sup>3</sup> on the 1<sup>st</sup><sup></sup>2", "10^3 on the 1st2"),
        ("<p>code:</p><pre>if a:\n    b &lt; c</pre>", "code:\n\nif a:\n    b < c"),
        ("<script>if (a < b) { x = '</p>' }</script><noscript>Turn it on</noscript><p>a</p>", "a"),
        ("<html><body>a</body></html><p>b</p>", "a\n\nb"),
        ("<div>" * 50_000 + "deep", "deep"),
    ],
    ids=["inline", "blocks", "table", "cells", "raised", "pre", "script", "after the end", "deep"],
)
def test_html_reads_as_a_browser_shows_it(page, text):
    assert parse(page.encode(), ".html").text == text


@pytest.mark.parametrize(
    ("encoding", "declaration", "text"),
    [
        ("utf-8", "", "Größe 😀"),
        ("utf-8-sig", "", "Größe"),
        ("utf-16", "", "Größe"),
        ("utf-8", '<?xml version="1.0" encoding="UTF-8"?>', "Größe"),
        ("cp1251", '<meta charset="windows-1251">', "Привет"),
        ("shift_jis", '<meta http-equiv="Content-Type" content="text/html; charset=Shift_JIS">', "日本語"),
        ("cp1252", '<meta charset="iso-8859-1">', "“Größe” kostet 5 €"),
        ("cp1252", "", "Die Größe des Gebäudes überrascht die Gäste, die früh am Morgen ankommen."),
    ],
)
def test_html_is_read_in_its_own_encoding(encoding, declaration, text):
    assert parse(f"{declaration}<p>{text}</p>".encode(encoding), ".html").text == text


def test_nothing_that_a_file_points_to_is_fetched(tmp_path):
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    secret = tmp_path / "secret.txt"
    secret.write_text("secret")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/x"
        page = f'<!DOCTYPE html SYSTEM "{url}"><img src="{url}"><script src="{url}"></script>a'
        entities = (
            f'<!DOCTYPE d SYSTEM "{url}" [<!ENTITY web SYSTEM "{url}"><!ENTITY file SYSTEM "{secret.as_uri()}">]>'
        )
        document = f'{entities}<w:document xmlns:w="{WORD}"><w:p><w:t>a&web;&file;</w:t></w:p></w:document>'
        texts = [parse(page.encode(), ".html").text, parse(zip_of({"word/document.xml": document})).text]
        server.shutdown()
    assert (texts, requests) == (["a", "a"], [])


@pytest.mark.parametrize("suffix", [".md", None])
def test_markdown_is_read_as_it_is(suffix):
    markdown = '<p align="center">logo</p>\r\n\r\n# Title\n\n*a* <b>b</b> and %PDF-1.4\n'
    assert parse(markdown.encode("utf-8-sig"), suffix).text == markdown


@pytest.mark.parametrize(
    ("make", "suffix", "cause"),
    [
        (encrypted_pdf, ".pdf", "PDF file is encrypted"),
        (scan, ".pdf", "PDF file is scanned"),
        (lambda: pdf_of(TEXTS)[:500], ".pdf", "PDF file is broken"),
        (lambda: b"<html>404 Not Found</html>", ".pdf", "PDF file is broken"),
        (encrypted_docx, ".docx", "DOCX file is encrypted"),
        (encrypted_docx, None, "DOCX file is encrypted"),
        (lambda: docx_of("Plot", TEXTS)[:-100], ".docx", "DOCX file is broken"),
        (lambda: zip_of({"word/document.xml": "<a>"}), ".docx", "DOCX file is broken"),
        (lambda: zip_of({"xl/workbook.xml": "<a/>"}), None, "no Word document"),
        (
            lambda: docx_of("", [], lambda each: each.add_picture(io.BytesIO(scan("PNG")))),
            ".docx",
            "DOCX file is scanned",
        ),
        (lambda: rb"{\rtf1 good}", None, "Rich Text Format"),
        (lambda: b"", ".html", "has no text"),
        (lambda: b"<script>run()</script>", ".html", "has no text"),
        (lambda: scan("PNG"), ".html", "HTML file is broken"),
        (lambda: scan("PNG"), None, "no PDF, HTML or DOCX"),
        (lambda: "café".encode("cp1252"), ".txt", "not valid UTF-8"),
        (lambda: bytes(MAX_FILE_BYTES + 1), ".pdf", "limit of 256 MiB"),
        (lambda: b"<p>" + b"word " * (4 << 20), ".html", "text is larger than the limit of 16 MiB"),
    ],
)
def test_file_that_cannot_be_read_names_the_cause(make, suffix, cause):
    with pytest.raises(RowError, match=cause):
        parse(make(), suffix)


def test_pdf_with_too_many_pages_is_refused():
    import pypdfium2

    document = pypdfium2.PdfDocument.new()
    for _ in range(MAX_PAGES + 1):
        document.new_page(10, 10).close()
    file = io.BytesIO()
    document.save(file)
    with pytest.raises(RowError, match="more pages than the limit of 10,000"):
        parse(file.getvalue())


def test_docx_that_unpacks_to_too_much_is_refused_before_it_is_unpacked(monkeypatch):
    bomb = zip_of({"word/document.xml": bytes(docx_parser.MAX_UNPACKED_BYTES + 1)})
    monkeypatch.setattr(zipfile.ZipFile, "open", lambda *arguments: pytest.fail("It was unpacked."))
    with pytest.raises(RowError, match="unpacks to more than the limit of 128 MiB"):
        parse(bomb)


SOUND_FILES = {".pdf": pdf_of(TEXTS), ".docx": docx_of("Plot", TEXTS), ".html": html_of("Plot", TEXTS)}


@given(st.sampled_from(list(SOUND_FILES)), st.lists(st.tuples(st.floats(0, 1), st.binary(max_size=8)), max_size=6))
def test_damaged_file_gives_text_or_a_row_error(suffix, damages):
    content = bytearray(SOUND_FILES[suffix])
    for place, noise in damages:
        start = int(place * len(content))
        content[start : start + len(noise)] = noise
    try:
        outcome = parse(bytes(content), suffix).text
    except RowError as error:
        outcome = str(error)
    assert outcome.strip()
