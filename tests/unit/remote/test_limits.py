"""The limits on requests hold over all tasks, and a task uses them up."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkhf.engine.remote import limits as limits_module
from sparkhf.engine.remote.limit_sharing import SharedLimits, share_from_driver
from sparkhf.engine.remote.limits import OUT_OF_TOKENS, Limiter, Limits
from sparkhf.engine.remote.scorer import NOT_SENT
from tests.helpers.model_servers import free_port
from tests.helpers.remote import remote_scorer, run
from tests.helpers.scripted_server import prompt_of, scripted, shout


@pytest.mark.parametrize(("limit", "most"), [("requests_per_minute", 600), ("tokens_per_minute", 60_000)])
def test_no_minute_has_more_than_its_limit_or_much_less(monkeypatch, limit, most):
    clock = [0.0]
    monkeypatch.setattr(limits_module, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    limiter = Limiter(Limits(concurrency=50, **{limit: most}))
    chance = random.Random(0)
    in_flight = []
    started = []
    while clock[0] < 240:
        clock[0] += 0.005
        while in_flight and in_flight[0][0] <= clock[0]:
            limiter.finish(400, in_flight.pop(0)[1], 0)
        if limiter.try_start(400) == 0:
            in_flight.append((clock[0] + 1, chance.randint(50, 150)))
            started.append((clock[0], in_flight[-1][1] if "tokens" in limit else 1))
    minutes = [sum(cost for at, cost in started if start <= at < start + 60) for start in range(180)]
    assert 0.97 * most < min(minutes) and max(minutes) <= most


@given(st.integers(1, 500), st.integers(1, 64))
def test_shares_add_up_to_the_limits(concurrency, tasks):
    shares = [Limits(concurrency, 120).share(index, tasks) for index in range(tasks)]
    assert sum(share.concurrency for share in shares) == max(concurrency, tasks)
    assert sum(share.requests_per_minute for share in shares) == pytest.approx(120)


def test_tasks_that_ask_the_driver_share_the_concurrency():
    shared = share_from_driver(Limiter(Limits(concurrency=3)), 5, "127.0.0.1", "127.0.0.1")

    def run_task(index):
        scorer = remote_scorer(server.url)
        scorer.gate.permits, warnings = shared.open(index)
        return len(run(scorer, list("abcd"))[0]), warnings

    with scripted(latency=0.05) as server, ThreadPoolExecutor(5) as pool:
        assert list(pool.map(run_task, range(5))) == [(4, [])] * 5
    assert server.most_in_flight == 3


def test_permits_of_a_task_that_dies_come_back_and_count_as_spent():
    shared = share_from_driver(Limiter(Limits(concurrency=1, tokens_to_spend=25)), 2, "127.0.0.1", "127.0.0.1")
    (dying, _), (other, _) = shared.open(0), shared.open(1)
    assert dying.try_start(10) == 0 and other.try_start(10) > 0
    dying.close()
    while other.try_start(10):
        time.sleep(0.01)
    other.finish(10, 10, 0)
    assert other.try_start(10) == OUT_OF_TOKENS


def test_task_that_cannot_reach_the_driver_keeps_to_its_share_and_says_so():
    permits, warnings = SharedLimits(Limits(concurrency=8), 4, ("127.0.0.1", free_port())).open(0)
    assert permits.limits.concurrency == 2 and "cannot reach the driver" in warnings[0]


def test_slow_row_holds_up_neither_its_batch_nor_the_next():
    last_has_arrived = threading.Event()

    def wait_for_last(body):
        if prompt_of(body) == "z":
            last_has_arrived.set()
        assert prompt_of(body) != "a" or last_has_arrived.wait(20)
        return shout(body)

    with scripted(wait_for_last) as server:
        results, metrics = run(remote_scorer(server.url, Limits(2)), ["a", "b", "b", None], list("cdefg"), ["z"])
    assert [result.get("text") for result in results] == ["A", "B", "B", None, *"CDEFGZ"]
    assert sorted(server.prompts) == list("abcdefgz") and metrics.counts["scored"] == 8


def test_budget_is_never_passed_and_the_rest_is_not_sent():
    with scripted() as server:
        scorer = remote_scorer(server.url, Limits(4, tokens_to_spend=200), generation={"max_new_tokens": 5})
        results, metrics = run(scorer, list(map(str, range(40))))
    sent = len(server.requests)
    assert 200 - 60 < 15 * sent <= 200 and results.count({"error": NOT_SENT}) == 40 - sent
    assert metrics.counts["out_of_tokens"] == 1


def test_query_that_needs_no_more_rows_sends_no_more():
    with scripted(latency=0.05) as server:
        stream = remote_scorer(server.url, Limits(2)).stream([[(str(row),) for row in range(5000)]], Counter())
        next(stream)
        stream.close()
        sent = len(server.requests)
        time.sleep(0.2)
    assert len(server.requests) <= sent + 2 < 100
