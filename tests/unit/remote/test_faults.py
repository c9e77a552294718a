"""What becomes of a row, and of the run, when a server fails. tests/servers has the servers that work."""

import time
from collections import Counter

import pytest

from sparkhf.engine.remote.limits import Limits
from sparkhf.engine.remote.scorer import NOT_SENT
from sparkhf.errors import RunStopped, UsageError
from tests.helpers.model_servers import free_port
from tests.helpers.remote import ask, remote_scorer, run
from tests.helpers.scripted_server import USAGE, completion, prompt_of, refusal, scripted, shout

TEXTS = [f"row {number}" for number in range(12)]
ONE_AT_A_TIME = Limits(concurrency=1)
KEY = "sk-very-private"


def texts_of(results):
    return [result.get("text") for result in results]


def failing_for(text, reply):
    return lambda body: reply if prompt_of(body) == text else shout(body)


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503, "timeout"])
def test_failure_that_passes_is_tried_again_and_paid_for_once(status):
    attempts = Counter()

    def fail_twice(body):
        attempts[prompt_of(body)] += 1
        if prompt_of(body) != "row 1" or attempts["row 1"] > 2:
            return shout(body)
        time.sleep(1 if status == "timeout" else 0)
        return refusal(500 if status == "timeout" else status)

    with scripted(fail_twice) as server:
        results, metrics = run(remote_scorer(server.url, request_timeout=0.4), TEXTS[:3])
    assert texts_of(results) == ["ROW 0", "ROW 1", "ROW 2"] and attempts["row 1"] == 3
    assert [metrics.counts[name] for name in ("scored", "input_tokens", "output_tokens")] == [3, 30, 15]


def test_retry_after_holds_back_all_requests():
    replies = [refusal(429, Retry_After="0.4")]
    with scripted(lambda body: replies.pop() if replies else shout(body)) as server:
        scorer = remote_scorer(server.url, ONE_AT_A_TIME)
        scorer.threads = 4
        results, metrics = run(scorer, TEXTS)
    assert any("was busy" in warning for warning in metrics.warnings)
    first, second, *_ = (request[0] for request in server.requests)
    assert second - first >= 0.4 and texts_of(results) == [text.upper() for text in TEXTS]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (refusal(400, "row 0 exceeds the maximum context length"), "too long"),
        (refusal(400, "row 0 triggered the content management policy"), "for its content"),
        (refusal(403, "row 0 is blocked"), "status 403"),
        (refusal(422, "row 0"), "status 422"),
        (refusal(500, "row 0"), "status 500, each time"),
        (completion(None, "content_filter"), "for its content"),
        (completion(None, "length"), "reasoning took all"),
        (completion("\ud83d"), "does not follow"),
        ((200, {"choices": []}), "does not follow"),
        ((200, b"<html>row 0</html>"), "no JSON"),
    ],
)
def test_refusal_of_one_row_is_its_error_and_quotes_nothing(reply, message):
    with scripted(failing_for("row 0", reply)) as server:
        first, *others = ask(server.url, TEXTS[:3], limits=ONE_AT_A_TIME)
    assert list(first) == ["error"] and message in first["error"] and "row 0" not in first["error"]
    assert texts_of(others) == ["ROW 1", "ROW 2"]


@pytest.mark.parametrize(
    ("reply", "error", "message"),
    [
        (refusal(401, f"Wrong key: {KEY[:9]}"), UsageError, "refuses the key"),
        (refusal(404, f"No such model for {KEY}"), UsageError, r'no model "m".*No such model for \*\*\*'),
        (refusal(403, "Not for you"), UsageError, "even for a short text.*Not for you"),
        (refusal(429, "insufficient_quota"), RunStopped, "no credit"),
        (refusal(429, Retry_After="86400"), RunStopped, "takes no request"),
        (refusal(307, Location="http://127.0.0.1:1/v1"), UsageError, "redirects"),
        (refusal(503), RunStopped, "does not work"),
    ],
)
def test_failure_of_all_rows_stops_the_task_and_keeps_what_was_paid_for(reply, error, message):
    with scripted(lambda body: shout(body) if prompt_of(body) in TEXTS[:3] else reply) as server:
        results, metrics = run(remote_scorer(server.url, ONE_AT_A_TIME, keeps_results=True, api_key=KEY), TEXTS)
        assert not set(server.prompts) & set(TEXTS[4:])
        with pytest.raises(error, match=message) as raised:
            ask(server.url, TEXTS, api_key=KEY)
    assert texts_of(results[:3]) == ["ROW 0", "ROW 1", "ROW 2"] and results[3:] == [{"error": NOT_SENT}] * 9
    assert metrics.failures == {f"{error.__name__}: {raised.value}"} and KEY[:9] not in str(raised.value)


def test_server_that_is_not_there_stops_the_run():
    with pytest.raises(RunStopped, match="could not be reached"):
        ask(f"http://127.0.0.1:{free_port()}/v1", TEXTS)


def test_on_error_fail_keeps_the_rows_before():
    with scripted(failing_for("row 2", refusal(400))) as server:
        results, metrics = run(remote_scorer(server.url, ONE_AT_A_TIME, keeps_results=True, on_error="fail"), TEXTS)
    assert texts_of(results[:3]) == ["ROW 0", "ROW 1", None] and '"on_error" is "fail"' in min(metrics.failures)


@pytest.mark.parametrize(
    ("options", "reply", "expected"),
    [
        ({"choices": ["yes", "no"]}, '{"answer": "no"}', {"text": "no"}),
        ({"choices": ["yes", "no"]}, " Yes.\n", {"text": "yes"}),
        ({"choices": ["yes", "no"]}, "yes and no", None),
        ({"choices": ["yes", "no"]}, '{"answer": "maybe"}', None),
        ({"schema": '{"type": "array", "items": {"type": "number"}}'}, '{"answer": [1]}', {"value": [1.0]}),
        ({"schema": '{"type": "array", "items": {"type": "number"}}'}, '{"answer": [NaN]}', None),
        ({"schema": '{"type": "integer", "maximum": 5}'}, '{"answer": 6}', None),
        ({"schema": '{"type": "integer"}'}, '{"answer": 99999999999999999999}', None),
        ({"schema": '{"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}'}, "{}", None),
        ({"schema": '{"type": "object", "properties": {"a": {"type": "string"}}}'}, '{"a": "b', None),
    ],
)
def test_reply_that_breaks_a_constraint_is_an_error_and_never_a_value(options, reply, expected):
    with scripted(lambda body: completion(reply)) as server:
        (result,), metrics = run(remote_scorer(server.url, **options), ["a"])
    assert result.items() >= expected.items() if expected else list(result) == ["error"]
    assert metrics.counts["output_tokens"] == USAGE["completion_tokens"]


def test_fields_that_a_server_refuses_are_given_up_once():
    def refuse_extras(body):
        return (
            refusal(400) if body.keys() & {"n", "generation_config", "logprobs"} else completion(f"{body.get('seed')}")
        )

    with scripted(refuse_extras) as server:
        results = ask(server.url, TEXTS[:2], limits=ONE_AT_A_TIME, num_generations=3)
        assert [len(set(result["texts"])) for result in results] == [3, 3] and len(server.requests) == 3 + 6
        (result,), metrics = run(remote_scorer(server.url, labels=["none", "some"]), ["a"])
    assert result == {"label": "none", "truncated": False} and "no log-probabilities" in min(metrics.warnings)


@pytest.mark.parametrize(
    ("answer", "label"),
    [
        ('The label is "Very good".', "very good"),
        ("It is not good.", None),
        ("It isn't bad.", None),
        ("Good, or bad.", None),
        ("Goodness!", None),
    ],
)
def test_answer_in_sentences_counts_only_if_it_names_one_label(answer, label):
    with scripted(lambda body: completion(answer)) as server:
        (result,) = ask(server.url, ["a"], labels=["good", "very good", "bad"])
    assert result.get("label") == label and ("error" in result) == (label is None)


def test_text_that_spoils_a_batch_of_embeddings_is_found():
    def embed(body):
        data = [{"index": index, "embedding": [len(text), 0, 1]} for index, text in enumerate(body["input"])]
        return refusal(400) if "" in body["input"] else (200, {"data": data[::-1]})

    with scripted(embed) as server:
        results, metrics = run(remote_scorer(server.url, dimensions=2), ["a", "", None, "abc", b"\xfe"])
    assert [list(result.get("embedding", [])) for result in results] == [[1, 0], [], [], [3, 0], []]
    assert ["error" in result for result in results] == [False, True, False, False, True]
    assert "does not report its tokens" in min(metrics.warnings)
