"""What `evaluate` gives besides its metrics, and the models that it takes besides those that can be trained."""

import json
from collections import Counter
from dataclasses import asdict

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as theirs

import sparkhf
from sparkhf import UsageError
from tests.helpers.entities import SPANS
from tests.helpers.generating import writer
from tests.helpers.metrics import class_reference, number_reference
from tests.helpers.reference import open_scorer, plain_scores, singles
from tests.helpers.scripted_server import completion, prompt_of, refusal, scripted
from tests.helpers.spark.tables import read, save
from tests.helpers.text_tasks import tagger
from tests.helpers.training import MOODS, examples

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
LABELS = ["escalate", "normal"]
TWO_LABELS = {"num_labels": 2, "id2label": dict(enumerate(LABELS))}


def test_slices_confusion_interval_and_rows(spark, tiny, tickets, ticket_table, tmp_path):
    model = tiny.make(**TWO_LABELS)
    _, teams, texts, true = map(np.array, zip(*tickets, strict=True))
    scores = np.array([[row[name] for name in LABELS] for row in plain_scores(model, singles(texts.tolist()))])
    threshold = float(np.quantile(np.unique(scores[:, 0].round(4)), 0.6)) + 5e-5
    predicted = np.where(scores[:, 0] >= threshold, *LABELS)
    left_out = spark.createDataFrame([(400, "x", "a", None), (401, "x", None, "normal")], ticket_table.schema)
    gold = ticket_table.union(left_out).selectExpr("*", "1 AS Prediction", "map(1, 2) AS `a b`")
    settings = {"threshold": threshold, "positive_label": "escalate", "metric": "recall"}
    report = sparkhf.evaluate(model, input=gold, by="team", rows_output=tmp_path / "judged", **settings)

    def reference(rows):
        expected = class_reference(true[rows], predicted[rows], LABELS, scores[rows], positive="escalate")
        return {**expected, "loss": theirs.log_loss(true[rows], scores[rows])}

    assert report.metrics == pytest.approx(reference(slice(None)), abs=1e-4)
    assert report.slices.keys() == {"billing", "it's", None}
    for team, metrics in report.slices.items():
        assert metrics == pytest.approx({**reference(teams == team), "rows": sum(teams == team)}, abs=1e-4)
    matrix = theirs.confusion_matrix(true, predicted, labels=LABELS)
    assert [[report.confusion[row][column] for column in LABELS] for row in LABELS] == matrix.tolist()
    wilson = stats.binomtest(matrix[0, 0], matrix[0].sum()).proportion_ci(method="wilson")
    assert report.interval == pytest.approx(tuple(wilson))
    assert json.loads(json.dumps(asdict(report)))["slices"]["null"]["rows"] == sum(teams == None)  # noqa: E711

    judged = read(spark, tmp_path / "judged").orderBy("id")
    # These columns, and the record, are a stored format.
    assert judged.columns == [*ticket_table.columns, "input_Prediction", "a b", "true_label", "prediction", "correct"]
    commit = spark.sql(f"DESCRIBE HISTORY delta.`{tmp_path / 'judged'}`").first()
    assert {"format": 1, "job": "evaluate"}.items() <= json.loads(commit.userMetadata)["sparkhf"].items()
    assert [row.correct for row in judged.collect()] == [*(true == predicted).tolist(), None, None]
    assert 'is called "input_Prediction"' in report.warnings[0]


def test_prompt_is_checked_at_an_endpoint_and_each_row_is_paid_for_once(spark, tmp_path):
    rows = examples(30)
    gold = spark.createDataFrame([*((text, label.upper()) for text, label in rows), ("fail", "BAD")], ["text", "label"])

    def answer(body):
        mood = "good" if "good" in prompt_of(body) else "bad"
        return refusal(400) if "fail" in prompt_of(body) else completion(json.dumps({"answer": mood}))

    with scripted(answer) as server:
        report = sparkhf.evaluate("m", endpoint=server.url, input=gold, choices=MOODS, template="Mood? {text}")
    assert Counter(server.prompts).keys() == {f"Mood? {text}" for text, _ in [*rows, ("fail", "")]}
    assert max(count for prompt, count in Counter(server.prompts).items() if "fail" not in prompt) == 1
    predicted = ["good" if "good" in text else "bad" for text, _ in rows]
    assert report.metrics == pytest.approx(class_reference([label for _, label in rows], predicted, MOODS))
    assert (report.metric, report.rows, report.errors, report.confusion["dull"]["dull"]) == ("accuracy", 30, 1, 0)


def test_zero_shot_model_and_a_bootstrap_interval(spark, tiny):
    from transformers import pipeline

    names = ["contradiction", "neutral", "entailment"]
    model = tiny.make(id2label=dict(enumerate(names)), label2id={name: names.index(name) for name in names})
    texts, true = zip(*examples(40), strict=True)
    options = {"hypothesis_template": "it is {}"}
    results = pipeline("zero-shot-classification", str(model), device="cpu")(list(texts), MOODS, **options)
    scores = np.array([[result["scores"][result["labels"].index(name)] for name in MOODS] for result in results])
    gold = spark.createDataFrame(examples(40), ["text", "label"])
    report = sparkhf.evaluate(model, input=gold, labels=MOODS, metric="loss", **options)
    expected = class_reference(true, np.take(MOODS, scores.argmax(axis=1)), MOODS, scores)
    assert report.metrics == pytest.approx({**expected, "loss": theirs.log_loss(true, scores)}, abs=1e-4)
    losses = -np.log(scores[range(40), list(map(MOODS.index, true))])
    theirs_interval = stats.bootstrap((losses,), np.mean, method="percentile", random_state=0).confidence_interval
    assert report.interval == pytest.approx(tuple(theirs_interval), abs=0.1 * np.ptp(theirs_interval))


@pytest.mark.long
def test_language_model_by_choices_by_labels_and_by_its_replies(spark, tiny, tmp_path):
    rows = examples(20)
    gold = spark.createDataFrame(rows, ["text", "label"])
    model = writer(tiny, "llama")
    written = [result["text"] for result in open_scorer(model, choices=MOODS).score(singles(text for text, _ in rows))]
    expected = class_reference([label for _, label in rows], written, MOODS)
    assert sparkhf.evaluate(model, input=gold, choices=MOODS).metrics == pytest.approx(expected)

    with scripted(lambda _: completion("Good.")) as server:
        replies = sparkhf.evaluate("m", endpoint=server.url, input=gold, rows_output=tmp_path / "replies")
        zero_shot = sparkhf.evaluate("m", endpoint=server.url, input=gold, labels=MOODS)
    share = [label for _, label in rows].count("good") / 20
    assert replies.metrics == pytest.approx({"exact_match": share, "f1": share})
    assert read(spark, tmp_path / "replies").where("correct").count() == 20 * share
    assert (zero_shot.score, zero_shot.metrics["loss"], zero_shot.metrics["roc_auc"]) == (share, None, None)


@pytest.mark.long
def test_slices_and_rows_of_regression_multi_label_and_entities(spark, tiny, tmp_path):
    model = tiny.make(num_labels=1, problem_type="regression")
    rows = [
        (text, value, number % 2 == 0) for number, (text, value) in enumerate(dict(examples(60, "regression")).items())
    ]
    report = sparkhf.evaluate(model, input=spark.createDataFrame(rows, ["text", "label", "even"]), by="even")
    for even in (True, False):
        texts, true = zip(*(row[:2] for row in rows if row[2] == even), strict=True)
        expected = number_reference(true, [scores["LABEL_0"] for scores in plain_scores(model, singles(texts))])
        assert {name: report.slices[even][name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert report.interval[0] < report.metrics["rmse"] < report.interval[1]

    sets = spark.createDataFrame(examples(40, "multi-label"), "text string, label array<string>")
    model = tiny.make(id2label=dict(enumerate(MOODS)), problem_type="multi_label_classification")
    report = sparkhf.evaluate(model, input=sets, rows_output=tmp_path / "judged")
    assert read(spark, tmp_path / "judged").where("correct").count() == 40 * report.metrics["accuracy"]

    texts = [text for text, _ in examples(6)]
    found = [result["entities"] for result in open_scorer(tagger(tiny)).score(singles(texts))]
    spans = [[(each["start"], each["end"], each["label"]) for each in entities] for entities in found]
    rows = [
        (text, row_spans[number % 2 :], number % 2)
        for number, (text, row_spans) in enumerate(zip(texts, spans, strict=True))
    ]
    gold = spark.createDataFrame(rows, f"text string, label {SPANS}, odd int")
    report = sparkhf.evaluate(tagger(tiny), input=gold, by="odd", rows_output=tmp_path / "judged")
    assert report.slices[0]["f1"] == 1 > report.slices[1]["precision"]
    assert {(row.odd, row.correct) for row in read(spark, tmp_path / "judged").collect()} == {(0, True), (1, False)}


@pytest.mark.long
def test_interval_from_a_sample_of_many_rows_is_as_wide_as_that_of_all(tiny, ticket_table, monkeypatch):
    whole = sparkhf.evaluate(tiny.make(**TWO_LABELS), input=ticket_table, metric="loss")
    monkeypatch.setattr("sparkhf.spark.labels.interval.MAX_RESAMPLED_UNITS", 150)
    sampled = sparkhf.evaluate(tiny.make(**TWO_LABELS), input=ticket_table, metric="loss")
    assert sampled.interval != whole.interval
    assert sampled.interval == pytest.approx(whole.interval, abs=0.2 * np.ptp(whole.interval))


def test_mistakes_are_refused_before_a_row_is_scored(spark, ticket_table, tmp_path, monkeypatch):
    monkeypatch.setattr("sparkhf.spark.labels.slices.MAX_SLICES", 10)
    save(spark.range(1), tmp_path / "theirs")
    mistakes = {
        'Did you mean "team"': {"by": "teem"},
        "over 10 values": {"by": "id"},
        "sparkhf did not write": {"rows_output": tmp_path / "theirs"},
        'no metric "roc_auc"': {"metric": "roc_auc"},
        'Did you mean "escalate"': {"positive_label": "escalated"},
    }
    with scripted() as server:
        for message, settings in mistakes.items():
            with pytest.raises(UsageError, match=message):
                sparkhf.evaluate("m", endpoint=server.url, choices=LABELS, input=ticket_table, **settings)
    assert server.requests == []
