"""The main paths through Spark, once each. `make test-oldest` and `make test-17.3` run them on older stacks too."""

import os

import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.feature import SQLTransformer

import sparkhf
from sparkhf import UsageError
from tests.helpers.reference import assert_same_scores, plain_scores, singles
from tests.helpers.spark.cascades import check_cascade
from tests.helpers.spark.judging import check_judging
from tests.helpers.spark.tables import edit, read, save
from tests.helpers.tiny import TEXTS
from tests.helpers.training import base_model, examples


def test_udf_gives_the_pipelines_answers_and_entities_may_be_none(spark, tiny):
    rows = spark.createDataFrame(singles([*TEXTS, None]), "text string")
    classify, find = (
        sparkhf.predict_udf(tiny.make("bert", f"AutoModelFor{k}Classification")) for k in ("Sequence", "Token")
    )
    *results, null = rows.select(classify("text").alias("mood"), find("text").entities.alias("entities")).collect()
    assert_same_scores([row.mood.asDict() for row in results], plain_scores(tiny.make(), singles(TEXTS)))
    assert results[0].entities and results[1].entities == [] and (null.entities, null.mood.label) == (None, None)


def test_job_merges_what_changed(spark, tiny, tmp_path):
    source = save(spark.createDataFrame(enumerate(TEXTS[:4]), "id int, text string"), tmp_path / "in", feed=True)
    job = {"model": tiny.make(), "input": source, "output": tmp_path / "out", "key": "id"}
    assert sparkhf.score_table(**job).scored == 4
    spark.sql(f"UPDATE delta.`{source}` SET text = 'great' WHERE id = 1")
    again = sparkhf.score_table(**job)
    assert (again.scored, again.written, again.read) == (1, 1, "change feed")
    edit(spark, source, "ALTER TABLE {t} UNSET TBLPROPERTIES (delta.enableChangeDataFeed)")
    edit(spark, source, "INSERT INTO {t} VALUES (9, 'great')")
    appended = sparkhf.score_table(**job, cluster_by_key=True)
    assert (appended.scored, appended.written, appended.rows, appended.read) == (0, 1, 5, "log")
    rows = read(spark, job["output"]).orderBy("id").collect()
    expected = plain_scores(tiny.make(), singles([TEXTS[0], "great", *TEXTS[2:4], "great"]))
    assert_same_scores([row.prediction.asDict() for row in rows], expected)


def test_pipeline_trains_scores_saves_and_loads(spark, tiny, mlflow, tmp_path):
    rows = spark.createDataFrame([(text.upper(), label) for text, label in examples(300)], "loud string, mood string")
    settings = {"epochs": 7, "learning_rate": 5e-3, "work_dir": tmp_path / "work", "register": "staged"}
    estimator = sparkhf.Estimator(base_model(tiny), inputCols="a.b", labelCol="mood", outputCol="guess", **settings)
    quiet = SQLTransformer(statement="SELECT lower(loud) AS `a.b`, mood FROM __THIS__")
    Pipeline(stages=[quiet, estimator]).save(str(tmp_path / "plan"))
    broadcasts = set(os.listdir(spark.sparkContext._temp_dir))
    Pipeline.load(str(tmp_path / "plan")).fit(rows).save(str(tmp_path / "fitted"))
    assert set(os.listdir(spark.sparkContext._temp_dir)) <= broadcasts
    fitted = PipelineModel.load(str(tmp_path / "fitted"))
    assert fitted.stages[1].getOrDefault("model") == "models:/staged/1"
    assert fitted.transform(rows).where("guess.label = mood").count() > 270

    with pytest.raises(UsageError, match="format 2"):
        fitted.stages[1].transform(quiet.transform(rows), {fitted.stages[1].format: 2})
    with pytest.raises(UsageError, match="HF_TOKEN"):
        sparkhf.Transformer("a/b", token="secret")


@pytest.mark.long
def test_models_are_judged_and_an_embedder_is_registered(spark, tiny, mlflow, rank_in_this_process, tmp_path):
    check_judging(spark, tiny, tmp_path / "judged")
    pairs = spark.createDataFrame(examples(60), "query string, text string")
    settings = {"task": "feature-extraction", "validation": pairs, "learning_rate": 5e-3, "work_dir": tmp_path / "work"}
    run = sparkhf.train(base_model(tiny), input=pairs, register="core-embedder", gradient_accumulation=2, **settings)
    assert run.metrics["mrr"] > 0.9
    served = mlflow.pyfunc.load_model(run.model_uri)
    assert "sentence_transformers" in served.metadata.flavors
    (expected,) = pairs.limit(1).select(sparkhf.predict_udf(run.model_uri)("text").embedding).first()
    assert served.predict(pairs.limit(1).select("text").toPandas())["embedding"][0] == pytest.approx(expected, abs=1e-4)

    moods = pairs.selectExpr("query AS text", "text = 'bad' AS label")
    run = sparkhf.train(
        base_model(tiny), input=moods, validation=moods, threshold="best_f1", work_dir=tmp_path / "work"
    )
    assert sparkhf.evaluate(run.model_uri, input=moods).metrics == pytest.approx(run.metrics)


def test_stages_keep_to_spark_mls_habits(spark, tiny):
    rows = spark.createDataFrame([("good", 1)], "text string, label int")
    stage = sparkhf.Estimator("a/b", settings={"epochs": 2}, seed=1).setInputCols("text").setOutputCol("LABEL")
    assert (stage.getOrDefault("settings"), stage.getInputCols()) == ({"epochs": 2, "seed": 1}, ["text"])
    for run in (stage.fit, sparkhf.Transformer("a/b", outputCol="text").transform):
        with pytest.raises(UsageError, match="already"):
            run(rows)
    with pytest.raises(UsageError, match="inputCols, labelCol, outputCol"):
        sparkhf.Estimator("a/b", predictionCol="p")
    with pytest.raises(UsageError, match='Column "label" of the DataFrame is int, and the model takes text'):
        sparkhf.Transformer(tiny.make(), inputCols="label").transform(rows)


@pytest.mark.long
def test_student_is_trained_certified_and_audited(spark, tiny, mlflow, rank_in_this_process, tmp_path):
    check_cascade(spark, tiny, tmp_path, tmp_path / "labels", tmp_path / "out", workers=1, work_dir=tmp_path / "work")
