"""The training job from table to registry, and promotion."""

import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest

import sparkhf
from sparkhf import UsageError
from tests.helpers.reference import assert_same_scores, plain_scores, singles
from tests.helpers.tiny import TEXTS
from tests.helpers.training import MOODS, base_model, examples

QUICK = {"epochs": 1, "learning_rate": 5e-3}


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """Returns the folder that the tests of this module share."""
    return tmp_path_factory.mktemp("train")


@pytest.fixture(scope="module")
def train(spark, tiny, mlflow, place):
    """Returns `sparkhf.train` with a tiny model and quick settings as its defaults."""

    def call(**settings):
        return sparkhf.train(**{"model": base_model(tiny), "work_dir": place / "work", **QUICK, **settings})

    return call


@pytest.fixture(scope="module")
def reviews(spark, place):
    rows = [*examples(300), ("good " * 99, "good"), ("a", None), ("a", " "), (None, "bad")]
    table = spark.createDataFrame(rows, "text string, label string")
    for mode in ("error", "overwrite"):
        table.write.format("delta").mode(mode).save(str(place / "reviews"))
    return str(place / "reviews")


@pytest.fixture(scope="module")
def good(train, reviews, mlflow, place):
    """Returns the summary of a run that learned well, and was registered and promoted."""
    mlflow.create_experiment("moods", str(place / "artifacts"))
    settings = {"max_length": 20, "class_weights": "balanced", "token": "hf_secret", "experiment": "moods"}
    return train(input=reviews, epochs=6, register="moods", promote="champion", **settings)


def test_summary(good, place):
    assert (good.model_uri, good.labels, good.launcher, good.bytes_sent) == ("models:/moods/1", MOODS, "single", 0)
    assert (good.rows + good.validation_rows, good.unlabelled, good.errors, good.truncated) == (301, 2, 1, 1)
    assert good.metrics["accuracy"] > 0.9
    assert (good.promotion.promoted, good.promotion.holder) == (True, None)
    assert not list((place / "work").iterdir())


def test_mlflow_has_settings_curves_metrics_plot_and_the_tables_version(good, mlflow, reviews):
    client = mlflow.MlflowClient()
    run = mlflow.get_run(good.run_id)
    assert (run.info.status, mlflow.get_experiment(run.info.experiment_id).name) == ("FINISHED", "moods")
    expected = {"input": f"file:{reviews}", "input_version": "1", "learning_rate": "0.005", "register": "moods"}
    assert expected.items() <= run.data.params.items()
    assert good.metrics.items() <= run.data.metrics.items()
    assert [point.step for point in client.get_metric_history(good.run_id, "train_loss")] == [*range(1, good.steps + 1)]
    losses = [point.value for point in client.get_metric_history(good.run_id, "validation_loss")]
    assert len(losses) == 6
    assert good.metrics["loss"] == pytest.approx(min(losses), abs=1e-4)
    assert mlflow.artifacts.load_image(f"{run.info.artifact_uri}/confusion_matrix.png").size > (300, 300)
    with open(mlflow.get_tracking_uri().removeprefix("sqlite:///"), "rb") as store:
        assert b"hf_secret" not in store.read()


def test_mlflow_loads_the_version_and_its_max_length_travels(spark, good, mlflow):
    pipeline = mlflow.transformers.load_model("models:/moods/1")
    udf = sparkhf.predict_udf("models:/moods/1")
    results = [row[0] for row in spark.createDataFrame(singles(TEXTS), "text string").select(udf("text")).collect()]
    assert_same_scores([result.asDict() for result in results], plain_scores(pipeline, singles(TEXTS), max_length=20))
    assert pipeline.tokenizer.model_max_length == 20
    assert spark.sql(f"SELECT '{'a ' * 25}' AS text").select(udf("text")).first()[0].truncated
    served = mlflow.pyfunc.load_model("models:/moods/1")
    assert served.metadata.signature.outputs.input_names() == ["label", "score"]
    assert served.predict(TEXTS)["label"].tolist() == [result.label for result in results]


@pytest.mark.usefixtures("rank_in_this_process")
def test_promotion_needs_a_better_score_and_can_be_forced_and_rolled_back(spark, train, good, reviews, mlflow):
    def champion():
        return int(mlflow.MlflowClient().get_model_version_by_alias("moods", "champion").version)

    weak = train(input=reviews, learning_rate=1e-6, register="moods", promote="champion", metric="macro_f1")
    assert (weak.version, weak.promotion.promoted, champion()) == (2, False, 1)
    assert (weak.promotion.score, weak.promotion.holder_score) == (weak.metrics["macro_f1"], good.metrics["macro_f1"])
    with pytest.raises(UsageError, match=r"no version of .* that had the alias"):
        sparkhf.promote("moods", rollback=True)
    assert (sparkhf.promote("moods", force=True).holder, champion()) == (1, 2)

    # On its own, it finds the version's validation rows again, although the table has changed since.
    spark.sql(f"UPDATE delta.`{reviews}` SET label = 'dull'")
    narrow = sparkhf.promote("moods", version=1, metric="accuracy", min_improvement=0.99)
    assert (narrow.promoted, champion()) == (False, 2)
    assert (narrow.score, narrow.holder_score) == (good.metrics["accuracy"], weak.metrics["accuracy"])
    assert narrow.warnings == ['models:/moods/2 gives the one label "dull" to every row, of 22 measured.']
    # Delta takes a commit's time from its file, so version 1 now looks like that of a table made anew.
    commit = f"{reviews}/_delta_log/{1:020}.json"
    os.utime(commit, (os.path.getmtime(commit) + 0.01,) * 2)
    warning, _ = sparkhf.promote("moods", version=1, metric="accuracy", min_improvement=0.99).warnings
    assert "has another time than the one that the model was validated on" in warning
    spark.sql(f"RESTORE delta.`{reviews}` VERSION AS OF 1")
    numbered = spark.createDataFrame([("it is good", 2)], "text string, label int")
    with pytest.raises(UsageError, match=r'it is a guess if .*"2 as good"'):
        sparkhf.promote("moods", version=1, validation=numbered)
    assert (sparkhf.promote("models:/moods/1", validation=reviews).promoted, champion()) == (True, 1)
    assert not sparkhf.promote("moods", version=1).promoted
    assert (sparkhf.promote("moods", rollback=True).version, champion()) == (2, 2)


def test_f1_is_of_one_label_for_versions_that_order_their_labels_differently(spark, tiny, mlflow):
    from transformers import pipeline

    for names in (["no", "yes"], ["YES", "NO"]):
        classify = pipeline("text-classification", str(tiny.make(num_labels=2, id2label=dict(enumerate(names)))))
        classify.model.classifier.bias.data[names.index(max(names))] = 100  # both always say yes
        with mlflow.start_run():
            mlflow.transformers.log_model(classify, name="m", registered_model_name="turned", pip_requirements=[])
    sparkhf.promote("turned", version=2)
    rows = spark.createDataFrame([("good", "yes"), ("bad", "no")], "text string, label string")
    tie = sparkhf.promote("turned", version=1, validation=rows, metric="f1")
    assert (tie.promoted, tie.score, tie.holder_score) == (False, 2 / 3, 2 / 3)


@pytest.mark.usefixtures("rank_in_this_process")
def test_regression_on_pairs_from_dataframes_within_the_users_run(spark, train, good, mlflow):
    def frame(count, seed):
        rows = [("the film", text, value) for text, value in examples(count, "regression", seed)]
        return spark.createDataFrame(rows, "a string, b string, stars double")

    columns = {"column": ["a", "b"], "label": "stars"}
    with mlflow.start_run() as own:
        run = train(input=frame(200, 0), validation=frame(30, 1), epochs=8, metric="spearman", **columns)
        assert mlflow.active_run().info.run_id == mlflow.get_parent_run(run.run_id).info.run_id == own.info.run_id
    assert (run.version, run.labels, run.validation_rows) == (None, ["stars"], 30)
    assert run.metrics["pearson"] > 0.7
    assert run.task == "text-classification"
    assert "This embedding model becomes a cross-encoder" in run.warnings[0]
    assert sparkhf.evaluate(run.model_uri, input=frame(30, 1)).metrics == pytest.approx(run.metrics)
    with pytest.raises(UsageError, match=r"trained on 2 text column\(s\), and was given 1"):
        sparkhf.predict_udf(run.model_uri)("b")
    pairs = pd.DataFrame({"text": ["the film"] * 2, "text_pair": ["it is bad", "it is good"]})
    low, high = mlflow.pyfunc.load_model(run.model_uri).predict(pairs)["score"]
    assert high > low + 1


@pytest.mark.usefixtures("rank_in_this_process")
def test_multi_label_with_odd_names_is_registered_but_cannot_beat_a_champion_of_another_kind(
    spark, train, good, mlflow
):
    names = ["$5 to $10", "naïve/odd", "it's"]
    rows = [(text, np.isin(MOODS, label).astype(int).tolist()) for text, label in examples(80, "multi-label")]
    table = spark.createDataFrame(rows, "text string, label array<int>")
    run = train(input=table, label_names=names, validation_fraction=0.3, register="moods", promote="champion")
    assert run.labels == names
    assert json.loads(mlflow.artifacts.load_text(f"runs:/{run.run_id}/metrics.json")) == run.metrics
    assert set(table.select(sparkhf.predict_udf(run.model_uri)("text")).first()[0].scores) == set(names)
    assert not run.promotion.promoted
    assert "registered but not promoted" in run.warnings[0]
    with pytest.raises(UsageError, match="no record of a table"):
        sparkhf.promote("moods")


@pytest.mark.long
def test_model_with_its_own_code_keeps_it_and_its_order_of_labels(spark, train, witness):
    config = json.loads((witness.folder / "config.json").read_text())
    (witness.folder / "config.json").write_text(json.dumps({**config, "id2label": {0: "GOOD", 1: "BAD", 2: "DULL"}}))
    table = spark.createDataFrame(examples(20), "text string, label string")
    run = train(**witness.settings, input=table, validation=table)
    assert run.labels == ["good", "bad", "dull"]
    shutil.move(witness.folder / "witness_model.py", witness.folder / "gone")
    assert sparkhf.evaluate(run.model_uri, input=table, trust_remote_code=True).metrics == pytest.approx(run.metrics)


@pytest.mark.usefixtures("rank_in_this_process")
def test_loss_that_is_not_finite_stops_the_run_and_registers_nothing(spark, train, mlflow, place):
    table = spark.range(40).selectExpr("cast(id AS string) AS text", "id * 1e30 AS label")
    with pytest.raises(UsageError, match=r"loss is not finite \(inf\) at step 1,"):
        train(input=table, validation=table, register="diverged")
    assert not mlflow.search_registered_models(filter_string="name = 'diverged'")
    assert mlflow.last_active_run().info.status == "FAILED"
    assert not list((place / "work").iterdir())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rat": 1}, 'Did you mean "learning_rate"'),
        ({"promote": "champion"}, 'needs "register"'),
        ({"register": "a", "promote": "latest"}, "cannot be an alias"),
        ({"register": "team/model"}, "cannot name a registered model"),
        ({"validation": "./v", "group": "id"}, '"group" is for holding rows out'),
        ({"validation": "./absent"}, "There is no table at"),
        ({"class_weights": "heavy"}, 'Give "balanced", or a weight'),
        ({"class_weights": "{god: 2}"}, 'Did you mean "good"'),
        ({"metric": "pearson"}, 'no metric "pearson" for classification'),
        ({"max_length": 999}, "reads at most"),
        ({"column": ["text"] * 3}, "1 to 2 columns"),
        ({"task": "fill-mask"}, "does not train"),
        ({"required_score": 0.5}, '"required_score" applies only with "promote"'),
        ({"required_score": 60, "metric": "accuracy", "register": "a", "promote": "b"}, "accuracy is at most 1"),
        ({"threshold": "best_f1"}, "only to two-label and multi-label"),
        ({"positive_label": "god"}, 'Did you mean "good"'),
        ({"workers": 2, "batch_size": 2, "gradient_accumulation": 2}, "2 is too few"),
        ({"workers": 2, "launcher": "single"}, "runs one worker"),
        ({"deepspeed": "zero4"}, "zero4 cannot be read"),
        ({"work_dir": "nosuch://bucket/work"}, "cannot write in .*nosuch://"),
        ({"work_dir": "/dev/null/work"}, "cannot write"),
        ({"validation_fraction": 1e-6}, "0 to validate on"),
    ],
)
def test_mistake_is_refused_before_a_run_starts(train, reviews, mlflow, settings, message):
    runs = len(mlflow.search_runs())
    with pytest.raises(UsageError, match=message):
        train(input=reviews, **settings)
    assert len(mlflow.search_runs()) == runs


def test_labels_that_cannot_be_learnt_or_validated_are_refused(spark, train):
    signs = spark.range(40).selectExpr("cast(id AS string) AS text", "id % 2 * 2 - 1 AS label")
    with pytest.raises(UsageError, match=r'the one label "1".*"minus_one"'):
        train(input=signs)
    with pytest.raises(UsageError, match='labels "7", which no training row has'):
        train(input=signs, minus_one="label", validation=signs.selectExpr("text", "7 AS label"))


def test_unity_catalog_name_is_checked_before_anything_is_asked_of_it(train, reviews, mlflow):
    mlflow.set_registry_uri("databricks-uc")
    try:
        with pytest.raises(UsageError, match=r"three parts, catalog\.schema\.model"):
            train(input=reviews, register="moods")
    finally:
        mlflow.set_registry_uri(None)
        os.environ.pop("MLFLOW_REGISTRY_URI", None)  # which MLflow sets, and would go on reading
