"""Run by test_connect.py, in a process of its own: one that has a Connect session can have no classic one."""

import pytest

import sparkhf
from sparkhf import RunStopped, UsageError
from sparkhf.spark.cluster.connect import is_remote
from tests.helpers.reference import assert_same_scores, plain_scores, singles
from tests.helpers.scripted_server import scripted
from tests.helpers.spark.cascades import check_cascade
from tests.helpers.spark.document_index import check_local_folder
from tests.helpers.spark.judging import check_judging
from tests.helpers.spark.tables import edit, read, save
from tests.helpers.tiny import TEXTS
from tests.helpers.training import MOODS, examples


@pytest.fixture(scope="module")
def spark():
    from pyspark import SparkContext

    session = sparkhf.spark_session()
    assert is_remote(session)
    yield session
    assert SparkContext._gateway is None


@pytest.mark.parametrize("by_folder", [False, True])
def test_udf(spark, tiny, tmp_path, by_folder):
    model = tiny.make("distilbert" if by_folder else "bert")
    spark.udf.register("classify", classify := sparkhf.predict_udf(model, work_dir=tmp_path if by_folder else None))
    rows = spark.createDataFrame(singles(TEXTS), "text string")
    results = (rows.selectExpr("classify(text)") if by_folder else rows.select(classify("text"))).collect()
    assert_same_scores([result.asDict() for (result,) in results], plain_scores(model, singles(TEXTS)))
    assert bool(list(tmp_path.glob("model-*/model.safetensors"))) == by_folder


def test_endpoint_keeps_to_its_limits_and_its_paid_results_without_a_driver_to_ask(spark, tmp_path):
    rows = spark.range(0, 40, 1, 4).selectExpr("id", "concat('row ', id) AS text")
    with scripted(latency=0.02) as server:
        settings = {"endpoint": server.url, "max_concurrency": 4, "generation": {"max_new_tokens": 5}}
        results = rows.select(sparkhf.predict_udf("m", **settings)("text").text).collect()
        assert [text for (text,) in results] == [f"ROW {number}" for number in range(40)]
        job = {"input": save(rows, tmp_path / "in"), "output": tmp_path / "out", **settings}
        with pytest.raises(RunStopped, match="max_tokens_to_spend"):
            sparkhf.score_table("m", max_tokens_to_spend=300, **job)
        assert 40 < len(server.requests) <= 60
        assert sparkhf.score_table("m", **job).rows == 40
    assert len(server.requests) == 80 and server.most_in_flight <= 4


def test_job_scores_only_what_changed_and_guards_its_input(spark, tiny, tmp_path):
    source = save(spark.createDataFrame(enumerate(TEXTS[:5]), "id int, text string"), tmp_path / "in", feed=True)
    job = {"model": tiny.make(), "input": source, "output": tmp_path / "out", "key": "id"}
    first = sparkhf.score_table(**job)
    assert (first.scored, first.backend, first.version) == (5, "packed", 0)
    changed = [(at, text, "new") for at, text in enumerate(["great", *TEXTS[1:4]])]
    changed = spark.createDataFrame([*changed, (9, TEXTS[2], None)], "id int, text string, note string")
    changed.write.format("delta").save(str(source), mode="overwrite", mergeSchema=True)
    again = sparkhf.score_table(**job, stream="available-now")
    assert (again.scored, again.written, again.deleted, again.version) == (1, 5, 1, 2)
    rows = read(spark, job["output"]).orderBy("id").collect()
    assert [(row.id, row.text, row.note) for row in rows] == list(map(tuple, changed.collect()))
    assert rows[0].prediction.asDict().keys() == {"label", "score", "scores", "truncated", "error"}
    assert_same_scores(
        [row.prediction.asDict() for row in rows], plain_scores(tiny.make(), singles(r.text for r in rows))
    )
    edit(spark, source, "ALTER TABLE {t} UNSET TBLPROPERTIES (delta.enableChangeDataFeed)")
    edit(spark, source, "INSERT INTO {t} VALUES (10, 'good', NULL)")
    appended = sparkhf.score_table(**job)
    assert (appended.read, appended.written, appended.rows, read(spark, job["output"]).count()) == ("log", 1, 6, 6)
    edit(spark, source, "UPDATE {t} SET note = 'newer' WHERE id = 10")
    assert sparkhf.score_table(**job).written == read(spark, job["output"]).where("note = 'newer'").count() == 1
    assert not list(tmp_path.glob("out_*/*.parquet"))
    assert spark.conf.get("spark.databricks.delta.write.txnAppId", None) is None

    for changes, message in [
        ({"input": read(spark, source), "output": source / "inner"}, "is the input, or one lies in the other"),
        ({"output": "./out"}, "a path is the server's"),
        ({"launcher": "torch"}, "Use a classic cluster"),
    ]:
        with pytest.raises(UsageError, match=message):
            sparkhf.score_table(**{**job, **changes})


def test_job_by_name_from_a_dataframe(spark, tiny):
    ran = sparkhf.score_table(tiny.make(), input=spark.sql("SELECT 'good' AS text"), output="scored")
    assert (ran.scored, [table.name for table in spark.catalog.listTables()]) == (1, ["scored"])
    longer = spark.sql("SELECT explode(array('good', NULL)) AS text")
    assert sparkhf.score_table(tiny.make(), input=longer, output="scored").written == 1
    assert spark.table("scored").count() == 2


def test_users_column_is_guarded_and_a_stale_split_is_emptied(spark, tmp_path):
    rows = spark.range(20).selectExpr("concat('mail ', id) AS text", "id % 2 AS label")
    sparkhf.prepare(rows, output=tmp_path / "mail", test_fraction=0.2)
    again = sparkhf.prepare(rows, output=tmp_path / "mail")
    assert (again.rows["train"], read(spark, tmp_path / "mail/test").count()) == (18, 0)
    edit(spark, tmp_path / "mail/train", "ALTER TABLE {t} ADD COLUMN note string")
    with pytest.raises(UsageError, match=r'added the column\(s\) "note"'):
        sparkhf.prepare(rows, output=tmp_path / "mail")


def test_evaluate_works_and_training_says_what_it_needs(spark, tiny):
    model = tiny.make(id2label=dict(enumerate(MOODS)))
    rows = examples(40)
    table = spark.createDataFrame(rows, "text string, label string")
    given = [next(iter(scores)) for scores in plain_scores(model, singles(text for text, _ in rows))]
    right = sum(own == label for own, (_, label) in zip(given, rows, strict=True))
    assert sparkhf.evaluate(model, input=table).metrics["accuracy"] == right / 40 > 0
    with pytest.raises(UsageError, match='access mode "Dedicated"'):
        sparkhf.train(model, input=table)


def test_models_are_judged(spark, tiny, tmp_path):
    check_judging(spark, tiny, tmp_path / "judged")


def test_trained_student_is_certified_and_audited(spark, mlflow, tiny, tmp_path):
    check_cascade(spark, tiny, tmp_path, tmp_path / "labels", tmp_path / "out", epochs=0)


def test_documents_are_indexed_and_searched(spark, tiny, tmp_path):
    check_local_folder(spark, tiny, tmp_path / "documents", tmp_path / "index")
