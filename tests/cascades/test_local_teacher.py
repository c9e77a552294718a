"""A cascade whose teacher runs in the workers. Its student is trained already, and is only certified."""

import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

import sparkhf
from sparkhf import RunStopped, UsageError
from sparkhf.settings.model import ModelSettings
from sparkhf.spark.udf import worker
from sparkhf.spark.udf.predict import deploy_model
from tests.helpers.cascades import assert_as_plain, imitate, make_texts, plain_cascade
from tests.helpers.reference import plain_scores, singles
from tests.helpers.spark.tables import read

TEXTS = make_texts(400)
TRUSTED = {"trust_remote_code": True}


def as_table(spark, texts):
    return spark.createDataFrame(list(enumerate(texts)), "id long, body string").coalesce(2)


def collect_results(rows):
    return [row.prediction.asDict() for row in sorted(rows.collect(), key=lambda row: row.id)]


@pytest.fixture(scope="module")
def made(spark, mlflow, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cascade")
    witness = tiny.witness(folder / "teacher")
    student = imitate(tiny.make(), folder / "student")
    settings = {
        **witness.settings,
        "input": as_table(spark, [*TEXTS, None]),
        "column": "body",
        "student": student,
        "epochs": 0,
        "rows": 300,
        "work_dir": folder / "work",
    }
    run = sparkhf.distill(**settings, register="local-cascade")
    expected = plain_cascade(tiny.make(), student, run.threshold, TEXTS)
    teacher_labels = [next(iter(scores)) for scores in plain_scores(tiny.make(), singles(TEXTS))]
    labelled = witness.numbers_seen()
    return SimpleNamespace(**locals())


@pytest.fixture
def witness(made):
    """Returns the teacher, with an empty diary."""
    (made.witness.folder / "diary.jsonl").write_text("")
    return made.witness


def deferred_numbers(made):
    return [number for number, (who, _) in enumerate(made.expected) if who == "teacher"]


def test_teacher_is_paid_once_for_each_drawn_text_and_the_bound_is_exact(spark, made):
    run = made.run
    assert len(set(made.labelled)) == len(made.labelled) == run.paid_rows < run.calibration_rows == 300
    assert (run.model_uri, run.training_rows, run.warnings[1:]) == ("models:/local-cascade/1", 0, [])
    lower_bound = binomtest(round(300 * run.agreement), 300, alternative="greater").proportion_ci().low
    assert run.agreement_bound == pytest.approx(lower_bound) and run.agreement_bound >= 0.95 > run.student_agreement
    labels = [next(iter(scores)) for _, scores in made.expected]
    assert np.mean(np.array(labels) == made.teacher_labels) >= 0.95
    assert run.student_share == pytest.approx(1 - len(deferred_numbers(made)) / 400, abs=0.08)
    true_shares = {label: count / 400 for label, count in Counter(made.teacher_labels).items()}
    assert {label: run.label_shares[label] for label in true_shares} == pytest.approx(true_shares, abs=0.08)
    assert read(spark, run.teacher_labels).columns == ["input_hash", "prediction", "prediction_key"]


def test_mlflow_run_has_the_curve_the_label_shares_and_the_forecast(mlflow, made):
    run = made.run
    metrics = mlflow.get_run(run.run_id).data.metrics
    assert metrics["student_share"] == run.student_share
    assert metrics["label_share/LABEL_0"] == run.label_shares["LABEL_0"]
    assert metrics["expected_speedup"] == run.expected_speedup > 0
    tokens = {model: cost["tokens"] for model, cost in run.expected_cost.items()}
    assert tokens["cascade"] == pytest.approx((1 - run.student_share) * tokens["teacher"], abs=1) and tokens["cascade"]
    assert mlflow.artifacts.load_dict(f"runs:/{run.run_id}/agreement.json")["curve"] == run.curve
    assert (run.curve[-1]["student_share"], run.curve[-1]["agreement"]) == (1, pytest.approx(run.student_agreement))
    assert "agreement.png" in [each.path for each in mlflow.MlflowClient().list_artifacts(run.run_id)]


def test_udf_and_sql_send_the_teacher_only_what_the_student_is_unsure_of(spark, made, witness):
    udf = sparkhf.predict_udf(made.run.model_uri, **TRUSTED)
    table = as_table(spark, [*TEXTS, None])
    *results, of_null = collect_results(table.withColumn("prediction", udf("body")))
    assert_as_plain(results, made.expected)
    assert of_null == dict.fromkeys(["label", "score", "scores", "answered_by", "truncated", "error"])
    assert witness.numbers_seen() == deferred_numbers(made)
    spark.udf.register("cascade", udf)
    in_sql = spark.sql("SELECT id, cascade(body) AS prediction FROM {table} WHERE id < 60", table=table)
    assert_as_plain(collect_results(in_sql), made.expected[:60])


def test_job_audits_rows_by_hash_and_changes_no_result(spark, made, witness, tmp_path):
    # One text, on which the student is right, is a third of the rows.
    repeated = next(
        number
        for number, (who, scores) in enumerate(made.expected)
        if who == "student" and next(iter(scores)) == made.teacher_labels[number]
    )
    numbers = [*range(400), *[repeated] * 200]
    table = as_table(spark, [TEXTS[number] for number in numbers])
    job = {"input": table, "output": tmp_path / "out", "key": "id", "run_log": tmp_path / "log", **TRUSTED}
    summary = sparkhf.score_table(made.run.model_uri, audit=0.25, **job)
    assert_as_plain(collect_results(read(spark, tmp_path / "out")), [made.expected[number] for number in numbers])

    deferred = deferred_numbers(made)
    seen = witness.numbers_seen()
    audited = set(seen) - set(deferred)
    assert len(seen) == len(deferred) + len(audited) and summary.scored == 400
    assert summary.student_share == 1 - len(deferred) / 600
    assert summary.audited - (len(audited) - 1) in (50, 51)
    assert summary.audited == pytest.approx(0.25 * (600 - len(deferred)), rel=0.2)
    wrong = sum(next(iter(made.expected[number][1])) != made.teacher_labels[number] for number in audited)
    assert summary.audit_agreement == pytest.approx(1 - summary.student_share * wrong / summary.audited) and wrong
    assert summary.warnings == []
    for runs in (sparkhf.history(tmp_path / "out"), read(spark, tmp_path / "log")):
        (row,) = runs.select("student_share", "audited", "audit_agreement").collect()
        assert row == (summary.student_share, summary.audited, summary.audit_agreement)

    again = sparkhf.score_table(made.run.model_uri, audit=1, **job)
    assert (again.scored, again.audited, again.student_share, witness.numbers_seen()) == (0, 0, None, seen)


def test_evaluate_measures_the_cascade(spark, made):
    rows = spark.createDataFrame(list(zip(TEXTS, made.teacher_labels, strict=True)), "body string, label string")
    labels = np.array([next(iter(scores)) for _, scores in made.expected])
    report = sparkhf.evaluate(made.run.model_uri, input=rows, **TRUSTED)
    assert report.metrics["accuracy"] == np.mean(labels == made.teacher_labels) < 1


def test_mlflows_own_loader_serves_it(mlflow, made):
    results = mlflow.pyfunc.load_model(made.run.model_uri).predict(pd.DataFrame({"body": TEXTS[:60]}))
    results["scores"] = results["scores"].map(json.loads)
    assert_as_plain(results.to_dict("records"), made.expected[:60])


def test_worker_keeps_both_models_however_large(spark, made, witness, monkeypatch):
    monkeypatch.setattr(worker, "MAX_LOADED_MODEL_BYTES", 1)
    monkeypatch.setattr(worker, "_loaded", type(worker._loaded)())
    monkeypatch.setattr(worker, "set_up_process", lambda threads: None)
    predictor = deploy_model(spark, ModelSettings(model=made.run.model_uri, **TRUSTED), {}).predictor
    sure_text = TEXTS[next(number for number in range(400) if number not in deferred_numbers(made))]
    list(predictor.predict([pd.Series([sure_text])]))
    assert not witness.entries("load")
    list(predictor.predict([pd.Series(TEXTS[:60])]))
    scorers = {model.scorer for model in worker._loaded.values()}
    list(predictor.predict([pd.Series(TEXTS[:60])]))
    assert len(scorers) == 2 and {model.scorer for model in worker._loaded.values()} == scorers


def test_student_that_cannot_be_certified_is_not_registered(mlflow, tiny, made, witness, tmp_path):
    contrary = imitate(tiny.make(), tmp_path / "contrary", noise=1000)
    with pytest.raises(RunStopped, match="cannot be certified for any row at an agreement of 95%"):
        sparkhf.distill(**{**made.settings, "student": contrary}, register="never")
    assert witness.numbers_seen() == [] and not mlflow.search_registered_models(filter_string="name = 'never'")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precision": "int8"}, 'proven for the precision "exact"'),
        ({"threshold": 0.3}, 'its own "threshold"'),
        ({"api_key": "k"}, 'teacher, .*: "api_key" applies only with'),
        ({"max_tokens_to_spend": 5}, '"max_tokens_to_spend" applies only with'),
        ({"launcher": "single"}, "scores in Spark's own tasks"),
    ],
)
def test_job_refuses_what_does_not_suit_the_cascade(spark, made, tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        sparkhf.score_table(
            made.run.model_uri, input=as_table(spark, TEXTS), output=tmp_path / "o", **TRUSTED, **settings
        )


def test_audit_is_refused_for_another_model(spark, tiny, tmp_path):
    with pytest.raises(UsageError, match='"audit" is for a cascade'):
        sparkhf.score_table(tiny.make(), input=as_table(spark, TEXTS), column="body", output=tmp_path / "o", audit=0.1)


def test_mistakes_are_refused_before_the_teacher_is_paid(tiny, made, witness, tmp_path):
    trained = {"epochs": 1, "rows": 400}
    for changes, message in [
        ({"rows": 200, "agreement": 0.99}, "at least 299 rows"),
        ({"per_label": ["LABEL_9"]}, 'names "LABEL_9"'),
        ({"column": "text"}, 'Column "text" is not in'),
        ({"student": tiny.make(num_labels=2)}, "The student: .* choose one of the teacher's labels"),
        ({**trained, "student": tmp_path / "absent"}, "The student: There is no folder"),
        ({**trained, "student_settings": {"dropout": 2}}, 'The student: The setting "dropout"'),
        ({"register": "a/b"}, "cannot name a registered model"),
        ({"max_length": 20, "teacher_labels": made.run.teacher_labels}, "labels of another teacher"),
        ({"model": made.run.model_uri}, "is a cascade"),
        ({"model": tiny.make(problem_type="multi_label_classification")}, "any number of labels"),
        ({"model": tiny.make(num_labels=1)}, "must choose among labels"),
        ({"model": tiny.make("bert", "AutoModel")}, "must choose among labels"),
    ]:
        with pytest.raises(UsageError, match=message):
            sparkhf.distill(**{**made.settings, **changes})
    assert witness.numbers_seen() == []


@pytest.mark.long
def test_per_label_names_a_rare_label_and_then_holds_for_the_others(made, witness):
    counts = {label: round(300 * share) for label, share in made.run.label_shares.items()}
    rare = min(counts, key=counts.get)
    with pytest.raises(RunStopped, match=f'at least 59 calibration rows. Of the 300, "{rare}" has {counts[rare]}'):
        sparkhf.distill(**made.settings, per_label=True)
    common = max(counts, key=counts.get)
    run = sparkhf.distill(**made.settings, per_label=common)
    assert list(run.label_bounds) == [common] and run.label_bounds[common] >= 0.95
    assert run.paid_rows == 0 and run.expected_speedup and witness.numbers_seen() == []


@pytest.mark.long
def test_cascade_is_certified_again_at_another_precision_on_fresh_rows(spark, made, witness):
    settings = {**made.settings, "student": made.run.model_uri, "calibration_seed": 1, "precision": "bf16"}
    run = sparkhf.distill(**settings, agreement=0.9)
    assert run.student_share > made.run.student_share and run.paid_rows > 0
    assert not [warning for warning in run.warnings if "students have now been tested" in warning]
    output = made.folder / "in-bf16"
    summary = sparkhf.score_table(run.model_uri, input=made.settings["input"], output=output, audit=1, **TRUSTED)
    assert summary.precision == "bf16" and summary.audit_agreement >= 0.9
