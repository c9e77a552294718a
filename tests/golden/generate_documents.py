"""Writes a table of files, and the index of their chunks, into tests/golden/documents. That folder never changes.

The model is one of tests/golden/0.1.0: python -m tests.golden.generate_documents
"""

import shutil
import tarfile

import sparkhf
from tests.golden import scenarios
from tests.golden.generate_format_2 import GOLDEN, STORES
from tests.helpers.documents import WORD, article, html_of, paragraphs, pdf_of, zip_of
from tests.helpers.spark.tables import save


def main():
    with tarfile.open(GOLDEN / "0.1.0/stores.tar.xz") as archive:
        archive.extractall(STORES, filter="data")
    job = scenarios.documents_job(STORES)
    body = "".join(f"<p><r><t>{text}</t></r></p>" for text in paragraphs(6, seed=3))
    files = [
        pdf_of(paragraphs(6, seed=1), paragraphs(6, seed=2)),
        zip_of({"word/document.xml": f'<document xmlns="{WORD}"><body>{body}</body></document>'}),
        html_of("Plot", paragraphs(6, seed=4)),
        f"# Film\n\n{article(40, seed=5)}".encode(),
        b"%PDF-1.4 and no more",
    ]
    save(sparkhf.spark_session().createDataFrame(list(enumerate(files)), "id long, content binary"), job["input"])
    sparkhf.score_table(**job)
    (GOLDEN / "documents").mkdir()
    with tarfile.open(GOLDEN / "documents/stores.tar.xz", "w:xz") as archive:
        for table in (job["input"], job["output"]):
            archive.add(table, table.name)
    shutil.rmtree(STORES)


if __name__ == "__main__":
    main()
