"""Tables whose log has been cleaned up and whose files have been vacuumed, as happens after a month."""

import os
import time

import pytest

import sparkhf
from sparkhf import UsageError
from sparkhf.spark.cluster.overrides import override_conf
from tests.helpers.spark.tables import assert_in_step, edit, history, read, reviews, save
from tests.helpers.text_tasks import tagger
from tests.helpers.training import base_model, examples


def expire_history(spark, path):
    """Has Delta itself delete the commits so far, which it does at a checkpoint once they are 30 days old."""
    edit(spark, path, "ALTER TABLE {t} SET TBLPROPERTIES (delta.checkpointInterval = 1)")
    long_ago = time.time() - 60 * 24 * 3600
    for number, file in enumerate(sorted((path / "_delta_log").glob("0*"))):
        os.utime(file, (long_ago + number,) * 2)
    spark._jvm.org.apache.spark.sql.delta.DeltaLog.clearCache()
    edit(spark, path, *(f"ALTER TABLE {{t}} SET TBLPROPERTIES (touched = {number})" for number in range(2)))
    assert {commit.operation for commit in history(spark, path)} == {"SET TBLPROPERTIES"}


@pytest.fixture
def job(spark, tiny, tmp_path):
    """Returns the settings of a job that has run once."""
    source = save(reviews(spark), tmp_path / "in")
    settings = {"model": tiny.make(), "input": source, "output": tmp_path / "out", "key": "id"}
    sparkhf.score_table(**settings)
    return settings


def test_output_is_known_by_its_properties(spark, job):
    expire_history(spark, job["output"])
    edit(spark, job["input"], "UPDATE {t} SET text = 'the dull plot' WHERE id = 1")
    again = sparkhf.score_table(**job)
    assert (again.scored, again.written, again.rows, again.warnings) == (1, 1, 30, [])
    assert_in_step(spark, job["model"], read(spark, job["input"]), job["output"])


def test_properties_tell_whose_each_column_is(spark, tiny, job):
    # Spark hides a property with the word "token" in it, as this task's name has.
    entities = {**job, "model": tagger(tiny), "output_column": "names"}
    sparkhf.score_table(**entities)
    edit(spark, job["output"], "ALTER TABLE {t} ADD COLUMN note string", "UPDATE {t} SET note = 'seen'")
    expire_history(spark, job["output"])
    edit(spark, job["input"], "UPDATE {t} SET text = 'the dull plot' WHERE id = 1")
    assert sparkhf.score_table(**entities).scored == 1
    stale = read(spark, job["output"]).where("prediction IS NULL").select("id", "note")
    assert stale.collect() == [(1, "seen")]


def test_properties_do_not_give_away_a_table_that_someone_overwrote(spark, job):
    reviews(spark, 3).write.format("delta").save(str(job["output"]), mode="overwrite", overwriteSchema=True)
    expire_history(spark, job["output"])
    with pytest.raises(UsageError, match="--overwrite"):
        sparkhf.score_table(**job)
    assert read(spark, job["output"]).count() == 3


@pytest.mark.usefixtures("rank_in_this_process", "mlflow")
def test_promotion_measures_on_todays_rows_once_the_validated_version_is_gone(spark, tiny, tmp_path):
    source = save(spark.createDataFrame(examples(40), "text string, label string"), tmp_path / "moods")
    settings = {"input": source, "validation": source, "epochs": 1, "workers": 1, "work_dir": tmp_path / "work"}
    sparkhf.train(base_model(tiny), **settings, register="vacuumed", promote="champion")
    sparkhf.train(base_model(tiny), **settings, register="vacuumed", seed=1)
    edit(spark, source, "DELETE FROM {t} WHERE length(text) < 16")
    expected = sparkhf.evaluate("models:/vacuumed/2", input=source).metrics["accuracy"]

    def assert_measured_on_todays_rows():
        promotion = sparkhf.promote("vacuumed", metric="accuracy", min_improvement=0.99)
        assert promotion.score == expected
        assert "version 0 of" in promotion.warnings[0] and "can no longer be read" in promotion.warnings[0]

    with override_conf(spark, "spark.databricks.delta.retentionDurationCheck.enabled", "false"):
        edit(spark, source, "VACUUM {t} RETAIN 0 HOURS")
    assert_measured_on_todays_rows()
    expire_history(spark, source)
    assert_measured_on_todays_rows()
