"""Documents for tests, written by ReportLab, python-docx and other libraries that people make real ones with."""

import io
import random
import zipfile

from tests.helpers.tiny import WORDS

WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"


def sentence(rng):
    return " ".join(rng.choices(WORDS, k=rng.randint(4, 10))).capitalize() + "."


def paragraphs(count, seed=0):
    """Returns paragraphs of one to four sentences, in the words that the tiny tokenizer knows."""
    rng = random.Random(seed)
    return [" ".join(sentence(rng) for _ in range(rng.randint(1, 4))) for _ in range(count)]


def article(count, seed=0):
    return "\n\n".join(paragraphs(count, seed))


def pdf_of(*pages):
    """Returns a PDF with these paragraphs on each page. None stands for a page that is only an image."""
    from reportlab.platypus import Image, PageBreak, Paragraph, SimpleDocTemplate

    parts = []
    for page in pages:
        parts += [Image(io.BytesIO(scan("PNG")), 200, 100)] if page is None else map(Paragraph, page)
        parts.append(PageBreak())
    file = io.BytesIO()
    SimpleDocTemplate(file).build(parts)
    return file.getvalue()


def scan(file_format="PDF"):
    """Returns an image of some text, saved in that format."""
    from PIL import Image, ImageDraw

    image = Image.new("L", (200, 100), 255)
    ImageDraw.Draw(image).text((10, 10), "the film was good")
    file = io.BytesIO()
    image.save(file, file_format)
    return file.getvalue()


def encrypted_pdf(password="secret"):
    """Returns a PDF that opens with the password. With an empty one it opens for all, and only forbids edits."""
    from pypdf import PdfWriter

    writer = PdfWriter(clone_from=io.BytesIO(pdf_of(["The film was good."])))
    writer.encrypt(password, owner_password="owner", algorithm="AES-256")
    file = io.BytesIO()
    writer.write(file)
    return file.getvalue()


def docx_of(heading, texts, edit=lambda document: None):
    import docx

    document = docx.Document()
    document.add_heading(heading)
    for text in texts:
        document.add_paragraph(text)
    edit(document)
    file = io.BytesIO()
    document.save(file)
    return file.getvalue()


def zip_of(parts):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return file.getvalue()


def html_of(heading, texts):
    body = "".join(f"<p>{text}</p>\n" for text in texts)
    return f"<!DOCTYPE html><html><script>track()</script><body><h1>{heading}</h1>{body}</body></html>".encode()


def assert_chunks_cover(text, chunks):
    """Asserts that each (start, end, text) is that part of the text, and that they leave out no character."""
    assert [chunk for _, _, chunk in chunks] == [text[start:end] for start, end, _ in chunks]
    starts = [start for start, _, _ in chunks]
    ends = [end for _, end, _ in chunks]
    assert (starts[0], ends[-1]) == (0, len(text))
    assert starts == sorted(set(starts))
    assert ends == sorted(set(ends))
    assert all(start <= previous_end for start, previous_end in zip(starts[1:], ends, strict=False))
