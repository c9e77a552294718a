"""A shared table of format 2 and a run log, as they were first written, are used as they are."""

import tarfile

import sparkhf
from tests.golden import scenarios
from tests.helpers.reference import ROOT
from tests.helpers.spark.tables import edit, history, read


def test_shared_table_is_up_to_date_and_its_description_still_tells_what_is_stale(spark, tmp_path):
    for folder in ("0.1.0", "format-2"):
        with tarfile.open(ROOT / "tests/golden" / folder / "stores.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
    first_job, second_job = scenarios.shared_jobs(tmp_path)
    output = first_job["output"]
    runs = sparkhf.history(output).collect()
    assert [(run.prediction, run.failed) for run in runs] == [("mood", 1), ("echo", 0), ("names", 1)]
    assert sum(runs[0].label_shares.values()) > 0.99
    commits = len(history(spark, output))
    for job in (first_job, second_job):
        ran = sparkhf.score_table(**job, on_model_change="fail")
        assert (ran.scored, ran.written, ran.warnings) == (0, 0, [])
    assert len(history(spark, output)) == commits

    before = read(spark, output).drop("names", "names_key").orderBy("id").collect()
    edit(spark, first_job["input"], "UPDATE {t} SET text = 'not bad' WHERE id = 2")
    sparkhf.score_table(**{**second_job, "aggregation": "max"})
    after = read(spark, output).drop("names", "names_key").orderBy("id").collect()
    changed = [new for old, new in zip(before, after, strict=True) if new != old]
    assert [(row.id, row.mood, row.echo_label, row.note) for row in changed] == [(2, None, None, "seen")]
    assert read(spark, first_job["run_log"]).count() == 7
