"""An index, as it was first written, is used as it is. Its files also give the same chunks when they are read again."""

import tarfile

import sparkhf
from tests.golden import scenarios
from tests.helpers.reference import ROOT
from tests.helpers.spark.tables import edit, read


def test_stored_index_is_up_to_date_and_is_made_again_alike(spark, tmp_path):
    for folder in ("0.1.0", "documents"):
        with tarfile.open(ROOT / "tests/golden" / folder / "stores.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
    job = scenarios.documents_job(tmp_path)
    rows = read(spark, job["output"]).orderBy("chunk_id").collect()
    as_it_is = sparkhf.score_table(**job, on_model_change="fail")
    assert (as_it_is.parsed, as_it_is.scored, as_it_is.written, as_it_is.rows) == (0, 0, 0, len(rows))

    edit(spark, job["output"], "UPDATE {t} SET document_key = NULL")
    again = sparkhf.score_table(**job)
    assert (again.parsed, again.scored, again.deleted) == (5, 0, 0)
    assert read(spark, job["output"]).orderBy("chunk_id").collect() == rows
