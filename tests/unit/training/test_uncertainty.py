"""Thresholds, intervals and the paired test, held against scikit-learn and SciPy."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as theirs

from sparkhf import UsageError
from sparkhf.settings.base import parse_settings
from sparkhf.settings.training import TrainSettings
from sparkhf.tasks.objectives.baseline import baseline_warnings, majority_warnings
from sparkhf.tasks.objectives.classification import Classes, LabelSets
from sparkhf.tasks.objectives.curves import SortedScores
from sparkhf.tasks.objectives.numbers import Numbers
from sparkhf.tasks.objectives.uncertainty import bootstrap_interval, paired_test, wilson_interval
from tests.helpers.metrics import class_reference, label_set_reference, number_reference
from tests.helpers.training import MOODS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
SCORED_ROWS = st.lists(st.tuples(st.integers(1, 19), st.booleans()), min_size=1, max_size=25)


@given(SCORED_ROWS.filter(lambda rows: any(row[1] for row in rows)), st.sampled_from([0.3, 0.5, 0.9, 1.0]))
def test_chosen_threshold_is_the_best_on_scikit_learns_curve(rows, wanted):
    scores, has_label = np.array([score / 20 for score, _ in rows]), np.array([label for _, label in rows])
    precisions, recalls = (values[:-1] for values in theirs.precision_recall_curve(has_label, scores)[:2])
    curve = SortedScores(scores, has_label).curve()

    def reached(goal):
        return theirs.precision_recall_fscore_support(
            has_label, scores >= curve.choose_threshold(goal), average="binary"
        )

    assert reached("best_f1")[2] == pytest.approx(np.nanmax(2 * precisions * recalls / (precisions + recalls)))
    precision, recall, *_ = reached({"recall": wanted})
    assert recall >= wanted and precision == pytest.approx(precisions[recalls >= wanted].max())
    precision, recall, *_ = reached({"precision": wanted})
    reachable = min(wanted, precisions.max())
    assert precision >= reachable and recall == pytest.approx(recalls[precisions >= reachable].max())


@pytest.mark.parametrize(
    ("given_value", "goal"),
    [
        ("0.25", 0.25),
        ("best_f1", "best_f1"),
        *((text, {"recall": 0.9}) for text in ("recall=0.9", "{recall: 0.9}", '{"recall": 0.9}', {"recall": "0.9"})),
        *(
            (text, None)
            for text in (0, 1, 90, "best", "{f1: 0.5}", {"recall": 0.9, "precision": 0.9}, "recall=90", "nan")
        ),
    ],
)
def test_threshold_of_training_is_a_number_or_a_goal(given_value, goal):
    values = {"model": "m", "input": "t", "threshold": given_value}
    if goal is None:
        with pytest.raises(UsageError, match='Give a number between 0 and 1, "best_f1"'):
            parse_settings(TrainSettings, values)
    else:
        assert parse_settings(TrainSettings, values).threshold == goal


@given(st.integers(0, 40), st.integers(0, 40))
def test_wilsons_interval_equals_scipys(successes, failures):
    trials = successes + failures
    expected = tuple(stats.binomtest(successes, trials).proportion_ci(method="wilson")) if trials else None
    assert wilson_interval(successes, trials) == pytest.approx(expected)


def results_and_reference(problem, random, rows=40):
    """Returns an objective, random results with their labels, and a function for the metrics of some of the rows."""
    scores = random.dirichlet([1, 1, 1], rows)
    if problem == "regression":
        true = random.randint(5, size=rows).astype(float)
        results = [{"score": score} for score in scores[:, 0]]
        return Numbers(), results, true, lambda at: number_reference(true[at], scores[at, 0])
    names = np.array(MOODS)
    results = [
        {"label": names[row.argmax()], "labels": list(names[row >= 0.5]), "scores": list(zip(MOODS, row, strict=True))}
        for row in scores
    ]
    if problem == "multi-label":
        hot = random.rand(rows, 3) < 0.4
        return (
            LabelSets(MOODS),
            results,
            [list(names[row]) for row in hot],
            lambda at: label_set_reference(hot[at], scores[at]),
        )
    true = random.choice(MOODS, rows)
    return (
        Classes(MOODS),
        results,
        true,
        lambda at: class_reference(true[at], names[scores[at].argmax(1)], MOODS, scores[at]),
    )


@pytest.mark.parametrize("problem", ["classification", "multi-label", "regression"])
def test_weighted_metric_is_the_metric_of_the_repeated_rows(problem):
    random = np.random.RandomState(0)
    objective, results, labels, reference = results_and_reference(problem, random)
    weights = random.randint(3, size=len(results))
    expected = reference(np.arange(len(results)).repeat(weights))
    assert {*expected, "loss"} == set(objective.metric_names(MOODS))
    for metric, value in expected.items():
        records = [objective.record(metric, result, label) for result, label in zip(results, labels, strict=True)]
        assert objective.weighted_metric(metric, records)(weights.astype(float)) == pytest.approx(value), metric


def mean_of(values):
    return lambda weights: float(np.average(values, weights=weights))


def test_bootstrap_agrees_with_scipys_and_claims_nothing_of_equal_rows():
    values = np.random.RandomState(0).exponential(size=200)
    expected = stats.bootstrap((values,), np.mean, method="percentile", random_state=0).confidence_interval
    assert bootstrap_interval(mean_of(values), 200) == pytest.approx(tuple(expected), abs=0.015)
    assert bootstrap_interval(mean_of(np.ones(5)), 5) is None


@pytest.mark.parametrize(("only_first", "only_second"), [(0, 0), (0, 4), (0, 7), (1, 7), (10, 22), (15, 12)])
def test_paired_test_of_accuracy_is_mcnemars(only_first, only_second):
    rows = [(1, 0)] * only_first + [(0, 1)] * only_second + [(1, 1), (0, 0)] * 30
    test = paired_test(mean_of(np.array(rows).T.ravel()), len(rows))
    exact = stats.binomtest(only_first, only_first + only_second).pvalue if only_first + only_second else 1
    assert test.difference == pytest.approx((only_second - only_first) / len(rows))
    assert test.p_value == pytest.approx(exact, abs=0.025) and (test.p_value < 0.05) == (exact < 0.05)


def test_model_that_never_says_the_rare_label_is_warned_of():
    never = Counter({("normal", "normal"): 92, ("escalate", "normal"): 8})
    assert 'gives the one label "normal" to every row' in baseline_warnings(never, "It")[0]
    assert "no better than the commonest label" in baseline_warnings({**never, ("normal", "escalate"): 1}, "It")[0]
    assert baseline_warnings({**never, ("escalate", "escalate"): 1}, "It") == []
    eager = {("normal", "normal"): 72, ("normal", "escalate"): 20, ("escalate", "escalate"): 8}
    assert baseline_warnings(eager, "It", "escalate") == [] != baseline_warnings(eager, "It", "normal")
    guessing = {**eager, ("escalate", "escalate"): 3, ("escalate", "normal"): 5}
    assert "no better than the commonest label" in baseline_warnings(guessing, "It", "escalate")[0]
    assert "would have an f1 of 0.96" in majority_warnings("normal", {"normal": 92, "escalate": 8})[0]
    assert majority_warnings("escalate", {"normal": 92, "escalate": 8}) == []
