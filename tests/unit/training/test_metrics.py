"""Metrics, held against scikit-learn, SciPy, seqeval and SQuAD's definition."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from seqeval import metrics as seqeval

from sparkhf import UsageError
from sparkhf.settings.training import LabelSettings
from sparkhf.spark.labels.matching import match_labels
from sparkhf.spark.labels.readers.base import LabelReader, Labels
from sparkhf.tasks.base import softmax
from sparkhf.tasks.inputs.tags import entity_spans
from sparkhf.tasks.objectives.answers import Answers
from sparkhf.tasks.objectives.base import ValidationTotals
from sparkhf.tasks.objectives.classification import OBJECTIVES
from sparkhf.tasks.objectives.entities import Entities
from sparkhf.tasks.objectives.metrics import entity_metrics, improvement
from sparkhf.tuning.search import Trial
from tests.helpers.metrics import class_reference, label_set_reference, number_reference
from tests.helpers.training import MOODS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
TAGS = st.sampled_from(["O", "O", "B-a", "I-a", "B-b", "I-b", "E-b", "S-b"])


def measured_by_ranks(problem, names, logits, labels, positive=None):
    """Returns the metrics as the ranks compute them in training, from logits in two batches."""
    objective = OBJECTIVES[problem](names)
    if positive:
        objective.set_positive_label(positive)
    logits = torch.tensor(logits, dtype=torch.float64)
    parts = [part for part in (slice(0, 3), slice(3, None)) if labels[part]]
    totals = sum((objective.validate(None, [], logits[part], labels[part]) for part in parts), ValidationTotals())
    return objective.validation_metrics(totals, len(labels))


LOGITS = st.lists(st.sampled_from([-2.0, -0.3, 0.7, 3.0]), min_size=3, max_size=3)


@given(
    st.integers(2, 3),
    st.lists(st.tuples(st.integers(0, 2), LOGITS), min_size=1, max_size=20),
    st.sampled_from([None, "bad"]),
)
def test_class_metrics(classes, rows, positive):
    names = MOODS[:classes]
    true = [names[label % classes] for label, _ in rows]
    logits = np.array([row[:classes] for _, row in rows])
    expected = class_reference(true, np.take(names, logits.argmax(axis=1)), names, softmax(logits), positive)
    assert measured_by_ranks("classification", names, logits, true, positive) == pytest.approx(expected)


@given(st.lists(st.tuples(st.lists(st.booleans(), min_size=3, max_size=3), LOGITS), min_size=1, max_size=12))
def test_multi_label_metrics(rows):
    true, logits = map(np.array, zip(*rows, strict=True))
    found = measured_by_ranks("multi-label", MOODS, logits, [np.compress(row, MOODS).tolist() for row in true])
    assert found == pytest.approx(label_set_reference(true, special.expit(logits)))


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-3, 3)), min_size=2, max_size=12))
def test_regression_metrics(pairs):
    true, predicted = np.array(pairs, float).T
    found = measured_by_ranks("regression", ["x"], predicted[:, None], true.tolist())
    assert found == pytest.approx(number_reference(true, predicted), abs=1e-9)


@pytest.mark.parametrize(
    ("table", "model", "expected"),
    [
        ({"yes": 0, "no": 1}, ["NO", "YES"], ["YES", "NO"]),
        ({"1": 1, "2": 2}, ["2", "1"], ["1", "2"]),
        ({"0": 0, "1": 1}, ["NEGATIVE", "POSITIVE"], ["NEGATIVE", "POSITIVE"]),
        ({"bad": 0, "good": 1}, ["1", "0"], ["0", "1"]),
        ({"false": 0, "true": 1}, ["LABEL_0", "LABEL_1"], ["LABEL_0", "LABEL_1"]),
        ({"new": 0, "good": 1}, ["good", "bad"], ["new", "good"]),
    ],
)
def test_labels_are_matched_by_name_before_number(table, model, expected):
    assert list(match_labels(Labels("", None, "", numbers=table), list(table), model).values()) == expected


def as_label(tags):
    """Returns the label of a sentence with these tags, whose words have one letter each."""
    spans = [{"start": 2 * first, "end": 2 * last + 1, "label": name} for first, last, name in entity_spans(tags)]
    return {"spans": spans, "words": list(range(0, 2 * len(tags) + 1, 2))}


@given(st.lists(st.lists(st.tuples(TAGS, TAGS), min_size=1, max_size=8), min_size=1, max_size=5))
def test_entity_metrics_equal_seqevals(sentences):
    true, found = ([[pair[side] for pair in sentence] for sentence in sentences] for side in (0, 1))
    outcomes = Counter()
    for right, given_tags in zip(true, found, strict=True):
        outcomes.update(Entities([]).row_outcomes({"entities": as_label(given_tags)["spans"]}, as_label(right)))
    measured = entity_metrics(outcomes, [])
    for name in ("f1", "precision", "recall"):
        assert measured[name] == pytest.approx(getattr(seqeval, f"{name}_score")(true, found, zero_division=0))


@pytest.mark.parametrize(
    ("answer", "right", "exact_match", "f1"),
    [
        ("The Cat's  hat.", ["a cats hat"], 1, 1),
        ("1,000 cats cats", ["theatre", "1000 cats"], 0, 0.8),
        ("theatre", ["atre"], 0, 0),
        ("", ["cat"], 0, 0),
        ("the", [], 1, 1),
    ],
)
def test_answer_metrics_follow_squads_definition(answer, right, exact_match, f1):
    outcomes = Answers().row_outcomes({"answer": answer}, [{"text": text} for text in right])
    assert (outcomes["exact_match"], outcomes["f1"]) == (exact_match, pytest.approx(f1))


def test_objective_says_which_way_its_metric_improves():
    class Distances(Answers):
        lower_is_better = ("edit_distance",)

    assert improvement("edit_distance", new=1, old=3) == 2
    assert improvement("exact_match", new=1, old=3) == -2


@pytest.mark.parametrize("label", ["spam", "and/or", "loss"])
def test_metric_of_one_label_improves_the_same_way_as_its_family(label):
    assert improvement(f"mae/{label}", new=1, old=3) == 2
    assert improvement(f"f1/{label}", new=1, old=3) == -2
    assert Trial(0, {}, scores=[3, 1, 2], metric=f"mae/{label}").best_score == 1
    assert Trial(0, {}, scores=[1, 3, 2], metric=f"mae/{label}").cost(epochs=2) == 1
    assert Trial(0, {}, scores=[1, 3, 2], metric=f"f1/{label}").cost(epochs=2) == -3


def test_no_task_has_turned_a_usual_score_into_an_error():
    scores = [
        "accuracy",
        "f1",
        "macro_f1",
        "micro_f1",
        "matthews",
        "precision",
        "recall",
        "exact_match",
        "pearson",
        "spearman",
        "bleu",
    ]
    assert [score for score in scores if improvement(score, new=3, old=1) < 0] == []


def test_labels_without_classes_must_name_the_models_outputs_in_order():
    class Reader(LabelReader):
        def read(self, rows, settings, description):
            return Labels("shares", None, names=settings.label_names)

    reader = Reader(SimpleNamespace(labels=["ham", "spam"]))
    reader.check_model_labels(reader.read(None, LabelSettings(label_names=["ham", "spam"]), ""), "champion")
    with pytest.raises(
        UsageError, match=r'champion has the outputs "ham", "spam", and the labels are for "spam", "ham".*"label_names"'
    ):
        reader.check_model_labels(reader.read(None, LabelSettings(label_names=["spam", "ham"]), ""), "champion")
