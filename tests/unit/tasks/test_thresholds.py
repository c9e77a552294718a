"""The threshold of a two-label model, and how two models' results are told apart."""

import numpy as np
import pytest

from sparkhf import UsageError
from sparkhf.models.files import edit_json
from sparkhf.tasks.differences import compare_answers, compare_labels
from tests.helpers.reference import open_scorer, plain_scores, singles, spec_of
from tests.helpers.remote import ask
from tests.helpers.scripted_server import completion, scripted
from tests.helpers.training import examples

TWO_LABELS = {"num_labels": 2, "id2label": {0: "escalate", 1: "normal"}}
ROWS = singles(text for text, _ in examples(41))


@pytest.fixture(scope="module")
def probabilities(tiny):
    """Returns the plain pipeline's probability of "escalate" for each row."""
    return np.array([scores["escalate"] for scores in plain_scores(tiny.make(**TWO_LABELS), ROWS)])


def between(probabilities, rows_above):
    return float(np.sort(probabilities)[-rows_above - 1 :][:2].mean())


def escalated(model, **options):
    return [result["label"] == "escalate" for result in open_scorer(model, **options).score(ROWS)]


def test_row_gets_the_positive_label_from_the_threshold_on(tiny, probabilities):
    model = tiny.make(**TWO_LABELS)
    threshold = between(probabilities, 7)
    results = open_scorer(model, threshold=threshold, positive_label="ESCALATE", top_k=1).score(ROWS)
    for result, probability in zip(results, probabilities, strict=True):
        expected = {"escalate": probability} if probability >= threshold else {"normal": 1 - probability}
        assert {result["label"]: result["score"]} == result["scores"] == pytest.approx(expected, abs=1e-4)
    # By default the threshold is on the second label.
    assert escalated(model, threshold=1 - threshold) == (probabilities >= threshold).tolist()


def test_saved_threshold_applies_until_it_is_overridden_and_spelling_it_out_scores_nothing_again(
    tiny, tmp_path, probabilities
):
    saved, other = between(probabilities, 5), between(probabilities, 30)
    model = tiny.copy(tmp_path / "model", **TWO_LABELS)
    # These names are a stored format.
    edit_json(model / "config.json", sparkhf_threshold=saved, sparkhf_positive_label="escalate")
    assert (sum(escalated(model)), sum(escalated(model, threshold=other))) == (5, 30)
    fingerprint = spec_of(model).fingerprint
    assert spec_of(model, threshold=saved, positive_label="escalate").fingerprint == fingerprint
    assert spec_of(model, threshold=saved, positive_label="normal").fingerprint != fingerprint
    assert spec_of(model, threshold=other).fingerprint != fingerprint
    with pytest.raises(UsageError, match='"positive_label" applies only with "threshold"'):
        spec_of(model, positive_label="normal")


def test_close_calls_are_those_near_the_threshold(tiny):
    task = open_scorer(tiny.make(**TWO_LABELS), threshold=0.1, positive_label="escalate").task
    logits = [np.log([[0.1, 0.9]]) + 3, np.log([[0.5, 0.5]])]
    assert task.margins(list(task.prepare(ROWS[:2])), logits) == pytest.approx([0, np.log(9)], abs=1e-6)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({}, {"threshold": 0.3}, "only to two-label and multi-label models, and this one has 3"),
        (TWO_LABELS, {"threshold": 0.3, "positive_label": "escalated"}, 'Did you mean "escalate"'),
        (TWO_LABELS, {"threshold": 0.3, "positive_label": 1}, '"positive_label" is "1", which is not a label'),
        ({"problem_type": "multi_label_classification"}, {"positive_label": "LABEL_1"}, "not apply to a multi-label"),
    ],
)
def test_threshold_that_does_not_suit_the_model_is_refused(tiny, config, options, message):
    with pytest.raises(UsageError, match=message):
        spec_of(tiny.make(**config), **options)


def test_threshold_of_zero_shot_labels_in_the_worker_and_at_an_endpoint(tiny):
    entailment = {
        "model": tiny.make(id2label={0: "contradiction", 1: "neutral", 2: "entailment"}),
        "labels": ["good", "bad"],
    }
    scores = np.array([result["scores"]["bad"] for result in open_scorer(**entailment).score(ROWS)])
    results = open_scorer(**entailment, threshold=between(scores, 3)).score(ROWS)
    assert [result["label"] for result in results].count("bad") == 3

    listed = [{"token": token, "logprob": np.log(share)} for token, share in (("good", 0.8), ("bad", 0.2))]
    with scripted(
        lambda _: completion("good", logprobs={"content": [{**listed[0], "top_logprobs": listed}]})
    ) as server:
        (result,) = ask(server.url, ["a"], labels=["good", "bad"], threshold=0.15)
    assert (result["label"], result["score"]) == ("bad", pytest.approx(0.2))
    with scripted(lambda _: completion("good")) as server:
        assert '"threshold" needs' in ask(server.url, ["a"], labels=["good", "bad"], threshold=0.15)[0]["error"]


def test_answers_are_the_same_whatever_their_scores():
    entity = {"start": 0, "end": 2, "label": "PER", "score": 0.9}
    first = {"entities": [entity, {**entity, "start": 1}], "truncated": False}
    assert compare_answers(first, {"entities": [{**each, "score": 0.5} for each in first["entities"]]}) == (True, 0)
    assert compare_answers(first, {"entities": [entity]}) == (False, pytest.approx(1 / 3))
    assert compare_answers({"text": "a b c d"}, {"text": "a b c e"}) == (False, 0.25)
    spam = {"label": "Spam", "scores": {"Spam": 0.9, "Ham": 0.1}}
    assert compare_labels(spam, {"text": "spam"}, (False, True)) == (True, 0)
    assert compare_labels(spam, {"label": "ham", "scores": {"spam": 0.4, "ham": 0.6}}, (False, False)) == (False, 0.5)
