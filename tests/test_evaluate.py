"""Metrics, held against scikit-learn and SciPy on the plain pipeline's predictions."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as theirs

import sparkhf
from sparkhf import UsageError
from sparkhf.spark.labels import Labels
from sparkhf.spark.measure import match_labels
from sparkhf.spark.ranking import with_rank
from sparkhf.tasks.objectives import OBJECTIVES
from tests.reference import plain_scores, singles
from tests.training import MOODS, examples

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
NAMED = {"id2label": dict(enumerate(MOODS)), "initializer_range": 0.6}


def class_reference(true, predicted, names):
    each = theirs.f1_score(true, predicted, labels=names, average=None, zero_division=0)
    return {
        "accuracy": theirs.accuracy_score(true, predicted),
        "macro_f1": theirs.f1_score(true, predicted, average="macro"),
        "matthews": theirs.matthews_corrcoef(true, predicted),
        **({"f1": each[1]} if len(names) == 2 else {}),
        **{f"f1/{name}": score for name, score in zip(names, each, strict=True)},
    }


def label_set_reference(true, predicted):
    each = theirs.f1_score(true, predicted, average=None, zero_division=0)
    return {
        "accuracy": theirs.accuracy_score(true, predicted),
        **{f"{how}_f1": theirs.f1_score(true, predicted, average=how, zero_division=0) for how in ("macro", "micro")},
        **{f"f1/{name}": score for name, score in zip(MOODS, each, strict=True)},
    }


def number_reference(true, predicted):
    correlations = {"pearson": stats.pearsonr(true, predicted)[0], "spearman": stats.spearmanr(true, predicted)[0]}
    return {
        **{name: None if np.isnan(value) else value for name, value in correlations.items()},
        "rmse": theirs.mean_squared_error(true, predicted) ** 0.5,
        "mae": theirs.mean_absolute_error(true, predicted),
    }


def measured_by_ranks(problem, names, logits, labels):
    objective = OBJECTIVES[problem](names)
    return objective.measure(Counter(objective.outcomes(np.array(logits), labels)), len(labels))


@given(st.integers(2, 3), st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=1, max_size=20))
def test_class_metrics(classes, pairs):
    names, (true, predicted) = MOODS[:classes], np.array(pairs).T % classes
    found = measured_by_ranks("classification", names, np.eye(classes)[predicted], [names[n] for n in true])
    assert found == pytest.approx(class_reference(np.take(names, true), np.take(names, predicted), names))


@given(st.lists(st.lists(st.booleans(), min_size=6, max_size=6), min_size=1, max_size=12))
def test_multi_label_metrics(cells):
    true, predicted = np.hsplit(np.array(cells), 2)
    found = measured_by_ranks("multi-label", MOODS, predicted - 0.5, [np.compress(row, MOODS).tolist() for row in true])
    assert found == pytest.approx(label_set_reference(true, predicted))


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-3, 3)), min_size=2, max_size=12))
def test_regression_metrics(pairs):
    true, predicted = np.array(pairs, float).T
    found = measured_by_ranks("regression", ["x"], predicted[:, None], true.tolist())
    assert found == pytest.approx(number_reference(true, predicted), abs=1e-9)


def test_ranks_in_spark_with_many_ties(spark):
    rows = spark.range(3000).selectExpr("cast(if(id % 3 = 0, 7, hash(id) % 400) AS double) AS x")
    values, ranks = zip(*with_rank(rows, "x", "rank").collect(), strict=True)
    assert list(ranks) == stats.rankdata(values).tolist()


def plain(model, rows):
    return np.array([[scores[name] for name in sorted(scores)] for scores in plain_scores(model, singles(rows))])


def test_classes_given_as_numbers_with_rows_that_are_left_out(spark, tiny):
    model, (texts, true) = tiny.make(**NAMED), zip(*examples(60), strict=True)
    cells = [(text, MOODS.index(label)) for text, label in zip(texts, true, strict=True)]
    rows = spark.createDataFrame([*cells, ("a", -1), ("a", None), (None, 1)], "sentence string, y int")
    result = sparkhf.evaluate(model, input=rows, column="sentence", label="y", metric="macro_f1")
    scores = plain(model, texts)
    assert len(set(scores.argmax(axis=1))) > 1
    expected = class_reference(true, np.take(MOODS, scores.argmax(axis=1)), MOODS)
    assert result.metrics == pytest.approx({**expected, "loss": theirs.log_loss(true, scores)}, abs=1e-4)
    assert (result.rows, result.unlabelled, result.errors) == (60, 2, 1)
    assert '"0 as bad", "1 as dull", "2 as good"' in result.warnings[-1]
    assert result.score == result.metrics["macro_f1"]


def test_multi_label(spark, tiny):
    model, rows = tiny.make(**NAMED, problem_type="multi_label_classification"), examples(60, "multi-label")
    result = sparkhf.evaluate(
        model, input=spark.createDataFrame(rows, "text string, label array<string>"), threshold=0.3
    )
    scores, true = plain(model, [text for text, _ in rows]), np.array([np.isin(MOODS, label) for _, label in rows])
    expected = {**label_set_reference(true, scores >= 0.3), "loss": theirs.log_loss(true.ravel(), scores.ravel())}
    assert result.metrics == pytest.approx(expected, abs=1e-4)


def test_regression_on_whole_numbers_and_on_a_constant(spark, tiny):
    model = tiny.make(num_labels=1, problem_type="regression")
    rows = list({text: int(value) for text, value in examples(60, "regression")}.items())
    table = spark.createDataFrame(rows, "text string, label int")
    expected = number_reference([label for _, label in rows], plain(model, [text for text, _ in rows])[:, 0])
    expected["loss"] = expected["rmse"] ** 2
    assert sparkhf.evaluate(model, input=table).metrics == pytest.approx(expected, abs=1e-4)
    assert sparkhf.evaluate(model, input=table.where("label = 1")).metrics["pearson"] is None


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


@pytest.mark.parametrize(
    ("label", "settings", "message"),
    [
        ("'spam'", {}, r"labels \(\"spam\"\) are not the model's"),
        ("3", {}, "label_names"),
        ("-1", {}, "1 are unlabelled"),
        ("array('bad')", {}, "does not suit classification"),
        ("1", {"metric": "mathews"}, 'Did you mean "matthews"'),
        ("1", {"label": "lable"}, 'Did you mean "label"'),
        ("1", {"task": "feature-extraction"}, "does not train or evaluate"),
    ],
)
def test_mistakes(spark, tiny, label, settings, message):
    with pytest.raises(UsageError, match=message):
        sparkhf.evaluate(tiny.make(**NAMED), input=spark.sql(f"SELECT 'a' AS text, {label} AS label"), **settings)
