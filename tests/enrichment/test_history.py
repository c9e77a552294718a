"""`history` and the run log say what each run did, and hold none of its text."""

import json
from collections import Counter

import pytest
from transformers import AutoTokenizer

import sparkhf
from sparkhf import RunStopped, UsageError, cli, score_table
from tests.helpers.reference import plain_scores, singles
from tests.helpers.spark.tables import edit, history, read, save
from tests.helpers.spark.tickets import NOT_UTF8
from tests.helpers.tiny import WORDS

SECRET = "zq9secret"


def best_labels(model, texts):
    return [next(iter(scores)) for scores in plain_scores(model, singles(texts))]


def test_history_and_run_log_count_each_run_and_warn_when_one_label_takes_over(spark, tiny, tmp_path, capsys):
    model = tiny.make("distilbert")
    candidates = [f"{first} {second} {SECRET}" for first in WORDS for second in WORDS]
    labels = dict(zip(candidates, best_labels(model, candidates), strict=True))
    (usual, _), (rare, _), *_ = Counter(labels.values()).most_common()
    usual_texts, rare_texts = ([text for text in candidates if labels[text] == label] for label in (usual, rare))
    first_texts = [*usual_texts[:20], *rare_texts[:20]]

    def rows(start, texts):
        # The key is the rows' text too, so it must not show either.
        return spark.createDataFrame(
            [(f"{SECRET} {at}", text) for at, text in enumerate(texts, start)], "id string, text string"
        )

    source = save(rows(0, [*first_texts, *usual_texts[:10]]), tmp_path / "in")
    job = {"input": source, "output": tmp_path / "out", "key": "id", "run_log": tmp_path / "log"}
    job["predictions"] = {"mood": model, "vector": tiny.make("bert", "AutoModel")}
    assert score_table(**job).warnings == []
    score_table(**job)
    edit(spark, source, f"INSERT INTO {{t}} VALUES ('{SECRET}', {NOT_UTF8})")
    with pytest.raises(RunStopped, match=SECRET):
        score_table(**job, max_error_rate=0)
    with pytest.raises(UsageError):
        score_table(**job, column=SECRET)
    save(rows(100, usual_texts[20:60]), source, mode="append")
    (warning,) = score_table(**job).warnings
    assert f'the label "{usual}" takes nearly all new rows: 100% of 40, against 60%' in warning

    runs = sparkhf.history(job["output"]).collect()
    assert [(row.version, row.prediction, row.scored, row.reused, row.failed) for row in runs] == [
        (0, "mood", 40, 10, 0),
        (0, "vector", 40, 10, 0),
        (2, "mood", 40, 0, 1),
        (2, "vector", 40, 0, 1),
    ]
    assert [row.label_shares for row in runs] == [{usual: 0.6, rare: 0.4}, {}, {usual: 1}, {}]
    assert [row.warnings for row in runs] == [[], [], [warning], []]
    tokens = sum(map(len, AutoTokenizer.from_pretrained(model)(first_texts)["input_ids"]))
    assert (runs[0].tokens, runs[0].model, runs[0].time) == (
        tokens,
        str(model),
        history(spark, job["output"])[0].timestamp,
    )
    assert 0 < runs[0].seconds < runs[0].run_seconds

    logged = read(spark, job["run_log"]).where("prediction = 'mood'").orderBy("time").collect()
    assert [row.status for row in logged] == ["published", "unchanged", "stopped", "failed", "published"]
    assert ("1 of 1 new inputs failed" in logged[2].reason, logged[2].failed, logged[3].reason) == (
        True,
        1,
        "UsageError",
    )
    assert (logged[4].run, logged[4].label_shares) == (runs[2].run, runs[2].label_shares)
    stored = [read(spark, job["run_log"]).collect(), [commit.userMetadata for commit in history(spark, job["output"])]]
    assert SECRET not in repr(stored)

    capsys.readouterr()
    cli.main(["history", "--output", str(job["output"])])
    *table, summary = capsys.readouterr().out.splitlines()
    assert (len(table), table[4].strip()) == (6, f"Warning: {warning}")
    assert [row["scored"] for row in json.loads(summary)["runs"]] == [40] * 4


def test_table_that_is_something_else_is_refused(spark, tiny, tmp_path):
    source = save(spark.sql("SELECT 'good' AS text"), tmp_path / "in")
    job = {"model": tiny.make(), "input": source, "output": tmp_path / "out"}
    with pytest.raises(UsageError, match="is no run log"):
        score_table(**job, run_log=source)
    with pytest.raises(UsageError, match='"run_log" is the output'):
        score_table(**job, run_log=job["output"])
    with pytest.raises(UsageError, match="has no runs to show"):
        sparkhf.history(source)
    with pytest.raises(UsageError, match="There is no table"):
        sparkhf.history(job["output"])
