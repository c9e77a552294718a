"""Scores rows with a server as one Spark task would, without Spark."""

from collections import Counter
from pathlib import Path

from sparkhf.engine.remote.limits import Limiter, Limits
from sparkhf.engine.remote.login import find_endpoint
from sparkhf.engine.remote.scorer import RemoteScorer
from sparkhf.engine.remote.specify import build_remote_spec
from sparkhf.models import ResolvedModel
from sparkhf.settings.remote import RemoteSettings
from sparkhf.tasks.options import split_settings

NO_FILES = ResolvedModel("m", Path("none"), "", 0, {})


def remote_spec(model="m", **values):
    """Returns the settings, the spec and the task of a model at an endpoint."""
    settings, options = split_settings(RemoteSettings, {"model": model, "endpoint": "http://127.0.0.1:1/v1", **values})
    return settings, *build_remote_spec(NO_FILES, settings, options)


def remote_scorer(url, limits=None, target=None, keeps_results=False, **values):
    settings, _, task = remote_spec(endpoint=url, **values)
    limits = limits or Limits(concurrency=4)
    return RemoteScorer(
        task,
        target or find_endpoint(settings),
        Limiter(limits),
        backend="endpoint",
        threads=limits.concurrency,
        timeout=settings.request_timeout,
        keeps_results=keeps_results,
        fail_on_error=settings.on_error == "fail",
    )


def run(scorer, *batches):
    """Returns the results for batches of texts or rows, and what the scorer reports."""
    counts = Counter()
    rows = [[row if isinstance(row, tuple) else (row,) for row in batch] for batch in batches]
    results = [result for ready in scorer.stream(rows, counts) for result in ready]
    return results, scorer.report(counts)


def ask(url, rows, **values):
    return run(remote_scorer(url, **values), rows)[0]
