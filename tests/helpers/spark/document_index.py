"""One short scenario on documents, for each platform and each stack of versions."""

import io

import sparkhf
from tests.helpers.documents import article, html_of


def check_index_and_search(spark, model, put_file, folder, output):
    """Indexes a folder, changes it, and searches it. `put_file` takes a name and bytes, and writes to that folder."""
    from matplotlib.figure import Figure

    figure = Figure()
    figure.text(0.1, 0.5, "i hated the plot")
    pdf = io.BytesIO()
    figure.savefig(pdf, format="pdf")
    put_file("a report.pdf", pdf.getvalue())
    put_file("broken.pdf", b"nothing")
    put_file("notes.md", article(6).encode())
    put_file("page.html", html_of("Film", ["It was good."]))
    job = {"input": folder, "output": output, "chunk_tokens": 40}
    first = sparkhf.score_table(model, **job)
    assert (first.parsed, first.errors, first.warnings) == (4, 1, [])
    put_file("notes.md", b"i hated the plot")
    second = sparkhf.score_table(model, **job)
    assert (second.parsed, second.rows, second.deleted, second.warnings) == (1, 4, first.rows - 3, [])

    def name_of(path):
        return path.rpartition("/")[2]

    found = sparkhf.retrieve(index=output, query="film it was good .", k=1).collect()
    assert [(name_of(row.match.path), row.score) for row in found] == [("page.html", 1)]
    duplicates = sparkhf.retrieve(index=output, input=output, min_similarity=1).where("rank = 1").collect()
    assert {name_of(row.path): row.match.chunk_page for row in duplicates} == {"a report.pdf": None, "notes.md": 1}
    chunks = sparkhf.chunk_udf(model, chunk_tokens=40)
    assert spark.sql("SELECT 'good' AS text").select(chunks("text")).first()[0][0].text == "good"


def check_local_folder(spark, tiny, folder, output):
    folder.mkdir()
    model = tiny.make("bert", "AutoModel")
    check_index_and_search(spark, model, lambda name, content: (folder / name).write_bytes(content), folder, output)
