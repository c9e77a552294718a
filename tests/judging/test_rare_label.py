"""Training and promoting a classifier for a label that few rows have."""

import numpy as np
import pytest
from sklearn import metrics as theirs

import sparkhf
from tests.helpers.metrics import class_reference
from tests.helpers.reference import plain_scores, singles
from tests.helpers.training import base_model

pytestmark = [pytest.mark.usefixtures("rank_in_this_process"), pytest.mark.filterwarnings("ignore::UserWarning")]
LABELS = ["escalate", "normal"]


@pytest.fixture
def train(tiny, mlflow, ticket_table, tmp_path):
    def call(**settings):
        tables = {"input": ticket_table, "validation": ticket_table, "work_dir": tmp_path}
        return sparkhf.train(base_model(tiny), **{**tables, "epochs": 2, "learning_rate": 2e-3, **settings})

    return call


def test_model_that_never_escalates_is_exposed_and_one_with_a_threshold_is_promoted(
    train, mlflow, tickets, ticket_table, caplog
):
    job = {"register": "escalations", "promote": "champion", "required_score": 0.3}
    blind = train(epochs=1, learning_rate=1e-4, register="escalations")
    assert blind.positive_label == "normal" and blind.metrics["f1"] > 0.9 and blind.metrics["recall/escalate"] == 0
    assert 'are about "normal", which is the label of the majority' in blind.warnings[0]
    assert 'The trained model gives the one label "normal" to every row' in blind.warnings[1]
    assert any('for "normal": f1 0.9' in message for message in caplog.messages)
    refused = sparkhf.promote(
        "escalations", validation=ticket_table, metric="f1", positive_label="escalate", required_score=0.3
    )
    assert (refused.promoted, refused.holder, refused.score) == (False, None, 0)
    assert 'its f1 of "escalate" is 0, and "required_score" asks for at least 0.3' in refused.warnings[-1]

    run = train(positive_label="escalate", threshold="best_f1", **job)
    pipeline = mlflow.transformers.load_model(run.model_uri)
    true = [label for *_, label in tickets]
    scores = np.array(
        [[row[name] for name in LABELS] for row in plain_scores(pipeline, singles(row[2] for row in tickets))]
    )
    predicted = np.where(scores[:, 0] >= run.threshold, *LABELS)
    expected = class_reference(true, predicted, LABELS, scores, positive="escalate")
    assert run.metrics == pytest.approx({**expected, "loss": theirs.log_loss(true, scores)}, abs=1e-4)
    precisions, recalls, _ = theirs.precision_recall_curve(true, scores[:, 0], pos_label="escalate")
    assert run.metrics["f1"] == pytest.approx(np.nanmax(2 * precisions * recalls / (precisions + recalls + 1e-12)))
    assert run.threshold < 0.5 and (run.promotion.promoted, run.promotion.metric) == (True, "f1")

    logged = mlflow.get_run(run.run_id)
    epochs = [point.value for point in mlflow.MlflowClient().get_metric_history(run.run_id, "validation_f1")]
    assert max(epochs) == pytest.approx(run.metrics["f1"])
    assert logged.data.tags["sparkhf.positive_label"] == "escalate"
    assert mlflow.artifacts.load_image(f"{logged.info.artifact_uri}/precision_recall.png").size > (300, 300)
    udf = sparkhf.predict_udf("models:/escalations@champion")
    assert [row[0] for row in ticket_table.select(udf("text").label).collect()] == predicted.tolist()


@pytest.mark.long
def test_wanted_recall_a_precision_out_of_reach_and_a_ceiling(train, ticket_table, tmp_path):
    numbered = ticket_table.selectExpr("text", "cast(label = 'normal' AS int) AS label")
    rows = {"input": numbered, "validation": numbered, "label_names": LABELS}
    run = train(
        **rows, positive_label=0, threshold={"recall": 0.85}, metric="precision", register="goals", promote="best"
    )
    assert run.positive_label == "escalate" and 0.85 <= run.metrics["recall"] < 1
    report = sparkhf.evaluate(run.model_uri, input=ticket_table)
    assert (report.positive_label, report.metrics) == ("escalate", pytest.approx(run.metrics))
    by_number = sparkhf.evaluate(
        run.model_uri, input=numbered, label_names=LABELS, positive_label=1, threshold=1 - run.threshold
    )
    assert (by_number.positive_label, by_number.confusion) == ("normal", report.confusion)

    flags = sparkhf.evaluate(run.model_uri, input=ticket_table.selectExpr("text", "label = 'escalate' AS label"))
    assert flags.confusion == report.confusion and '"true as escalate"' in flags.warnings[0]

    # The champion is measured on the challenger's positive label, and with its own threshold.
    twice = ticket_table.selectExpr("text", "explode(array(label, 'normal')) AS label")
    strict = train(
        validation=twice, positive_label="escalate", threshold="precision=0.9", register="goals", promote="best"
    )
    assert any('No threshold gives "escalate" a precision of 0.9' in warning for warning in strict.warnings)
    assert strict.promotion.holder_score == pytest.approx(sparkhf.evaluate(run.model_uri, input=twice).metrics["f1"])

    capped = train(epochs=1, register="goals", promote="other", required_score=0.01)
    assert not capped.promotion.promoted and "ceiling for the loss" in capped.warnings[0]
    assert "asks for at most 0.01" in capped.warnings[-1]
    assert sparkhf.promote("goals", alias="other", validation=ticket_table, required_score=0.9).promoted
