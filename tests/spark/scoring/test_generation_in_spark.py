"""Generation through the UDF and the job; fine-tuning and evaluation for it."""

import json
import math
import random
from pathlib import Path

import pytest
import torch
from pyspark.sql import functions as sql

import sparkhf
from tests.helpers.generating import (
    GREEDY,
    PROMPTS,
    SAMPLED,
    assert_as_alone,
    chatter,
    conversation,
    loaded,
    student,
    writer,
)
from tests.helpers.reference import open_scorer
from tests.helpers.saved.sentence import with_template
from tests.helpers.spark.tables import edit, read, save
from tests.helpers.tiny import WORDS

QUICK = {"learning_rate": 1e-2, "dropout": 0, "precision": "fp32", "epochs": 4}


def predictions(frame):
    return [row.prediction.asDict() for row in sorted(frame.collect(), key=lambda row: row.id)]


def test_template_takes_its_columns_by_name_and_of_any_type(spark, tiny, tmp_path):
    model = writer(tiny, "t5")
    how = {"template": "{Stars} for {text}", "generation": GREEDY, "backend": "packed"}
    rows = spark.createDataFrame([(0, "a {Stars}", 4), (1, "dull", None)], "id int, text string, stars int").coalesce(1)
    sparkhf.score_table(model, input=rows, output=tmp_path / "out", **how)
    by_udf = rows.select("id", sparkhf.predict_udf(model, **how)("text", "stars").alias("prediction"))
    for filled, null in map(predictions, (by_udf, read(spark, tmp_path / "out"))):
        assert_as_alone([filled], model, ["4 for a {Stars}"], **GREEDY)
        assert set(null.values()) == {None}


def test_messages_come_as_an_array_of_structs_in_sql_and_the_job(spark, tiny, tmp_path):
    model = chatter(tiny, tmp_path / "model")
    turns = [("user", 'a "film" é'), ("assistant", "bad"), ("user", "not")]
    how = {"generation": GREEDY, "backend": "packed"}
    rows = spark.createDataFrame([(0, turns), (1, [])], "id int, messages array<struct<Role:string,content:string>>")
    spark.udf.register("chat", sparkhf.predict_udf(model, **how))
    sparkhf.score_table(model, input=rows.coalesce(1), output=tmp_path / "out", **how)
    (expected,) = open_scorer(model, **how).score([conversation(*turns)])
    in_sql = spark.sql("SELECT id, chat(messages) AS prediction FROM {rows}", rows=rows.coalesce(1))
    for answered, empty in map(predictions, (in_sql, read(spark, tmp_path / "out"))):
        assert answered == {**expected, "error": None} and "empty" in empty["error"]


def test_logged_conversation_reaches_the_template_whole_and_a_plain_one_keeps_its_result(spark, tiny, tmp_path):
    model = with_template(
        tiny, tmp_path / "model", "AutoModelForCausalLM", "{{ tools | tojson }} {{ messages | tojson }}"
    )
    how = {"generation": GREEDY, "backend": "packed", "tools": [{"name": "plot"}], "max_length": 400}
    calls = [{"id": None, "arguments": {"stars": 3}}, {"id": "a", "arguments": {"stars": None}}]
    plain = [{"role": "user", "content": "good"}]
    logs = [plain, [*plain, {"role": "assistant", "content": None, "tool_calls": calls}]]
    fields = "role:string,content:string"
    call_type = "struct<id:string,arguments:struct<stars:int>>"
    rows = spark.createDataFrame(
        enumerate(logs), f"id int, messages array<struct<{fields},tool_calls:array<{call_type}>>>"
    )
    narrow = spark.createDataFrame([(0, plain)], f"id int, messages array<struct<{fields}>>")
    job = {"output": tmp_path / "out", "key": "id", "select": "id", **how}
    sparkhf.score_table(model, input=narrow.coalesce(1), **job)
    assert sparkhf.score_table(model, input=rows.coalesce(1), **job).scored == 1
    by_udf = rows.coalesce(1).select("id", sparkhf.predict_udf(model, **how)("messages").alias("prediction"))
    tokenizer, _ = loaded(str(model))
    prompts = [tokenizer.apply_chat_template(log, tools=how["tools"])["input_ids"] for log in logs]
    for results in map(predictions, (by_udf, read(spark, tmp_path / "out"))):
        assert [result["input_tokens"] for result in results] == list(map(len, prompts))
        assert_as_alone(results, model, prompts, **GREEDY)


def test_conversations_in_a_json_file_reach_the_template_as_they_were_written(spark, tiny, tmp_path):
    model = with_template(tiny, tmp_path / "model", "AutoModelForCausalLM", "{{ messages | tojson }}")
    calls = [{"zone": "a", "amount": 3}, {"amount": 2.5, "note": None}, {}]
    logs = [[{"role": "assistant", "content": "", "tool_calls": [{"arguments": call}]}] for call in calls]
    logs += [[{"role": "user", "content": content}] for content in ("good", [{"type": "text", "text": "bad"}])]
    lines = [json.dumps({"id": index, "messages": log, "tools": ["a"]}) for index, log in enumerate(logs)]
    (tmp_path / "log.jsonl").write_text("\n".join(lines))
    how = {"generation": GREEDY, "backend": "packed", "max_length": 400}
    summary = sparkhf.score_table(model, input=tmp_path / "log.jsonl", output=tmp_path / "out", **how)
    assert 'The column "tools"' in summary.warnings[0]
    output = read(spark, tmp_path / "out")
    assert output.columns == ["id", "messages", "tools", "prediction", "prediction_key"]
    assert output.where("id = 3").first().messages[0].content == "good"
    prompts = [loaded(str(model))[0].apply_chat_template(log)["input_ids"] for log in logs]
    assert [result["input_tokens"] for result in predictions(output)] == list(map(len, prompts))
    assert_as_alone(predictions(output), model, prompts, **GREEDY)


def test_job_draws_by_seed_prompt_and_key_and_never_draws_twice(spark, tiny, tmp_path):
    rows = spark.range(12).withColumn("text", sql.lit("a film"))
    job = {"model": writer(tiny), "key": "id", "generation": SAMPLED, "seed": 7, "num_generations": 2}
    table = save(rows, tmp_path / "in", feed=True)
    assert sparkhf.score_table(**job, input=table, output=tmp_path / "one").scored == 12
    edit(spark, table, "INSERT INTO {t} VALUES (12, 'a film')")
    assert sparkhf.score_table(**job, input=table, output=tmp_path / "one").scored == 1
    sparkhf.score_table(**job, input=table, output=tmp_path / "two", launcher="single")
    one, two = (predictions(read(spark, tmp_path / name)) for name in ("one", "two"))
    assert one == two and len({tuple(result["texts"]) for result in one}) > 8


def test_equal_prompts_get_their_own_samples_without_a_seed_or_a_key(spark, tiny, tmp_path):
    rows = spark.range(0, 12, 1, 1).select(sql.lit("a film").alias("text"))
    how = {"generation": SAMPLED}
    job = {"model": writer(tiny), "input": save(rows, tmp_path / "in"), "output": tmp_path / "out", **how}
    assert [sparkhf.score_table(**job).scored for _ in range(2)] == [12, 0]
    by_udf = rows.select(sparkhf.predict_udf(writer(tiny), **how)("text").alias("prediction"))
    for scored in (by_udf, read(spark, job["output"])):
        assert len({row.prediction.text for row in scored.collect()}) > 4


def pairs(spark, count=400):
    """Returns training rows in which a word's target is the four words that follow it in the vocabulary."""
    draw = random.Random(0)
    picks = [(draw.choice(PROMPTS)[:9], draw.randrange(6)) for _ in range(count)]
    rows = [(f"{noise} , {WORDS[at]}", " ".join(WORDS[at + 1 : at + 5])) for noise, at in picks]
    return spark.createDataFrame(rows, "text string, target string").coalesce(1)


def test_evaluate_equals_transformers_loss_rouge_score_and_sacrebleu(spark, tiny):
    from rouge_score.rouge_scorer import RougeScorer
    from sacrebleu import corpus_bleu

    tokenizer, model = loaded(str(folder := writer(tiny, "t5")))
    how = {"generation": GREEDY, "backend": "packed"}
    written = [result["text"] for result in open_scorer(folder, **how).score([(text,) for text in PROMPTS])]
    targets = [f"{text[: 4 * (number % 9)]} good" for number, text in enumerate(written)]
    table = spark.createDataFrame(list(zip(PROMPTS, targets, strict=True)), "text string, target string").coalesce(1)
    batch = tokenizer(PROMPTS, text_target=targets, padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    with torch.no_grad():
        loss = float(model(**batch).loss)
    translated, summarized = (
        sparkhf.evaluate(folder, input=table, task=task, **how).metrics for task in ("translation", "summarization")
    )
    bleu = corpus_bleu(written, [targets]).score
    assert (
        translated == pytest.approx({"loss": loss, "perplexity": math.exp(loss), "bleu": bleu}, rel=1e-3) and bleu > 1
    )
    scores = [
        RougeScorer(["rougeL"], use_stemmer=True).score(*pair)["rougeL"] for pair in zip(targets, written, strict=True)
    ]
    assert summarized["rougeL"] == pytest.approx(sum(score.fmeasure for score in scores) / len(scores))


@pytest.mark.usefixtures("rank_in_this_process")
def test_completions_are_learned_with_lora_and_the_template_stays_with_the_model(spark, tiny, mlflow):
    from safetensors.torch import load_file

    base = writer(tiny, "llama", initializer_range=0.2)
    job = {
        "task": "text-generation",
        "label": "target",
        "template": "but {text} ?",
        "lora": True,
        "workers": 1,
    }
    run = sparkhf.train(base, input=pairs(spark), register="completer", **job, **{**QUICK, "epochs": 8})
    assert run.metrics["perplexity"] < 1.5  # from about 100; the frozen head allows no less than 1.3
    scorer = open_scorer(run.model_uri, backend="packed")
    assert [(one["text"], one["finish_reason"]) for one in scorer.score([("it , film",)])] == [
        ("was is not very", "stop")
    ]
    (saved,) = Path(mlflow.artifacts.download_artifacts(run.model_uri)).rglob("model.safetensors")
    new = load_file(saved)
    old = load_file(base / "model.safetensors")
    assert new.keys() == old.keys() and {name for name in old if not new[name].equal(old[name])} == {
        name for name in old if "proj" in name
    }


@pytest.mark.parametrize(
    ("architecture", "task", "metric", "best"),
    [("bart", "summarization", "rougeL", 1), ("t5", "translation", "bleu", 100)],
)
@pytest.mark.usefixtures("rank_in_this_process")
def test_summaries_and_translations_are_learned(spark, tiny, mlflow, architecture, task, metric, best):
    table = pairs(spark).union(spark.createDataFrame([("dull", "中")], "text string, target string"))
    job = {"task": task, "metric": metric, "generation": {"max_new_tokens": 9}, "register": task, "promote": "champion"}
    run = sparkhf.train(
        student(tiny, architecture),
        input=table,
        validation=pairs(spark, 30),
        workers=1,
        **job,
        **{**QUICK, "epochs": 10, "learning_rate": 5e-3},
    )
    assert run.metrics[metric] > 0.9 * best and run.promotion.score == run.metrics[metric]
    assert 'cannot spell 1 of 401 sampled targets, so the model can never write them. It lacks "中"' in run.warnings[0]
    assert open_scorer(f"models:/{task}@champion", backend="packed").task.name == task
