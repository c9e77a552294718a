"""A folder of documents becomes a table of chunks, and each later run does only what has changed."""

import os

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

import sparkhf
from sparkhf.documents.parsed import MAX_FILE_BYTES
from sparkhf.documents.parsing import parse
from sparkhf.spark.io.readers import for_scoring
from sparkhf.spark.io.readers.documents import LOCATION, DocumentFiles
from sparkhf.spark.io.readers.formats import DOCUMENT_FORMATS
from sparkhf.spark.io.readers.listing import list_local_files
from sparkhf.spark.jobs.infer.documents import detector
from tests.helpers.documents import (
    article,
    assert_chunks_cover,
    docx_of,
    encrypted_pdf,
    html_of,
    paragraphs,
    pdf_of,
    scan,
)
from tests.helpers.spark.tables import edit, read

CHUNKS = {"chunk_tokens": 40, "chunk_overlap": 6}


@pytest.fixture
def embedder(tiny):
    return tiny.make("bert", "AutoModel")


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my documents"
    (folder / "more").mkdir(parents=True)
    (folder / "report 100%.PDF").write_bytes(pdf_of(paragraphs(4, seed=1), paragraphs(4, seed=2)))
    (folder / "more/page.html").write_bytes(html_of("Plot", paragraphs(4, seed=3)))
    (folder / "_letter.docx").write_bytes(docx_of("Plot", paragraphs(4, seed=4)))
    (folder / "notes.md").write_text(f"# Film 😀\n\n{article(60, seed=5)}")
    return folder


def rows_by_file(spark, output):
    by_file = {}
    for row in read(spark, output).collect():
        by_file.setdefault(row.path.rpartition("/")[2], []).append(row)
    return {name: sorted(rows, key=lambda row: getattr(row, "chunk_index", 0)) for name, rows in by_file.items()}


def assert_follows_folder(spark, embedder, folder, output, unreadable=()):
    """Asserts that each file's chunks cover its text, and have the vectors that sentence-transformers gives."""
    by_file = rows_by_file(spark, output)
    files = {file.name: file for file in folder.rglob("[!~]*.*") if file.suffix not in (".json", ".png")}
    assert by_file.keys() == files.keys()
    rows = [row for name in files.keys() - set(unreadable) for row in by_file[name]]
    for name in files.keys() - set(unreadable):
        chunks = [(row.chunk_start, row.chunk_end, row.chunk_text) for row in by_file[name]]
        assert_chunks_cover(parse(files[name].read_bytes()).text, chunks)
        assert [row.chunk_index for row in by_file[name]] == list(range(len(chunks)))
    assert len({row.chunk_id for row in rows}) == len(rows)
    expected = SentenceTransformer(str(embedder)).encode([row.chunk_text for row in rows])
    np.testing.assert_allclose([row.prediction.embedding for row in rows], expected, atol=1e-4)
    return by_file


def overwrite_unnoticed(file):
    """Fills a file with zeros, and keeps its size and time. A run that parsed it again would now fail on it."""
    status = file.stat()
    content = file.read_bytes()

    def write(data):
        file.write_bytes(data)
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))

    write(bytes(status.st_size))
    return lambda: write(content)


def test_index_follows_its_folder(spark, embedder, folder, tmp_path):
    output = tmp_path / "index"
    (folder / "locked.pdf").write_bytes(encrypted_pdf())
    (folder / "scanned.pdf").write_bytes(scan())
    (folder / "partly scanned.pdf").write_bytes(pdf_of(None, paragraphs(1)))
    (folder / "more/logo.png").write_bytes(scan("PNG"))
    (folder / "~$letter.docx").write_text("The author's name")
    (folder / "more/site.json").write_text("{}")
    with (folder / "huge.pdf").open("wb") as file:
        file.truncate(16 * MAX_FILE_BYTES)  # Spark fails on any file over 2 GiB that it is asked to read.
    causes = {"locked.pdf": "encrypted", "scanned.pdf": "scanned", "huge.pdf": "limit of 256 MiB"}

    def run():
        return sparkhf.score_table(embedder, input=folder, output=output, key="path", **CHUNKS)

    first = run()
    before = assert_follows_folder(spark, embedder, folder, output, causes)
    assert read(spark, output).columns == [
        *("path", "size", "modified", "chunk_id", "chunk_index", "chunk_text", "chunk_start", "chunk_end"),
        *("chunk_page", "document_error", "document_key", "prediction", "prediction_key"),
    ]
    assert (first.parsed, first.errors, first.truncated) == (8, 3, 0)
    assert {each.kind for each in first.skipped_files} == {".png", ".json", "hidden"}
    assert any("partly scanned.pdf: Some pages are images" in warning for warning in first.warnings)
    for name, cause in causes.items():
        (row,) = before[name]
        assert cause in row.prediction.error
        assert (row.document_error, row.chunk_text, row.prediction.embedding) == (row.prediction.error, None, None)
        assert any(each.examples[0].endswith(name) and cause in each.error for each in first.error_causes)
    second_page = parse((folder / "report 100%.PDF").read_bytes()).page_starts[1]
    pages = [(row.chunk_page, 1 + (row.chunk_start >= second_page)) for row in before["report 100%.PDF"]]
    assert set(pages) == {(1, 1), (2, 2)}
    assert {row.chunk_page for row in before["notes.md"]} == {None}

    restore = overwrite_unnoticed(folder / "report 100%.PDF")
    idle = run()
    assert (idle.parsed, idle.to_score, idle.version, idle.rows, idle.errors) == (0, 0, first.version, first.rows, 3)

    (folder / "notes.md").write_text(f"It was a dull film.\n\n{(folder / 'notes.md').read_text()}")
    (folder / "more/page.html").write_bytes(html_of("Plot", paragraphs(1, seed=3)))
    (folder / "locked.pdf").write_bytes(pdf_of(["The film was good."]))
    (folder / "_letter.docx").unlink()
    changed = run()
    restore()
    del causes["locked.pdf"]
    after = assert_follows_folder(spark, embedder, folder, output, causes)
    assert (changed.parsed, changed.errors, changed.rows) == (3, 2, sum(map(len, after.values())))
    assert changed.scored <= 8 < len(after["notes.md"]) / 4
    old_texts, new_texts = ({row.chunk_id: row.chunk_text for row in each["notes.md"]} for each in (before, after))
    assert len(new_texts.items() - old_texts.items()) == len(set(new_texts.values()) - set(old_texts.values()))

    # A store that follows the change feed by chunk_id ends up with the table's rows.
    store = {row.chunk_id: row.chunk_text for rows in before.values() for row in rows}
    feed = read(spark, output, readChangeFeed=True, startingVersion=first.version + 1).collect()
    assert not any(row.path.endswith(".PDF") for row in feed)
    for row in feed:
        if row._change_type == "delete":
            del store[row.chunk_id]
        elif row._change_type != "update_preimage":
            store[row.chunk_id] = row.chunk_text
    assert store == {row.chunk_id: row.chunk_text for rows in after.values() for row in rows}


def test_only_the_files_that_are_asked_for_are_opened(spark, folder):
    files = DocumentFiles(spark, list_local_files(str(folder), DOCUMENT_FORMATS), list(DOCUMENT_FORMATS))
    (location,) = files.list_files().where("path LIKE '%.PDF'").select(LOCATION).first()
    for name in ("notes.md", "_letter.docx", "more/page.html"):
        (folder / name).unlink()
    assert [row.content for row in files.read([location]).collect()] == [(folder / "report 100%.PDF").read_bytes()]


def test_new_model_parses_nothing_but_the_files_whose_rows_someone_changed(spark, tiny, embedder, folder, tmp_path):
    output = tmp_path / "index"
    sparkhf.score_table(embedder, input=folder, output=output, **CHUNKS)
    with pytest.raises(sparkhf.UsageError, match='this run has no "chunk_tokens"'):
        sparkhf.score_table(embedder, input=folder, output=output, key="path")
    edit(spark, output, "DELETE FROM {t} WHERE path LIKE '%notes.md' AND chunk_index = 3")
    other = tiny.make("distilbert", "AutoModel")
    summary = sparkhf.score_table(other, input=folder, output=output, **CHUNKS)
    assert (summary.parsed, summary.deleted) == (1, 0)
    assert_follows_folder(spark, other, folder, output)


def test_stopped_run_keeps_what_it_parsed(spark, embedder, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(detector, "MIN_FILES_TO_STAGE", 2)
    settings = {"input": folder, "output": tmp_path / "index", **CHUNKS}
    with pytest.raises(sparkhf.RunStopped, match="max_rows_to_score"):
        sparkhf.score_table(embedder, max_rows_to_score=1, **settings)
    (folder / "more/page.html").write_bytes(html_of("New", paragraphs(2)))
    assert sparkhf.score_table(embedder, **settings).parsed == 1
    assert_follows_folder(spark, embedder, folder, tmp_path / "index")
    assert [path.name for path in tmp_path.glob("index*")] == ["index"]


@pytest.mark.long
def test_where_and_limit_pick_documents(spark, embedder, folder, tmp_path):
    output = tmp_path / "index"
    settings = {"input": folder, "output": output, **CHUNKS}
    with pytest.raises(sparkhf.UsageError, match="no condition"):
        sparkhf.score_table(embedder, where="nothing = 1", **settings)
    trial = sparkhf.score_table(embedder, limit=2, **settings)
    assert (trial.parsed, set(rows_by_file(spark, output))) == (2, {"_letter.docx", "page.html"})
    dry = sparkhf.score_table(embedder, dry_run=True, **settings)
    whole = sparkhf.score_table(embedder, **settings)
    assert (whole.parsed, whole.rows, whole.to_score) == (2, dry.rows, dry.to_score)
    assert sparkhf.score_table(embedder, dry_run=True, **settings).rows == whole.rows

    before = rows_by_file(spark, output)
    (folder / "notes.md").write_text("It was good.")
    (folder / "more/page.html").unlink()
    (folder / "_letter.docx").unlink()
    narrowed = sparkhf.score_table(embedder, where="path NOT LIKE '%.docx'", **settings)
    after = rows_by_file(spark, output)
    assert (narrowed.parsed, set(after)) == (1, set(before) - {"page.html"})
    assert [row.chunk_text for row in after["notes.md"]] == ["It was good."]
    assert after["_letter.docx"] == before["_letter.docx"]


def test_without_chunks_each_file_is_a_row_and_is_parsed_once_even_if_its_text_is_not_kept(
    spark, tiny, folder, tmp_path
):
    settings = {"input": folder, "output": tmp_path / "scored", "key": "path", "select": "size"}
    first = sparkhf.score_table(tiny.make(), **settings)
    assert (first.rows, first.parsed, first.errors) == (4, 4, 0)
    assert "text" not in read(spark, tmp_path / "scored").columns
    (folder / "new.txt").write_text("It was good.")
    second = sparkhf.score_table(tiny.make(), **settings)
    assert (second.rows, second.parsed, second.scored, second.written) == (5, 1, 1, 1)


@pytest.mark.long
def test_job_on_text_files_goes_on_when_pdfs_join_them(spark, tiny, tmp_path, monkeypatch):
    folder = tmp_path / "letters"
    folder.mkdir()
    (folder / "a.txt").write_text("It was good.")
    (folder / "b.pdf").write_bytes(pdf_of(["It was dull."]))
    settings = {"input": folder, "output": tmp_path / "scored"}
    with monkeypatch.context() as without_extra:
        without_extra.setattr(for_scoring, "PARSER_PACKAGES", ["a_package_that_is_missing"])
        first = sparkhf.score_table(tiny.make(), **settings)
    assert (first.rows, first.skipped_files[0].kind) == (1, 'in need of the extra "documents"')
    second = sparkhf.score_table(tiny.make(), **settings)
    assert (second.rows, second.scored) == (2, 1)
    assert sorted(row.text for row in read(spark, tmp_path / "scored").collect()) == ["It was dull.\n", "It was good."]
    monkeypatch.setattr(for_scoring, "PARSER_PACKAGES", ["a_package_that_is_missing"])
    with pytest.raises(sparkhf.UsageError, match="which this Python cannot parse"):
        sparkhf.score_table(tiny.make(), **settings)
