"""A run destroys nothing in its output that it could not bring back: others' columns, results and rows."""

import shutil

import pytest
from pyspark.sql.functions import lit

from sparkhf import UsageError, score_table
from tests.helpers.spark.tables import edit, read, save, writes

COLUMNS = ["id", "text", "title", "meta", "mood", "mood_key"]


@pytest.fixture(scope="module")
def scored(spark, tiny, tmp_path_factory):
    """Runs a job once, for the tests of this module to copy its output."""
    folder = tmp_path_factory.mktemp("scored")
    rows = spark.range(6).selectExpr("id", "concat('film ', id) AS text", "'a plot' AS title", "struct(id) AS meta")
    job = {"model": tiny.make(), "input": save(rows, folder / "in"), "key": "id", "output_column": "mood"}
    score_table(**job, output=folder / "out")
    return {**job, "output": folder / "out"}


@pytest.fixture
def job(scored, tmp_path):
    """Returns the settings of a job that has run once, on a copy of its output."""
    return {**scored, "output": shutil.copytree(scored["output"], tmp_path / "out")}


def assert_refused(job, message, **changes):
    """Asserts that the job is refused with the message, and leaves the output's files as they were."""
    files = set(job["output"].rglob("*.parquet")) | set(job["output"].rglob("*.json"))
    with pytest.raises(UsageError, match=message):
        score_table(**{**job, **changes})
    assert set(job["output"].rglob("*.parquet")) | set(job["output"].rglob("*.json")) == files


def test_without_a_key_other_results_under_another_name_go_only_with_overwrite(spark, tiny, job):
    job |= {"key": [], "output_column": "topic"}
    other = tiny.make("roberta")
    for changes in (
        {"model": other},
        {"model": other, "on_model_change": "fail"},
        {"model": other, "on_model_change": "keep"},
        {"model": tiny.make("bert", "AutoModel")},
        {"top_k": 1},
        {"column": "title"},
    ):
        assert_refused(job, r'has the prediction\(s\) "mood", .* only if the job has a "key"', **changes)

    ran = score_table(**{**job, "model": other}, overwrite=True)
    assert (ran.scored, read(spark, job["output"]).columns[-2:]) == (6, ["topic", "topic_key"])
    assert '"overwrite" drops "mood"' in ran.warnings[0]


def test_without_a_key_a_users_column_goes_only_with_overwrite_and_the_results_stay(spark, tiny, job):
    edit(spark, job["output"], "ALTER TABLE {t} ADD COLUMN mood_checked boolean", "UPDATE {t} SET mood_checked = true")
    edit(spark, job["output"], "ALTER TABLE {t} SET TBLPROPERTIES (team = 'search')")
    with_same_name = read(spark, job["input"]).selectExpr("*", "false AS mood_checked")
    assert_refused(job, r'added the column\(s\) "mood_checked" .*--overwrite', input=with_same_name)
    job["key"] = []
    for changes in ({}, {"where": "id = 1"}, {"model": tiny.make("roberta")}):
        assert_refused(job, r'added the column\(s\) "mood_checked" .* has a "key".*--overwrite', **changes)

    ran = score_table(**job, overwrite=True)
    assert (ran.scored, read(spark, job["output"]).columns) == (0, COLUMNS)
    assert any('"overwrite" drops the values of "mood_checked"' in warning for warning in ran.warnings)


def test_column_that_came_with_an_append_and_a_nested_field_are_the_users_too(spark, job):
    edit(spark, job["output"], "ALTER TABLE {t} ADD COLUMN meta.note string")
    assert_refused(job, r'added the column\(s\) "meta.note" to')
    spark.sql("SELECT 9L AS id, 1 AS stars").write.save(str(job["output"]), "delta", "append", mergeSchema=True)
    assert_refused(job, r'added the column\(s\) "stars" to', key=[])


def test_column_that_came_by_writing_the_table_back_stays(spark, job):
    for note in ("mine", "still mine"):
        noted = read(spark, job["output"]).withColumn("note", lit(note))
        noted.write.save(str(job["output"]), "delta", "overwrite", overwriteSchema=True)
        ran = score_table(**job, flatten=note == "mine")
        assert (ran.scored, ran.warnings) == (0, [])
        assert [row.note for row in read(spark, job["output"]).collect()] == [note] * 6


@pytest.mark.parametrize(
    "statements",
    [
        ["INSERT OVERWRITE {t} (id, text) VALUES (1, 'mine')"],
        ["INSERT INTO {t} REPLACE WHERE id = 1 SELECT 1, 'mine', NULL, NULL, NULL, NULL"],
        ["CREATE OR REPLACE TABLE {t} USING delta AS SELECT 'mine' AS note"],
        ["DELETE FROM {t}", "INSERT INTO {t} (id, text) VALUES (1, 'mine')"],
    ],
    ids=["overwrite", "replace where", "replace table", "empty and fill"],
)
def test_users_own_rows_in_a_former_output_are_refused(spark, job, statements):
    edit(spark, job["output"], *statements)
    assert_refused(job, r"holds rows that sparkhf did not write, since a .* in version 2\. .*--overwrite")


def test_restored_or_compacted_output_is_still_the_jobs_own(spark, job):
    edit(spark, job["output"], "INSERT OVERWRITE {t} (id) VALUES (1)", "RESTORE TABLE {t} TO VERSION AS OF 0")
    save(read(spark, job["output"]), job["output"], mode="overwrite")
    ran = score_table(**job)
    assert (ran.scored, ran.written, len(writes(spark, job["output"]))) == (0, 0, 4)


def test_narrowed_run_of_another_model_warns_with_the_rows_of_each(tiny, job):
    other = tiny.make("roberta")
    (warning,) = score_table(**{**job, "model": other}, where="id < 2").warnings
    assert f"4 row(s) from {tiny.make()} " in warning
    assert f"2 row(s) from this run's {other} " in warning


def test_narrowed_run_never_leaves_two_models_embeddings(tiny, scored, tmp_path):
    job = {**scored, "model": tiny.make("bert", "AutoModel"), "output": tmp_path / "out"}
    score_table(**job)
    message = r"4 row\(s\) of .* have embeddings from another model"
    assert_refused(job, message, pooling="cls", where="id < 2")
    assert_refused(job, message, model=tiny.make("roberta", "AutoModel"), limit=2)
    assert score_table(**job, pooling="cls", where="id < 9", dry_run=True).to_score == 6


def test_narrowed_run_for_embeddings_may_overwrite_a_table_of_the_users(spark, tiny, scored, tmp_path):
    job = {**scored, "model": tiny.make("bert", "AutoModel"), "output": save(spark.range(3), tmp_path / "theirs")}
    assert score_table(**job, limit=2, overwrite=True).rows == read(spark, job["output"]).count() == 2
