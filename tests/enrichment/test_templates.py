"""A template gives every task on text what a column with the filled text would, wherever a model runs."""

import random

import pandas as pd
import pytest

import sparkhf
from sparkhf import UsageError
from sparkhf.spark.io.cells import input_cells
from sparkhf.spark.io.tables import Input
from sparkhf.tasks.base import Columns
from tests.helpers.entities import SPANS, encoder
from tests.helpers.reference import assert_same_scores, open_scorer, plain_scores, singles
from tests.helpers.spark.tables import read, save
from tests.helpers.text_tasks import NLI, reader, tagger
from tests.helpers.training import base_model, examples

TEMPLATE = "{subject}\n{body} {stars}"
TICKETS = [(0, "a film", "it was good", 4), (1, None, "{subject} is bad", 1), (2, "dull", None, None), (3, *[None] * 3)]
FILLED = ["a film\nit was good 4", "\n{subject} is bad 1", "dull\n ", None]
QUICK = {"epochs": 1, "precision": "fp32", "validation_fraction": 0.3}


@pytest.fixture
def tickets(spark):
    return spark.createDataFrame(TICKETS, "id int, subject string, body string, stars int").coalesce(1)


def assert_classified(results, model):
    assert_same_scores([result.asDict() for result in results[:3]], plain_scores(model, singles(FILLED[:3])))
    assert set(results[3]) == {None}


def test_udf_job_and_stage_classify_the_filled_text(spark, tiny, tickets, tmp_path):
    udf = sparkhf.predict_udf(tiny.make(), template=TEMPLATE)
    for column in (udf(), udf("stars", "body", "subject"), udf(tickets.subject, tickets.body, tickets.stars)):
        assert_classified([row[0] for row in tickets.select(column).collect()], tiny.make())
    spark.udf.register("mood_of_ticket", udf)
    in_sql = tickets.selectExpr("mood_of_ticket(subject, body, string(stars))")
    assert_classified([row[0] for row in in_sql.collect()], tiny.make())
    staged = sparkhf.Transformer(tiny.make(), template=TEMPLATE).transform(tickets)
    assert_classified([row.prediction for row in staged.collect()], tiny.make())

    job = {"model": tiny.make(), "input": save(tickets, tmp_path / "in"), "output": tmp_path / "out", "key": "id"}
    sparkhf.score_table(**job, template=TEMPLATE)
    assert_classified([row.prediction for row in read(spark, job["output"]).orderBy("id").collect()], tiny.make())
    # The text of the row without a subject stays the same.
    assert sparkhf.score_table(**job, template="{subject}\n{body} {stars}{subject}").scored == 2
    with pytest.raises(UsageError, match=r'Column "subjct" is not in .* Did you mean "subject"'):
        sparkhf.score_table(**job, template="{subjct} {body}")


def test_other_tasks_read_the_filled_text_and_pairs_have_it_second(tiny, tickets):
    cases = [
        (tagger(tiny), {"redact": True}, "", []),
        (tiny.make("bert", "AutoModel"), {}, "", []),
        (tiny.make(id2label=NLI), {"labels": ["good", "bad"]}, "", []),
        (tiny.make("bert", "AutoModelForMaskedLM"), {}, " [MASK]", []),
        (reader(tiny), {}, "", ["question"]),
        (tiny.make(num_labels=1), {"task": "text-ranking"}, "", ["question"]),
    ]
    rows = tickets.where("id < 3").selectExpr("*", "'the plot' AS question")
    for model, settings, ending, first_columns in cases:
        udf = sparkhf.predict_udf(model, template=TEMPLATE + ending, **settings)
        got = [row[0].asDict(recursive=True) for row in rows.select(udf(*first_columns)).collect()]
        first_cells = ["the plot"] * len(first_columns)
        expected = open_scorer(model, **settings).score([(*first_cells, text + ending) for text in FILLED[:3]])
        for ours, theirs in zip(got, expected, strict=True):
            assert ours["error"] is None
            assert flattened({name: ours[name] for name in theirs}) == pytest.approx(flattened(theirs), abs=1e-4)


def flattened(value):
    """Returns the numbers and texts in a result, in an order that a map's own does not decide."""
    if isinstance(value, dict):
        return flattened([value[name] for name in sorted(value)])
    is_sequence = hasattr(value, "__iter__") and not isinstance(value, str)
    return [each for item in value for each in flattened(item)] if is_sequence else [value]


def test_sql_and_python_fill_a_template_alike(spark):
    chance = random.Random(0)
    values = [None, "", "é😀", "{a}", "%s $1 \\1", "x"]
    rows = [tuple(chance.choices(values, k=3)) for _ in range(60)]
    source = Input(spark.createDataFrame(rows, "a string, b string, `c d` string").coalesce(1), "the table")
    for text in ("{a}", "{b}{a}{b}", '{"k": "{c d}"} {} %s \\ é {a}'):
        columns = Columns().with_template(text)
        names = columns.usual[0]
        filled = source.rows.select(*input_cells(source, names, columns)).collect()
        expected = [columns.template.fill([row[source.rows.columns.index(name)] for name in names]) for row in rows]
        assert [tuple(cell if cell is None else bytes(cell) for cell in row) for row in filled] == expected


def test_two_columns_get_a_warning_unless_the_model_is_for_pairs(tiny, tickets, tmp_path, caplog):
    job = {"input": tickets, "output": tmp_path / "out", "column": ["subject", "body"], "dry_run": True}
    (warning,) = sparkhf.score_table(tiny.make(), **job).warnings
    assert 'give a "template"' in warning
    caplog.clear()
    sparkhf.predict_udf(tiny.make())("body")
    sparkhf.predict_udf(tiny.make(id2label=NLI))("subject", "body")
    sparkhf.predict_udf(tiny.copy(tmp_path / "bert-base-MRPC"))("subject", "body")
    assert caplog.messages == []
    sparkhf.predict_udf(tiny.make())("subject", "body")
    assert caplog.messages == [warning]
    with pytest.raises(UsageError, match=r'takes one column, and was given 2\. .* "template"'):
        sparkhf.predict_udf(tagger(tiny))("subject", "body")
    with pytest.raises(UsageError, match="the model reads image files"):
        sparkhf.predict_udf(tiny.make("vit", "AutoModelForImageClassification"), template="{body}")


@pytest.mark.usefixtures("rank_in_this_process")
def test_trained_classifier_brings_its_template(spark, tiny, mlflow, tickets, tmp_path):
    rows = [("the film", text, 3, label) for text, label in examples(60)]
    labelled = spark.createDataFrame(rows, "subject string, body string, stars int, label string").coalesce(1)
    filled = labelled.selectExpr("concat(subject, '\n', body, ' ', stars) AS text", "label")
    training = {**QUICK, "work_dir": tmp_path, "register": "templated", "promote": "champion"}
    plain = sparkhf.train(base_model(tiny), input=filled, **training)
    run = sparkhf.train(base_model(tiny), input=labelled, template=TEMPLATE, **training)
    assert run.metrics == pytest.approx(plain.metrics)
    assert "was not trained with the template" in run.promotion.warnings[0]

    expected = sparkhf.evaluate(plain.model_uri, input=filled).metrics
    assert sparkhf.evaluate(run.model_uri, input=labelled).metrics == pytest.approx(expected)
    assert sparkhf.evaluate(plain.model_uri, input=labelled, template=TEMPLATE).metrics == pytest.approx(expected)
    sparkhf.score_table(run.model_uri, input=tickets, output=tmp_path / "out")
    results = [row.prediction for row in read(spark, tmp_path / "out").orderBy("id").collect()]
    assert_classified(results, mlflow.transformers.load_model(run.model_uri, device="cpu"))
    again = sparkhf.Estimator(run.model_uri, template="{body} {subject}", **QUICK, work_dir=tmp_path).fit(labelled)
    assert again.transform(tickets.drop("stars")).where("prediction.label IS NOT NULL").count() == 3


@pytest.mark.usefixtures("rank_in_this_process")
def test_trained_tagger_fills_its_template_in_mlflows_pyfunc(spark, tiny, mlflow, tmp_path):
    rows = [("zq", f"the film {number}", [(0, 2, "person")]) for number in range(40)]
    labelled = spark.createDataFrame(rows, f"subject string, body string, entities {SPANS}").coalesce(1)
    training = {**QUICK, "epochs": 6, "learning_rate": 1e-2, "work_dir": tmp_path}
    run = sparkhf.train(encoder(tiny), task="ner", input=labelled, template="{subject} {body}", **training)
    served = mlflow.pyfunc.load_model(run.model_uri).predict(pd.DataFrame({"body": ["the film 7"], "subject": ["zq"]}))
    assert '"label": "person", "text": "zq"' in served["entities"][0]
