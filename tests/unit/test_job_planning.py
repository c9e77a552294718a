"""The scoring job's decisions that need no Spark session."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from sparkhf import UsageError
from sparkhf.engine.worker_metrics import WorkerMetrics
from sparkhf.spark.cluster.resources import MAX_TASK_ROWS, task_count
from sparkhf.spark.jobs.infer.job import messages_after_run
from sparkhf.spark.jobs.infer.outcome import Outcome, PredictionOutcome, has_too_many_errors
from sparkhf.spark.jobs.infer.predictions import parse_requests
from sparkhf.spark.jobs.infer.stream import is_interruption


def test_user_hears_of_fast_only_where_it_would_pay():
    def said(precision, seconds, quicker=("int8",)):
        metrics = WorkerMetrics(Counter(microseconds=seconds * 10**6), faster_precision=set(quicker))
        outcome = Outcome({"prediction": PredictionOutcome(worker_metrics=metrics)})
        job = parse_requests({"model": "m", "input": "a", "output": "b", "precision": precision})
        return list(messages_after_run(outcome, *job))

    assert said("exact", 600) == ["Tip: --precision fast would be faster here, with int8."]
    assert said("exact", 5) == said("fp32", 600) == said("exact", 600, ()) == []


@given(st.integers(0, 10**10), st.integers(1, 2000))
def test_work_is_cut_into_whole_waves_of_bounded_tasks(rows, slots):
    tasks = task_count(rows, slots)
    assert tasks % slots == 0 if rows >= slots else tasks == max(rows, 1)
    assert rows / tasks <= MAX_TASK_ROWS


def test_default_error_rate_spares_small_tables():
    assert [has_too_many_errors(*case, None) for case in [(20, 20), (21, 100), (50, 1000), (51, 1000)]] == [
        False,
        True,
    ] * 2


def test_stopping_a_stream_is_told_from_a_failure_of_its_run():
    stopped = UsageError("The table cannot be reached.")
    stopped.__context__ = RuntimeError("java.nio.channels.ClosedByInterruptException")
    assert is_interruption(stopped) and is_interruption(UsageError("in: java.lang.InterruptedException"))
    assert not is_interruption(UsageError("in: java.io.FileNotFoundException"))
