"""Run by test_connect.py, through a gateway that refuses what serverless Databricks and Unity Catalog refuse."""

import pytest
from pyspark.errors import AnalysisException

import sparkhf
from sparkhf import UsageError
from tests.helpers.reference import assert_same_scores, plain_scores, singles
from tests.helpers.spark.cascades import check_cascade
from tests.helpers.spark.document_index import check_local_folder
from tests.helpers.spark.judging import check_judging
from tests.helpers.tiny import TEXTS
from tests.helpers.training import MOODS, examples


@pytest.fixture(scope="module")
def spark():
    return sparkhf.spark_session()


def create(spark, name, feed=False):
    writer = spark.createDataFrame(enumerate(TEXTS[:5]), "id int, text string").coalesce(1).write.format("delta")
    writer.option("delta.enableChangeDataFeed", str(feed).lower()).saveAsTable(name)


def tables(spark, prefix):
    return [row.tableName for row in spark.sql(f"SHOW TABLES LIKE '{prefix}*'").collect()]


def assert_scored(spark, model, source, output):
    rows = spark.table(output).orderBy("id").collect()
    assert [(row.id, row.text) for row in rows] == list(map(tuple, spark.table(source).orderBy("id").collect()))
    assert_same_scores([row.prediction.asDict() for row in rows], plain_scores(model, singles(r.text for r in rows)))
    assert not tables(spark, "sparkhf_scratch_")


def test_the_gateway_refuses(spark):
    create(spark, "refusing")
    location = spark.sql("DESCRIBE DETAIL refusing").first().location
    for refused in (
        lambda: spark.conf.set("spark.sql.adaptive.enabled", "false"),
        lambda: spark.conf.get("spark.master"),
        spark.range(1).cache,
        lambda: spark.sql("DROP TABLE refusing PURGE"),
        spark.read.format("delta").load(location).count,
    ):
        with pytest.raises(AnalysisException, match="The gateway refuses this"):
            refused()


def test_udf(spark, tiny):
    rows = spark.createDataFrame(singles(TEXTS), "text string")
    results = rows.select(sparkhf.predict_udf(tiny.make())("text")).collect()
    assert_same_scores([result.asDict() for (result,) in results], plain_scores(tiny.make(), singles(TEXTS)))


@pytest.mark.parametrize("feed", [False, True])
def test_job_pays_only_for_changes(spark, tiny, feed):
    source = f"texts_{feed}".lower()
    create(spark, source, feed)
    job = {"model": tiny.make(), "input": source, "output": f"{source}_scored", "key": "id"}
    assert sparkhf.score_table(**job).scored == 5
    spark.sql(f"INSERT INTO {source} VALUES (9, 'good')")
    assert sparkhf.score_table(**job).scored == 1
    spark.sql(f"UPDATE {source} SET text = 'great' WHERE id = 1")
    spark.sql(f"DELETE FROM {source} WHERE id = 2")
    merged = sparkhf.score_table(**job)
    assert (merged.scored, merged.written, merged.deleted, merged.rows, merged.warnings) == (1, 1, 1, 5, [])
    unchanged = sparkhf.score_table(**job)
    assert (unchanged.scored, unchanged.written, unchanged.warnings) == (0, 0, [])
    assert_scored(spark, tiny.make(), source, job["output"])
    assert tables(spark, job["output"]) == [job["output"]]


def test_jobs_and_a_reviewer_share_a_table(spark, tiny):
    create(spark, "mail")
    tables = {"input": "mail", "output": "mail_enriched", "key": "id", "run_log": "mail_runs"}
    chain = {"prediction": {}, "second": {"column": "prediction.label", "where": "id > 0"}}
    chain |= {f"more{number}": {"template": f"{{text}} {number}"} for number in range(3)}
    sparkhf.score_table(tiny.make(), **tables, predictions=chain)
    spark.sql("ALTER TABLE mail_enriched ADD COLUMN note string")
    spark.sql("UPDATE mail_enriched SET note = 'seen'")
    spark.sql("UPDATE mail SET text = 'great' WHERE id = 1")
    assert sparkhf.score_table(tiny.make("roberta"), **tables, output_column="topic").warnings == []
    stale = spark.table("mail_enriched").where("prediction IS NULL AND second IS NULL AND note = 'seen'")
    assert [row.id for row in stale.collect()] == [1]
    assert sparkhf.score_table(tiny.make(), **tables, predictions=chain).written == 1
    assert_scored(spark, tiny.make(), "mail", "mail_enriched")
    assert sparkhf.history("mail_enriched").count() == spark.table("mail_runs").count() == 11


def test_table_with_a_row_filter_is_read_as_a_view_and_is_no_output(spark, tiny):
    create(spark, "filtered")
    job = {"model": tiny.make(), "input": "filtered", "output": "visible_scored", "key": "id"}
    assert sparkhf.score_table(**job).scored == 5
    spark.sql("UPDATE filtered SET text = 'great' WHERE id = 1")
    assert sparkhf.score_table(**job).scored == 1
    assert_scored(spark, tiny.make(), "filtered", "visible_scored")
    with pytest.raises(UsageError, match="has a row filter or a column mask"):
        sparkhf.score_table(tiny.make(), input=spark.sql("SELECT 'good' AS text"), output="filtered", overwrite=True)


def test_missing_permission_is_named(spark, tiny):
    create(spark, "forbidden")
    rows = spark.sql("SELECT 'good' AS text")
    for tables_of_job in ({"input": "forbidden", "output": "unused"}, {"input": rows, "output": "forbidden"}):
        with pytest.raises(UsageError, match=r"forbidden cannot be reached: .*INSUFFICIENT_PERMISSIONS"):
            sparkhf.score_table(tiny.make(), **tables_of_job)


def test_staging_table_that_cannot_be_dropped_fails_no_run(spark, tiny):
    create(spark, "kept")
    job = {"model": tiny.make(), "input": "kept", "output": "undroppable", "key": "id", "checkpoint_rows": 2}
    (warning,) = sparkhf.score_table(**job).warnings
    assert "could not be removed" in warning and "INSUFFICIENT_PERMISSIONS" in warning
    spark.sql("INSERT INTO kept VALUES (9, 'good')")
    assert sparkhf.score_table(**job).scored == 1
    assert_scored(spark, tiny.make(), "kept", "undroppable")


def test_prepare_and_evaluate(spark, tiny):
    rows = examples(40)
    sparkhf.prepare(spark.createDataFrame(rows, "text string, label string"), output="moods", validation_fraction=0.25)
    held_out = spark.table("moods_validation").collect()
    assert sorted(row.text for row in held_out + spark.table("moods_train").collect()) == sorted(t for t, _ in rows)
    model = tiny.make(id2label=dict(enumerate(MOODS)))
    given = [next(iter(scores)) for scores in plain_scores(model, singles(row.text for row in held_out))]
    right = sum(label == row.label for label, row in zip(given, held_out, strict=True))
    assert sparkhf.evaluate(model, input="moods_validation").metrics["accuracy"] == right / len(held_out)
    assert not tables(spark, "sparkhf_scratch_")


def test_models_are_judged(spark, tiny):
    check_judging(spark, tiny, "judged")
    assert not tables(spark, "sparkhf_scratch_")


def test_trained_student_is_certified_and_audited(spark, mlflow, tiny, tmp_path):
    check_cascade(spark, tiny, tmp_path, "teacher_labels", "by_cascade", epochs=0)
    assert not tables(spark, "sparkhf_scratch_")


def test_documents_are_indexed_and_searched(spark, tiny, tmp_path):
    check_local_folder(spark, tiny, tmp_path / "documents", "document_index")
