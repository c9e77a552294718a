"""The UDF and the scoring job with an endpoint, where Spark matters: limits over tasks, checkpoints, and the key."""

import pytest

import sparkhf
from sparkhf import RunStopped, UsageError
from sparkhf.spark.jobs.infer import on_server
from tests.helpers.scripted_server import completion, prompt_of, refusal, scripted, shout
from tests.helpers.spark.tables import read, save

KEY = "sk-very-private"


def tickets(spark, rows, partitions=4):
    return spark.range(0, rows, 1, partitions).selectExpr("id", "concat('ticket ', id) AS text")


def assert_all_shouted(rows, count):
    assert sorted(row.prediction.text for row in rows) == sorted(f"TICKET {number}" for number in range(count))


@pytest.mark.parametrize(("concurrency", "partitions"), [(1, 4), (6, 1)])
def test_udf_keeps_to_the_concurrency_over_all_tasks_and_pays_once_under_a_filter(spark, concurrency, partitions):
    with scripted(latency=0.03) as server:
        udf = sparkhf.predict_udf("m", endpoint=server.url, api_key=KEY, max_concurrency=concurrency)
        scored = tickets(spark, 24, partitions).withColumn("prediction", udf("text")).where("prediction.error IS NULL")
        assert_all_shouted(scored.collect(), 24)
    assert (len(server.requests), server.most_in_flight, server.keys) == (24, concurrency, {f"Bearer {KEY}"})
    assert KEY not in scored._jdf.queryExecution().toString()


def test_udf_that_is_called_for_each_field_pays_once(spark):
    with scripted() as server:
        udf = sparkhf.predict_udf("m", endpoint=server.url)
        fields = tickets(spark, 3, 1).select(udf("text").text, udf("text").output_tokens).collect()
        assert list(map(tuple, fields)) == [(f"TICKET {number}", 5) for number in range(3)]
        assert len(server.requests) == 3
        other_rows = spark.sql("SELECT 'other' AS text").withColumn("a", udf("text")).withColumn("b", udf("text"))
        assert tuple(other_rows.select("a.text", "b.text").first()) == ("OTHER", "OTHER")


def test_job_that_is_stopped_keeps_its_work_and_pays_for_no_row_twice(spark, tmp_path, caplog):
    answered = []

    def revoke_key_once(body):
        if len(answered) == 10 and not server.has_refused:
            server.has_refused = True
            return refusal(401, KEY)
        answered.append(prompt_of(body))
        return shout(body)

    output = tmp_path / "out"
    with scripted(revoke_key_once) as server:
        server.has_refused = False
        job = {"input": tickets(spark, 30), "output": output, "endpoint": server.url, "api_key": KEY}
        with pytest.raises(UsageError, match=r"refuses the key.*10 result\(s\) are kept"):
            sparkhf.score_table("m", max_concurrency=1, **job)
        summary = sparkhf.score_table("m", **job)
    assert len(answered) == len(set(answered)) == 30
    assert (summary.scored, summary.input_tokens, summary.output_tokens, summary.backend) == (20, 200, 100, "endpoint")
    assert_all_shouted(read(spark, output).collect(), 30)
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert KEY.encode() not in stored and KEY not in f"{caplog.text}{summary}"


@pytest.mark.long
def test_dry_run_estimates_tokens_and_a_budget_for_all_predictions_stops_the_run(spark, tmp_path):
    with scripted() as server:
        job = {
            **{"input": save(tickets(spark, 100), tmp_path / "in"), "output": tmp_path / "out", "key": "id"},
            **{"endpoint": server.url, "generation": {"max_new_tokens": 5}, "run_log": tmp_path / "log"},
            "predictions": {"prediction": "m", "other": "n"},
        }
        dry_run = sparkhf.score_table(dry_run=True, requests_per_minute=6000, **job)
        assert (dry_run.estimated_input_tokens, dry_run.estimated_output_tokens) == (2000, 1000)
        assert dry_run.estimated_seconds >= 2 and dry_run.scored == len(server.requests) < 100
        server.requests.clear()
        with pytest.raises(RunStopped, match="max_tokens_to_spend"):
            sparkhf.score_table(max_tokens_to_spend=2000, **job)
        spent = 15 * len(server.requests)
        assert 1900 < spent <= 2000 and sum(row.tokens for row in read(spark, tmp_path / "log").collect()) == spent
        sparkhf.score_table(**job)
    assert len(server.requests) == 200
    assert_all_shouted(read(spark, tmp_path / "out").collect(), 100)


@pytest.mark.long
def test_runs_within_a_budget_get_to_the_end_although_half_the_rows_fail(spark, tmp_path):
    with scripted(lambda body: completion("yes" if int(prompt_of(body).split()[1]) % 2 else "maybe")) as server:
        job = {
            **{"input": tickets(spark, 30), "output": tmp_path / "out", "endpoint": server.url, "max_concurrency": 1},
            **{"choices": ["yes", "no"], "generation": {"max_new_tokens": 5}, "max_tokens_to_spend": 200},
            "max_error_rate": 0.6,
        }
        assert sparkhf.score_table("m", dry_run=True, **job).estimated_input_tokens == 300
        server.requests.clear()
        for _ in range(2):
            with pytest.raises(RunStopped, match=r"of which \d+ are errors, are kept"):
                sparkhf.score_table("m", **job)
        assert sparkhf.score_table("m", **job).errors == 15
    assert len(server.prompts) == len(set(server.prompts)) == 30


@pytest.mark.long
def test_slow_server_gets_short_checkpoints_which_try_earlier_errors_again_once(spark, tmp_path, monkeypatch):
    with scripted(lambda body: refusal(400) if "ticket" in prompt_of(body) else shout(body)) as server:
        job = {"input": tickets(spark, 30), "output": tmp_path / "out", "endpoint": server.url, "max_concurrency": 2}
        with pytest.raises(RunStopped):
            sparkhf.score_table("m", **job)
        server.requests.clear()
        server.answer = shout
        server.latency = 0.2
        monkeypatch.setattr(on_server, "MAX_CHECKPOINT_SECONDS", 1)
        assert sparkhf.score_table("m", **job).scored == 30
    times = [request[0] for request in server.requests]
    assert len(times) == 30 and times[-1] - times[0] > 15 * 0.2 + 1
    assert_all_shouted(read(spark, tmp_path / "out").collect(), 30)
