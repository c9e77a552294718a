"""The promise holds as often as it says, on simulated rows whose true agreement is known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from sparkhf import UsageError
from sparkhf.engine.cascade.certification import NO_CONFIDENCE, Promise, Trials, certify
from sparkhf.settings.base import parse_settings
from sparkhf.settings.distilling import DistillSettings
from sparkhf.spark.jobs.distill.budget import plan_budget
from sparkhf.spark.jobs.infer.cascade_counts import CascadeCounts

CALIBRATIONS = 1000
# 50 may break the promise. More than 72 would happen by chance once in a thousand such tests.
MAX_BROKEN = 72


def make_table(rows=20_000, skew=0.0, rare_share=0.0):
    """Returns trials for distinct texts, and how often each occurs. The student is overconfident on a rare label."""
    random = np.random.RandomState(0)
    confidences = 1 - 0.7 * random.beta(0.6, 2.5, rows)
    is_rare = random.random(rows) < rare_share
    is_wrong = random.random(rows) < np.where(is_rare, np.sqrt(1 - confidences), 1 - confidences)
    weights = np.arange(1.0, rows + 1) ** -skew
    return Trials(np.where(is_rare, "rare", "common"), confidences, is_wrong), weights / weights.sum()


def draw(table, weights, rows, seed):
    drawn = np.random.RandomState(seed).choice(len(table), rows, p=weights)
    return Trials(table.teacher_labels[drawn], table.confidences[drawn], table.is_wrong[drawn])


def true_agreement(table, weights, threshold, label=None):
    counted = weights * (True if label is None else table.teacher_labels == label)
    return 1 - counted[table.is_wrong & (table.confidences >= threshold)].sum() / counted.sum()


@pytest.mark.parametrize(
    ("agreement", "rows", "skew"), [(0.95, 1500, 0), (0.99, 299, 0), (0.9, 400, 0), (0.95, 800, 0.6)]
)
def test_at_most_72_of_1000_calibrations_break_the_promise(agreement, rows, skew):
    table, weights = make_table(skew=skew)
    points = [certify(draw(table, weights, rows, seed), Promise(agreement, 0.95)) for seed in range(CALIBRATIONS)]
    certified = list(filter(None, points))
    truths = np.array([true_agreement(table, weights, point.threshold) for point in certified])
    bounds = np.array([point.agreement_bound for point in certified])
    assert len(certified) > 950 and (bounds >= agreement).all()
    # The lower limit shows that the test is not needlessly strict.
    assert 15 <= (truths < agreement).sum() <= (truths < bounds).sum() <= MAX_BROKEN


def test_per_label_keeps_a_rare_label_that_vanishes_inside_the_overall_promise():
    table, weights = make_table(rare_share=0.08)
    broken = {(): 0, ("common", "rare"): 0}
    for seed in range(CALIBRATIONS):
        trials = draw(table, weights, 1500, seed)
        for labels in broken:
            point = certify(trials, Promise(0.95, 0.95, labels))
            worst = min(true_agreement(table, weights, point.threshold, label) for label in ("common", "rare"))
            broken[labels] += worst < 0.95
    assert broken[()] > 900 and broken["common", "rare"] <= MAX_BROKEN


@given(st.integers(1, 3000), st.sampled_from([0.8, 0.95, 0.99]), st.sampled_from([0.9, 0.95, 0.999]))
def test_allowed_disagreements_are_those_of_scipys_exact_test(rows, agreement, confidence):
    promise = Promise(agreement, confidence)
    allowed = promise.max_disagreeing(rows)

    def passes(count):
        return binomtest(count, rows, 1 - agreement, alternative="less").pvalue <= 1 - confidence

    assert (allowed < 0 or passes(allowed)) and not passes(allowed + 1)
    assert (allowed >= 0) == (rows >= promise.min_rows)


def trials_of(confidences, is_wrong):
    return Trials(np.full(len(confidences), "a"), np.array(confidences, float), np.array(is_wrong))


def test_bound_is_clopper_pearsons_and_counts_all_rows():
    trials = trials_of([0.9] * 60 + [0.4] * 40, [True] * 3 + [False] * 57 + [True] * 40)
    point = trials.measure(0.5, 0.95)
    assert (point.student_share, point.agreement) == (0.6, 0.97)
    assert point.agreement_bound == pytest.approx(binomtest(97, 100, alternative="greater").proportion_ci().low)
    curve = trials.trace_curve(0.95)
    assert [(each.student_share, each.agreement) for each in curve] == [(0.6, 0.97), (1, 0.57)]


def test_99_percent_takes_299_rows_that_all_agree():
    promise = Promise(0.99, 0.95)
    assert certify(trials_of([0.9] * 298, [False] * 298), promise) is None
    assert certify(trials_of([0.9] * 299, [False] * 299), promise).student_share == 1


def test_student_that_is_surest_where_it_is_wrong_gets_no_row():
    assert certify(trials_of([0.999] * 20 + [0.9] * 180, [True] * 20 + [False] * 180), Promise(0.95, 0.95)) is None
    assert certify(trials_of([1.0] * 20 + [0.9] * 180, [True] * 20 + [False] * 180), Promise(0.95, 0.95)) is None


def test_row_that_the_student_cannot_score_goes_to_the_teacher_at_every_threshold():
    point = certify(trials_of([NO_CONFIDENCE] * 50 + [0.4] * 150, [True] * 50 + [False] * 150), Promise(0.95, 0.95))
    assert (point.student_share, point.agreement) == (0.75, 1)


def test_student_that_is_never_wrong_still_defers_below_the_confidences_that_were_seen():
    point = certify(trials_of([0.8] * 50 + [0.99] * 150, [False] * 200), Promise(0.95, 0.95))
    assert point.student_share == 1 and 0.79 < point.threshold <= 0.8


def budget_of(labels=(), **values):
    settings = parse_settings(DistillSettings, {"model": "a/b", "input": "t", **values})
    budget = plan_budget(settings, Promise(settings.agreement, settings.confidence, labels))
    return budget.training_rows, budget.calibration_rows


def test_rows_are_divided_between_training_and_calibration():
    assert budget_of() == (1500, 1500)
    assert budget_of(rows=500, agreement=0.99) == (201, 299)
    assert budget_of(rows=100_000) == (94_588, 5412)
    assert budget_of("ab", rows=100_000) == (50_000, 50_000)
    assert budget_of("abc", rows=500) == (146, 354)
    assert budget_of(calibration_rows=1000) == (2000, 1000)
    assert budget_of(rows=59, epochs=0, student="c/d") == (0, 59)


@pytest.mark.parametrize(
    ("labels", "values", "message"),
    [
        ((), {"rows": 300, "agreement": 0.99}, 'at least 299 rows to calibrate on.* "rows" must be 319 or more'),
        ((), {"rows": 58, "epochs": 0, "student": "c/d"}, '"rows" must be 59 or more'),
        ("abc", {"rows": 190}, "each of 3 label.* at least 177 rows"),
        ((), {"calibration_rows": 58}, 'at least 59 rows to calibrate on, and "calibration_rows" is 58'),
        ((), {"calibration_rows": 2990}, '"rows" must be 3,010 or more'),
        ((), {"agreement": 0.99999}, "200,000 is the limit"),
        ((), {"agreement": 95}, "Give a share, such as 0.95"),
        ((), {"epochs": 0}, '"student" must name a trained classifier'),
        ((), {"epochs": 0, "student": "c/d", "workers": 2}, '"workers" does not apply'),
        ((), {"student_settings": {"droput": 0}}, 'Did you mean "dropout"'),
        ((), {"student_settings": {"epochs": 2}}, "is a setting of distill itself"),
        ((), {"max_tokens_to_spend": 5}, 'applies only with "endpoint"'),
    ],
)
def test_settings_that_cannot_work_are_refused(labels, values, message):
    with pytest.raises(UsageError, match=message):
        budget_of(labels, **values)


def count_drift_warnings(disagreement):
    """Returns how many of 1,000 audits of 200 rows warn, if the student answers 80% of the rows."""
    audits = np.random.RandomState(0).binomial(200, disagreement / 0.8, 1000).tolist()
    return sum(bool(CascadeCounts(25_000, 20_000, 200, wrong).drift_warnings("topic", 0.95)) for wrong in audits)


def test_audit_warns_of_drift_and_not_of_chance():
    assert count_drift_warnings(0.05) <= 20
    assert count_drift_warnings(0.14) > 980
    assert CascadeCounts(1000, 800, 100, 5).agreement == pytest.approx(0.96)
