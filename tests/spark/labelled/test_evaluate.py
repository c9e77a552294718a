"""Metrics, held against scikit-learn and SciPy on the plain pipeline's predictions."""

import logging

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as theirs

import sparkhf
from sparkhf import UsageError
from sparkhf.spark.io.columns import column_or_none
from sparkhf.spark.io.tables import Input
from sparkhf.spark.labels.ranks import with_rank
from tests.helpers.metrics import class_reference, label_set_reference, number_reference
from tests.helpers.reference import plain_scores, singles
from tests.helpers.training import MOODS, examples

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
NAMED = {"id2label": dict(enumerate(MOODS)), "initializer_range": 0.6}


def test_ranks_in_spark_with_many_ties(spark):
    rows = spark.range(3000).selectExpr("cast(if(id % 3 = 0, 7, hash(id) % 400) AS double) AS x")
    values, ranks = zip(*with_rank(rows, "x", "rank").collect(), strict=True)
    assert list(ranks) == stats.rankdata(values).tolist()


def plain(model, rows):
    """Returns the plain pipeline's scores, as an array of rows by sorted labels."""
    return np.array([[scores[name] for name in sorted(scores)] for scores in plain_scores(model, singles(rows))])


def test_classes_given_as_numbers_with_rows_that_are_left_out(spark, tiny):
    model = tiny.make(**NAMED)
    (texts, true) = zip(*examples(60), strict=True)
    cells = [(text, MOODS.index(label)) for text, label in zip(texts, true, strict=True)]
    rows = spark.createDataFrame([*cells, ("a", -1), ("a", None), (None, 1)], "sentence string, y int")
    result = sparkhf.evaluate(model, input=rows, column="sentence", label="y", metric="macro_f1")
    scores = plain(model, texts)
    assert len(set(scores.argmax(axis=1))) > 1
    expected = class_reference(true, np.take(MOODS, scores.argmax(axis=1)), MOODS, scores)
    assert result.metrics == pytest.approx({**expected, "loss": theirs.log_loss(true, scores)}, abs=1e-4)
    assert (result.rows, result.unlabelled, result.errors) == (60, 2, 1)
    assert '"0 as bad", "1 as dull", "2 as good"' in result.warnings[1]
    assert result.score == result.metrics["macro_f1"]


def test_nested_name_is_found_or_not_without_a_stack_trace_in_the_log(spark, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("DataFrameQueryContextLogger"), "propagate", True)
    source = Input(
        spark.sql("SELECT struct('a' AS Text) AS `a.b`, array(struct(1 AS x)) AS c, map('k', 1) AS m"), "rows"
    )
    assert [name for name in ("`a.b`.text", "c.x", "m.k", "A.B") if column_or_none(source, name) is None] == []
    assert [
        name
        for name in ("prediction.text", "c.y", "`a.b`.text.z", "c..x", "`c")
        if column_or_none(source, name) is not None
    ] == []
    assert caplog.messages == []


def test_multi_label(spark, tiny):
    model = tiny.make(**NAMED, problem_type="multi_label_classification")
    rows = examples(60, "multi-label")
    result = sparkhf.evaluate(
        model, input=spark.createDataFrame(rows, "text string, label array<string>"), threshold=0.3
    )
    scores = plain(model, [text for text, _ in rows])
    true = np.array([np.isin(MOODS, label) for _, label in rows])
    expected = {**label_set_reference(true, scores, 0.3), "loss": theirs.log_loss(true.ravel(), scores.ravel())}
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
    ("label", "settings", "message"),
    [
        ("'spam'", {}, r"labels \(\"spam\"\) are not the model's"),
        ("3", {}, "label_names"),
        ("-1", {}, "1 are unlabelled"),
        ("array('bad')", {}, "does not suit classification"),
        ("1", {"metric": "mathews"}, 'Did you mean "matthews"'),
        ("1", {"threshold": "best_f1"}, "Only `train` chooses a threshold"),
        ("1", {"label": "lable"}, 'Did you mean "label"'),
        ("1", {"task": "fill-mask"}, "does not train or evaluate"),
    ],
)
def test_mistakes(spark, tiny, label, settings, message):
    with pytest.raises(UsageError, match=message):
        sparkhf.evaluate(tiny.make(**NAMED), input=spark.sql(f"SELECT 'a' AS text, {label} AS label"), **settings)
