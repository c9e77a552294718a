"""A student is trained on the labels of a language model at an endpoint, which then answers what it is unsure of."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import sparkhf
from sparkhf import RunStopped
from sparkhf.spark.launchers import LAUNCHERS
from tests.helpers.cascades import answer_with_mood, make_moody_texts, mood_of
from tests.helpers.scripted_server import completion, refusal, scripted
from tests.helpers.spark.tables import read
from tests.helpers.training import MOODS, base_model, launch_in_this_process

KEY = "sk-never-to-be-stored"
TEXTS = make_moody_texts(6000)
NEW_TEXTS = TEXTS[:300]


def as_table(spark, texts):
    """Returns the texts cut into a subject and a body, which the teacher's template joins again."""
    rows = [(number, *text.split(" ", 1)) for number, text in enumerate(texts)]
    return spark.createDataFrame(rows, "id long, subject string, body string").coalesce(2)


@pytest.fixture(scope="module")
def made(spark, mlflow, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("endpoint")
    with scripted(answer_with_mood) as server, pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(LAUNCHERS, "single", launch_in_this_process)
        settings = {
            "model": "large",
            "endpoint": server.url,
            "api_key": KEY,
            "max_concurrency": 4,
            "choices": MOODS,
            "template": "Text: {subject} {body}\n\nWhich mood?",
            "input": as_table(spark, TEXTS[300:]),
            "student": base_model(tiny),
            "rows": 600,
            "epochs": 8,
            "learning_rate": 3e-3,
            "workers": 1,
            "work_dir": folder,
        }
        run = sparkhf.distill(**settings, register="endpoint-cascade")
        yield SimpleNamespace(run=run, settings=settings, server=server, prompts=server.prompts, folder=folder)


@pytest.fixture
def server(made):
    made.server.requests.clear()
    made.server.answer = answer_with_mood
    return made.server


def prompt_for(text):
    return f"Text: {text}\n\nWhich mood?"


def test_student_learns_what_can_be_learned_within_the_rows_that_may_be_paid_for(made):
    run = made.run
    assert len(set(made.prompts)) == len(made.prompts) == run.paid_rows <= 600
    assert (run.training_rows, run.calibration_rows) == (300, 300)
    assert 0.65 < run.student_share < 0.9 and run.student_agreement < 0.9 < 0.95 <= run.agreement_bound
    assert run.expected_cost["teacher"]["tokens"] == 15_000_000


def test_key_is_stored_nowhere(mlflow, made):
    store = Path(mlflow.get_tracking_uri().removeprefix("sqlite:///"))
    files = [store, *store.parent.glob("artifacts/**/*"), *made.folder.rglob("*")]
    assert any(file.name == "cascade.json" for file in files)
    assert [file for file in files if file.is_file() and KEY.encode() in file.read_bytes()] == []


def test_job_pays_only_for_deferred_rows_and_its_audit_warns_of_drift(spark, made, server, tmp_path):
    job = {"output": tmp_path / "out", "key": "id", "api_key": "another-key", "audit": 0.5}
    summary = sparkhf.score_table(made.run.model_uri, input=as_table(spark, NEW_TEXTS[:200]), **job)
    results = [row.prediction for row in read(spark, tmp_path / "out").orderBy("id").collect()]
    deferred = {text for text, result in zip(NEW_TEXTS, results, strict=False) if result.answered_by == "teacher"}
    assert len(server.prompts) == len(deferred) + summary.audited and {*map(prompt_for, deferred)} < {*server.prompts}
    assert (server.keys, summary.input_tokens) == ({"Bearer another-key"}, 10 * len(server.prompts))
    assert sum(result.text == mood_of(text) for text, result in zip(NEW_TEXTS, results, strict=False)) >= 190
    assert (summary.scored, summary.warnings) == (200, [])

    server.answer = lambda body: completion("dull")
    summary = sparkhf.score_table(made.run.model_uri, input=as_table(spark, NEW_TEXTS), **job)
    (warning,) = (each for each in summary.warnings if "promises 95%" in each)
    assert summary.scored == 100 and summary.audit_agreement < 0.75
    assert warning in sparkhf.history(tmp_path / "out").collect()[-1].warnings


def test_udf_follows_the_endpoint_to_another_address(spark, made, server):
    with scripted(answer_with_mood) as moved:
        udf = sparkhf.predict_udf(made.run.model_uri, endpoint=moved.url)
        results = as_table(spark, NEW_TEXTS).select(udf().text, udf().answered_by).collect()
    assert len(moved.prompts) == sum(who == "teacher" for _, who in results) > 0 and not server.prompts
    assert moved.most_in_flight <= 4


@pytest.mark.long
def test_second_student_pays_for_nothing_and_is_told_of_the_shared_rows(tiny, made, server):
    run = sparkhf.distill(**{**made.settings, "student": base_model(tiny, "electra")})
    assert (run.paid_rows, server.prompts, run.label_shares) == (0, [], made.run.label_shares)
    assert any("2 students have now been tested on these calibration rows" in each for each in run.warnings)


@pytest.mark.long
def test_active_learning_pays_for_unsure_rows_whatever_the_calibration_rows(
    mlflow, made, server, tmp_path, monkeypatch
):
    settings = {**made.settings, "rows": 800, "calibration_rows": 200, "teacher_labels": tmp_path / "labels"}
    # Any difference in the labels' shares would count as a shift, which is to be expected of chosen rows.
    monkeypatch.setattr("sparkhf.spark.jobs.infer.label_shares.FAR_SHIFT", 0)
    run = sparkhf.distill(**settings)
    assert not [warning for warning in run.warnings if "shifted" in warning]
    prompts = server.prompts
    assert len(set(prompts)) == len(prompts) == run.paid_rows <= 800 and run.training_rows == 600
    names_no_mood = [set(prompt.split()).isdisjoint(MOODS) for prompt in prompts]
    assert np.mean(names_no_mood[:400]) < 0.35 and np.mean(names_no_mood[-250:]) > 0.6
    (first_student,) = mlflow.search_runs(filter_string=f"tags.mlflow.parentRunId = '{run.run_id}'")["status"]
    assert first_student == "FINISHED"

    server.requests.clear()
    again = sparkhf.distill(**{**settings, "rows": 700, "calibration_rows": 100})
    assert (again.paid_rows, server.prompts, again.training_rows) == (0, [], 600)


@pytest.mark.long
def test_more_rows_pay_only_for_the_new_ones_and_errors_are_named(made, server):
    server.answer = lambda body: refusal(400) if len(server.requests) in (30, 60) else answer_with_mood(body)
    run = sparkhf.distill(**{**made.settings, "rows": 800, "max_concurrency": 1, "active_learning": False})
    assert 150 < run.paid_rows <= 202 and {*server.prompts}.isdisjoint(made.prompts)
    assert any("could not label 2 of the 400 rows to calibrate on" in each for each in run.warnings)


@pytest.mark.long
def test_stopped_job_keeps_what_both_models_have_answered(spark, made, server, tmp_path):
    job = {"input": as_table(spark, NEW_TEXTS), "output": tmp_path / "out", "key": "id"}
    with pytest.raises(RunStopped, match="max_tokens_to_spend"):
        sparkhf.score_table(made.run.model_uri, max_tokens_to_spend=500, **job)
    paid_first = len(server.prompts)
    summary = sparkhf.score_table(made.run.model_uri, audit=1, **job)
    assert paid_first > 0 and summary.scored < 100 and summary.errors == 0
    assert sorted(server.prompts) == sorted(map(prompt_for, NEW_TEXTS))


@pytest.mark.long
def test_evaluate_and_mlflows_own_loader_reach_the_endpoint(spark, mlflow, made, server):
    rows = pd.DataFrame(
        [(*text.split(" ", 1), mood_of(text)) for text in NEW_TEXTS], columns=["subject", "body", "label"]
    )
    results = mlflow.pyfunc.load_model(made.run.model_uri).predict(rows[["subject", "body"]])
    assert len(server.prompts) == (results["answered_by"] == "teacher").sum() > 0
    report = sparkhf.evaluate(made.run.model_uri, input=spark.createDataFrame(rows))
    assert report.metrics["accuracy"] == (results["text"] == rows["label"]).mean() > 0.95


@pytest.mark.long
def test_dry_run_estimates_the_tokens_of_the_deferred_rows_only(spark, made, server, tmp_path):
    summary = sparkhf.score_table(made.run.model_uri, input=as_table(spark, TEXTS), output=tmp_path / "o", dry_run=True)
    assert 0 < len(server.prompts) < summary.scored / 2
    assert summary.estimated_input_tokens == round(10 * len(server.prompts) * len(TEXTS) / summary.scored)
