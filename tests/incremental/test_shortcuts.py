"""A run's cost follows the change, and a shortcut is taken only where it gives what a comparison would."""

import json
import shutil

import pytest
from pyspark.sql import functions as sql

from sparkhf import UsageError, score_table
from sparkhf.spark.cluster.overrides import override_conf
from sparkhf.spark.io.appended_rows import read_appended_rows
from sparkhf.spark.io.tables import Table
from sparkhf.spark.jobs.infer import run
from sparkhf.spark.jobs.infer.prediction_layout import PredictionLayout
from sparkhf.spark.jobs.infer.publish import Publisher
from tests.helpers.generating import GREEDY, SAMPLED, writer
from tests.helpers.spark.costs import counting_costs
from tests.helpers.spark.tables import assert_counts_match, assert_in_step, edit, read, reviews, save, writes

BAD = "cast(unhex('FF') AS string)"
LONG = "repeat('film ', 600)"
ROWS = 200


@pytest.fixture(scope="module")
def scored(spark, tiny, tmp_path_factory):
    """Runs a keyed job once on an input with no change feed, for the tests of this module to copy both tables."""
    folder = tmp_path_factory.mktemp("scored")
    save(reviews(spark, ROWS), folder / "in")
    score_table(tiny.make(), input=folder / "in", output=folder / "out", key="id")
    return folder


@pytest.fixture
def job(tiny, scored, tmp_path):
    """Returns the settings of a job that has run once. The copies of its tables keep their commits' times."""
    folder = shutil.copytree(scored, tmp_path / "a [copy] 100%")
    return {"model": tiny.make(), "input": folder / "in", "output": folder / "out", "key": "id"}


@pytest.fixture
def as_on_large_tables(monkeypatch):
    monkeypatch.setattr(run, "MAX_SMALL_INPUT_BYTES", -1)


def score_and_check(spark, job):
    ran = score_table(**job)
    assert_in_step(spark, job["model"], read(spark, job["input"]), job["output"])
    assert_counts_match(spark, ran)
    return ran


def test_run_with_nothing_to_do_reads_only_the_histories(spark, job):
    edit(spark, job["input"], "ALTER TABLE {t} SET TBLPROPERTIES (team = 'search')")
    for file in job["input"].parent.glob("*/*.parquet"):
        file.unlink()
    ran = score_table(**job, max_error_rate=0)
    assert (ran.read, ran.rows, ran.to_score, ran.version) == ("log", ROWS, 0, 0)


def test_append_reads_the_new_files_and_the_output_once(spark, job, as_on_large_tables):
    edit(spark, job["input"], f"INSERT INTO {{t}} VALUES (-1, 'film 3', 1), (-2, {LONG}, 1), (-3, NULL, 1)")
    edit(spark, job["input"], "OPTIMIZE {t}")
    with counting_costs(spark) as costs:
        ran = score_table(**job)
    assert (ran.read, ran.scored, ran.written, ran.rows, ran.truncated) == ("log", 1, 3, ROWS + 3, 1)
    assert ROWS < costs.total("rows_read") < 1.5 * ROWS
    assert_in_step(spark, job["model"], read(spark, job["input"]), job["output"])

    edit(spark, job["input"], "INSERT INTO {t} VALUES (7, 'twice', 1)")
    with pytest.raises(UsageError, match=r"2 row\(s\) with the key 7"):
        score_table(**job)


def test_keyless_append_keeps_copies_and_retries_errors(spark, tiny, tmp_path):
    source = save(reviews(spark, 3).union(spark.sql(f"SELECT 9, {BAD}, 1 FROM range(2)")), tmp_path / "in")
    job = {"model": tiny.make(), "input": source, "output": tmp_path / "out", "select": ["id"]}
    with counting_costs(spark) as costs:
        score_table(**job)
    assert len(costs.jobs) <= 17
    edit(spark, source, f"INSERT INTO {{t}} VALUES (0, 'film 0', 0), (9, {BAD}, 1), (5, 'good', 1), (5, 'good', 1)")
    ran = score_table(**job)
    assert (ran.read, ran.to_score, ran.scored, ran.written, ran.errors) == ("log", 2, 1, 4, 3)
    assert sorted(row.id for row in read(spark, job["output"]).collect()) == [0, 0, 1, 2, 5, 5, 9, 9, 9]
    assert_counts_match(spark, ran)


def test_comparison_shuffles_no_wide_rows_and_deletion_vectors_spare_the_files(
    spark, tiny, tmp_path, as_on_large_tables
):
    payload = "array_join(transform(sequence(1, 80), part -> sha2(concat(id, ' ', part), 512)), '') AS payload"
    source = save(reviews(spark, 100).selectExpr("*", payload), tmp_path / "in")
    job = {"model": tiny.make(), "input": source, "output": tmp_path / "out", "key": "id", "deletion_vectors": True}
    with counting_costs(spark) as first:
        score_table(**job, cluster_by_key=True)
    assert Table(spark, str(job["output"])).detail.clusteringColumns == ["id"]
    edit(spark, source, f"UPDATE {{t}} SET text = {LONG} WHERE id = 50")
    with override_conf(spark, "spark.sql.autoBroadcastJoinThreshold", "10MB"), counting_costs(spark) as rerun:
        ran = score_table(**job)
    assert (ran.read, ran.scored, ran.written, ran.rows, ran.truncated) == ("table", 1, 1, 100, 1)
    assert rerun.total("bytes_shuffled") < first.total("bytes_shuffled") / 10
    assert rerun.total("bytes_written") < first.total("bytes_written") / 10
    # Delta reads deletion vectors only with this setting at its default, which the tests' session has changed.
    with override_conf(spark, "spark.databricks.delta.stats.skipping", "true"):
        assert_in_step(spark, job["model"], read(spark, source), job["output"])


@pytest.mark.parametrize(
    ("table", "statements", "changed_settings"),
    [
        ("output", "UPDATE {t} SET stars = 9 WHERE id = 1", {}),
        ("output", "DELETE FROM {t}; RESTORE TABLE {t} TO VERSION AS OF 0", {}),
        ("input", "ALTER TABLE {t} ADD COLUMN lang string", {}),
        ("input", "INSERT INTO {t} VALUES (-1, 'good', 1)", {"top_k": 1}),
    ],
    ids=["edited output", "restored output", "new column", "other options"],
)
def test_tables_are_compared_unless_all_is_as_the_last_run_left_it(spark, job, table, statements, changed_settings):
    edit(spark, job[table], *statements.split("; "))
    assert score_table(**job, **changed_settings, dry_run=True).read == "table"


def test_tables_are_compared_if_a_commit_cannot_be_read(spark, job):
    edit(spark, job["input"], "INSERT INTO {t} VALUES (-1, 'good', 1)")
    added = json.loads((job["input"] / f"_delta_log/{1:020}.json").read_text().splitlines()[-1])["add"]["path"]
    edit(spark, job["input"], "OPTIMIZE {t}")
    (job["input"] / added).unlink()  # VACUUM would do this.
    with override_conf(spark, "spark.sql.files.ignoreMissingFiles", "true"):
        ran = score_and_check(spark, job)
    assert (ran.read, ran.written) == ("table", 1)


def test_template_is_filled_again_in_another_time_zone(spark, tiny, tmp_path):
    source = save(spark.sql("SELECT 1 AS id, timestamp_seconds(0) AS sent"), tmp_path / "in")
    job = {"model": writer(tiny), "input": source, "output": tmp_path / "out", "key": "id"}
    job |= {"template": "{sent}", "generation": GREEDY}
    runs = []
    for zone in ("UTC", "UTC", "Asia/Tokyo"):
        with override_conf(spark, "spark.sql.session.timeZone", zone):
            runs.append(score_table(**job))
    assert [(ran.read, ran.scored) for ran in runs] == [("table", 1), ("log", 0), ("table", 1)]


def test_tables_are_compared_if_a_model_column_that_is_not_copied_changes_its_type(spark, tiny, tmp_path):
    source = save(spark.sql("SELECT 1 AS id, 4 AS stars"), tmp_path / "in")
    job = {"model": writer(tiny), "input": source, "output": tmp_path / "out", "key": "id", "select": "id"}
    job |= {"template": "{stars}", "generation": GREEDY}
    score_table(**job)
    # This commit adds and removes no file, but the prompt "4" becomes "4.0".
    widen = "ALTER TABLE {t} ALTER COLUMN stars TYPE double"
    edit(spark, source, "ALTER TABLE {t} SET TBLPROPERTIES (delta.enableTypeWidening = true)", widen)
    ran = score_table(**job)
    assert (ran.read, ran.scored, ran.written) == ("table", 1, 1)


def test_appended_copy_of_a_prompt_gets_a_sample_of_its_own_without_a_seed_or_a_key(spark, tiny, tmp_path):
    source = save(spark.sql("SELECT 'a film' AS text"), tmp_path / "in")
    job = {"model": writer(tiny), "input": source, "output": tmp_path / "out", "generation": SAMPLED}
    score_table(**job)
    edit(spark, source, "INSERT INTO {t} VALUES ('a film')")
    ran = score_table(**job)
    assert (ran.read, ran.scored, ran.rows) == ("table", 1, 2)


def test_tables_are_compared_if_a_stored_error_no_longer_has_the_hash_of_its_row(spark, job, monkeypatch):
    edit(spark, job["input"], f"INSERT INTO {{t}} VALUES (-1, {BAD}, 1)")
    assert score_table(**job).errors == 1
    # A later release would hash the failed row in another way, if it corrected how such a row is read.
    mark = sql.when(sql.col("id") == -1, "corrected").otherwise("").cast("binary")
    monkeypatch.setattr(PredictionLayout, "_correction_mark", lambda layout: mark)
    ran = score_table(**job)
    assert (ran.read, ran.to_score, ran.errors, ran.rows) == ("table", 1, 1, ROWS + 1)


def test_condition_that_picks_other_rows_each_time_is_read_anew_and_once(spark, job):
    edit(spark, job["input"], "UPDATE {t} SET text = concat('new ', id) WHERE id < 40")
    # Unlike rand(), this takes no seed from the query.
    by_chance = "reflect('java.lang.Math', 'random') < '0.5' AND id < 40"
    first, second = (score_table(**job, where=by_chance) for _ in range(2))
    assert (second.read, second.scored > 0, second.written) == ("table", True, second.scored)
    new_rows = read(spark, job["output"]).where("text LIKE 'new%' AND prediction.label IS NOT NULL")
    assert new_rows.count() == first.scored + second.scored


def test_write_that_slips_in_before_an_append_is_not_taken_for_the_jobs_own(spark, job, monkeypatch):
    options = Publisher._idempotent_write_options

    def edit_meanwhile(publisher):
        monkeypatch.undo()
        edit(spark, job["output"], "DELETE FROM {t} WHERE id = 1")
        return options(publisher)

    monkeypatch.setattr(Publisher, "_idempotent_write_options", edit_meanwhile)
    edit(spark, job["input"], "INSERT INTO {t} VALUES (-1, 'film 1', 1)")
    score_table(**job)
    assert [commit.operation for commit in writes(spark, job["output"])] == ["WRITE", "DELETE", "WRITE"]
    ran = score_and_check(spark, job)
    assert (ran.read, ran.written, ran.scored) == ("table", 1, 0)


def test_storage_settings_reach_an_output_that_is_up_to_date_or_are_refused(spark, job):
    score_table(**job, deletion_vectors=True)
    assert Table(spark, str(job["output"])).detail.properties["delta.enableDeletionVectors"] == "true"
    edit(spark, job["output"], "ALTER TABLE {t} CLUSTER BY (stars)")
    with pytest.raises(UsageError, match='is clustered by "stars"'):
        score_table(**job, cluster_by_key=True)
    with pytest.raises(UsageError, match='needs a "key"'):
        score_table(**{**job, "key": []}, cluster_by_key=True)


def test_appended_rows_of_a_partitioned_table_are_those_that_delta_reads(spark, tmp_path):
    def append(start):
        place = "element_at(array('a/b c', '100%', '', NULL), cast(id % 4 + 1 AS int)) AS place"
        rows = spark.range(start, start + 4).selectExpr(place, "id", "timestamp_micros(id) AS seen", "map(1, id) AS m")
        rows.coalesce(1).write.format("delta").mode("append").partitionBy("place", "seen").save(str(tmp_path))

    append(0)
    append(4)
    source = Table(spark, str(tmp_path)).read()
    assert read_appended_rows(source, 0).orderBy("id").collect() == source.rows.where("id > 3").orderBy("id").collect()


def test_log_tells_no_appended_rows_after_a_row_has_changed(spark, tmp_path):
    path = save(reviews(spark), tmp_path / "in")
    merge = "MERGE INTO {t} AS t USING (SELECT 1 AS id) AS s ON t.id = s.id WHEN MATCHED THEN DELETE"
    for statements in (
        ["ALTER TABLE {t} SET TBLPROPERTIES (delta.enableDeletionVectors = true)", merge],
        ["RESTORE TABLE {t} TO VERSION AS OF 1"],
        ["INSERT OVERWRITE {t} VALUES (1, 'good', 1)"],
        ["ALTER TABLE {t} SET TBLPROPERTIES (delta.columnMapping.mode = 'name')", "INSERT INTO {t} VALUES (2, 'a', 1)"],
    ):
        since = Table(spark, str(path)).version
        edit(spark, path, *statements)
        assert read_appended_rows(Table(spark, str(path)).read(), since) is None
