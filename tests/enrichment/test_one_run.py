"""One run keeps several predictions in one table, each with its own model, key and error budget."""

import pandas as pd
import pytest
from pyspark.sql.functions import udf

from sparkhf import RunStopped, UsageError, score_table
from sparkhf.spark.jobs.infer import run
from tests.helpers.generating import GREEDY, writer
from tests.helpers.reference import open_scorer, singles
from tests.helpers.spark.tables import edit, read, save, writes
from tests.helpers.spark.tickets import NOT_UTF8, assert_column_is_right, rows_by_id, tickets
from tests.helpers.text_tasks import tagger


@pytest.fixture
def job(spark, tmp_path):
    return {"input": save(tickets(spark), tmp_path / "in", feed=True), "output": tmp_path / "out", "key": "id"}


def scored(summary):
    return {name: part.scored for name, part in summary.predictions.items()}


def count_loaded_models(spark):
    def count(batches):
        from sparkhf.spark.udf import worker

        list(batches)
        yield pd.DataFrame({"models": [len(worker._loaded)]})

    return [row.models for row in spark.range(0, 2, 1, 2).mapInPandas(count, "models int").collect()]


def test_four_models_take_one_commit_and_a_new_model_scores_only_its_column(spark, tiny, job):
    predictions = {
        "mood": {"model": tiny.make(), "template": "{subject}\n{body}"},
        "topic": {"model": tiny.make("roberta"), "column": "subject"},
        "people": {"model": tagger(tiny), "redact": True, "flatten": True},
        "vector": tiny.make("bert", "AutoModel"),
    }
    ran = score_table(**job, column="body", predictions=predictions)
    assert (scored(ran), ran.scored, ran.written) == ({"mood": 12, "topic": 4, "people": 6, "vector": 6}, 28, 12)
    assert len(writes(spark, job["output"])) == 1
    assert 1 in count_loaded_models(spark)
    before = rows_by_id(spark, job["output"])
    assert_column_is_right(before.values(), "mood", tiny.make(), lambda row: f"{row.subject}\n{row.body}")
    assert_column_is_right(before.values(), "topic", tiny.make("roberta"), lambda row: row.subject)
    redacted = open_scorer(tagger(tiny), redact=True).score(singles(row.body for row in before.values()))
    assert [row.people_redacted for row in before.values()] == [result["redacted"] for result in redacted]

    predictions["topic"]["model"] = tiny.make("distilbert")
    assert scored(score_table(**job, column="body", predictions=predictions)) == {
        **dict.fromkeys(predictions, 0),
        "topic": 4,
    }
    after = rows_by_id(spark, job["output"])
    assert_column_is_right(after.values(), "topic", tiny.make("distilbert"), lambda row: row.subject)
    unchanged = [name for name in read(spark, job["output"]).columns if not name.startswith("topic")]
    assert all(after[at][name] == before[at][name] for at in before for name in unchanged)

    edit(
        spark, job["input"], "UPDATE {t} SET subject = repeat('good ', 99) WHERE id = 1", "DELETE FROM {t} WHERE id = 2"
    )
    ran = score_table(**job, column="body", predictions=predictions)
    assert (ran.read, ran.scored, ran.written, ran.deleted, ran.rows, ran.truncated) == ("change feed", 2, 1, 1, 11, 2)
    assert not list(job["output"].parent.glob("*staging*"))


def test_input_is_read_once_and_each_prediction_has_its_own_budgets(spark, tiny, tmp_path):
    reads = spark.sparkContext.accumulator(0)
    rows = tickets(spark).withColumn("subject", udf(lambda text: reads.add(1) or text)("subject"))
    rows = rows.selectExpr("id", "subject", f"if(id = 0, {NOT_UTF8}, body) AS body")
    topic = {"column": "subject", "max_rows_to_score": 4}
    job = {"model": tiny.make(), "input": rows, "output": tmp_path / "out", "key": "id", "max_error_rate": 0}
    with pytest.raises(RunStopped, match='Prediction "mood": The run would score 7 inputs'):
        score_table(**job, predictions={"topic": topic, "mood": {"column": "body", "max_rows_to_score": 6}})
    assert (reads.value, list(tmp_path.iterdir())) == (12, [])
    with pytest.raises(RunStopped, match='Prediction "mood": 1 of 7 new inputs failed'):
        score_table(**job, predictions={"topic": topic, "mood": {"column": "body"}})
    assert (reads.value, job["output"].exists()) == (24, False)

    predictions = {"topic": topic, "mood": {"column": "body", "max_error_rate": 0.2}}
    ran = score_table(**job, predictions=predictions)
    assert (ran.scored, ran.errors, ran.predictions["topic"].errors, ran.rows) == (0, 1, 0, 12)
    assert score_table(**job, predictions=predictions).written == 0


@pytest.mark.parametrize(("key", "is_large"), [("id", True), ([], False)])
def test_chain_of_predictions_scores_only_the_rows_that_need_it(spark, tiny, job, monkeypatch, key, is_large):
    if is_large:
        monkeypatch.setattr(run, "MAX_SMALL_INPUT_BYTES", -1)
    job |= {"key": key, "model": tiny.make()}
    predictions = {
        "english": {"model": writer(tiny, "t5"), "column": "body", "where": "stars > 0", "generation": GREEDY},
        "mood": {"column": "english.text"},
        "second": {"template": "{mood.label} {subject}", "where": "mood.score > 0 AND subject != 'mood'"},
        "third": {"column": "second.label"},
    }

    def check():
        rows = rows_by_id(spark, job["output"]).values()
        assert [row.english is None for row in rows] == [row.stars == 0 for row in rows]
        translated = [row for row in rows if row.english]
        expected = open_scorer(writer(tiny, "t5"), generation=GREEDY).score(singles(row.body for row in translated))
        assert [row.english.text for row in translated] == [result["text"] for result in expected]
        assert_column_is_right(rows, "mood", tiny.make(), lambda row: row.english and row.english.text)
        assert_column_is_right(rows, "second", tiny.make(), lambda row: row.mood and f"{row.mood.label} {row.subject}")
        assert_column_is_right(rows, "third", tiny.make(), lambda row: row.second and row.second.label)

    if not is_large:
        dry = score_table(**job, predictions=predictions, dry_run=True)
        assert [part.to_score for part in dry.predictions.values()] == [4] * 4
    assert scored(score_table(**job, predictions=predictions))["english"] == 4
    check()
    edit(spark, job["input"], "UPDATE {t} SET stars = 1 - stars, body = 'a dull plot' WHERE id < 2")
    ran = score_table(**job, predictions=predictions)
    assert (scored(ran)["english"], ran.written) == (1, 2)
    check()
    assert score_table(**job, predictions=predictions).written == 0


@pytest.mark.parametrize(
    ("predictions", "more", "message"),
    [
        ({"a": {"column": "b.label"}, "b": {"column": "a.label"}}, {}, "cannot read its own result"),
        ({"a": {}, "b": {"column": "a.lable"}}, {}, 'Prediction "b": Column "a.lable" .* Did you mean "a.label"'),
        ({"a": {}, "b": {"column": "a"}}, {}, "Its text fields are: a.label, a.error"),
        ({"a": {"template": "{ subject } {body}"}}, {}, "Write it without the spaces, as {subject}"),
        ({"a": {"template": {"body": None}}}, {}, "In YAML, put it in quotes"),
        ({"a": {}, "b": {"template": "{a.label} {subject}"}}, {"select": "body"}, '"subject" must be among those in'),
        ({"a": {"where": "nosuch > 1"}}, {}, 'Prediction "a": "where" is no condition'),
        ({"a": {}, "A_key": {}}, {}, 'There is a column "A_key" in the prediction "a" already'),
        ({"Stars": {}}, {}, 'There is a column "Stars" in .* another name under "predictions"'),
        ({"a": {"labels": ["x"], "task": "text-classification"}}, {}, 'Prediction "a": "labels" does not apply'),
    ],
)
def test_mistake_names_its_prediction_before_any_scoring(spark, witness, tmp_path, predictions, more, message):
    job = {**witness.settings, "input": tickets(spark), "output": tmp_path / "out", "column": "body"}
    with pytest.raises(UsageError, match=message):
        score_table(**job, predictions=predictions, **more)
    assert witness.entries("load") == []
