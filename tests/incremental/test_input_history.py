"""The output follows an input whose change feed, or whose version numbers, do not tell the whole story."""

import json
import shutil

from sparkhf import score_table
from tests.helpers.spark.tables import edit, history, read, save_with_column_mapping


def input_version_of_last_run(spark, job):
    return json.loads(history(spark, job["output"])[-1].userMetadata)["sparkhf"]["input_version"]


def assert_has_inputs_rows(spark, job):
    source = read(spark, job["input"])
    assert read(spark, job["output"]).select(source.columns).orderBy("id").collect() == source.orderBy("id").collect()


def test_column_that_is_dropped_and_added_again_and_then_an_input_from_a_backup(spark, tiny, tmp_path):
    rows = spark.range(4).selectExpr("id", "concat('film ', id) AS text", "'old' AS tag")
    source = save_with_column_mapping(rows, tmp_path / "in", feed=True)
    backup = shutil.copytree(source, tmp_path / "backup")
    job = {"model": tiny.make(), "input": source, "output": tmp_path / "out", "key": "id"}
    score_table(**job)

    edit(spark, source, "ALTER TABLE {t} DROP COLUMN tag", "ALTER TABLE {t} ADD COLUMN tag string")
    ran = score_table(**job)
    assert (input_version_of_last_run(spark, job), ran.scored, ran.written) == (3, 0, 4)
    assert_has_inputs_rows(spark, job)

    def put_back():
        shutil.rmtree(source)
        shutil.copytree(backup, source)
        spark._jvm.org.apache.spark.sql.delta.DeltaLog.clearCache()

    # Other commits now have the versions 2 and 3.
    put_back()
    edit(spark, source, "UPDATE {t} SET text = 'good' WHERE id = 0", "DELETE FROM {t} WHERE id = 1")
    ran = score_table(**job)
    assert (input_version_of_last_run(spark, job), ran.scored, ran.deleted) == (3, 1, 1)
    assert_has_inputs_rows(spark, job)

    put_back()
    score_table(**job)
    assert input_version_of_last_run(spark, job) == 1
    assert_has_inputs_rows(spark, job)
