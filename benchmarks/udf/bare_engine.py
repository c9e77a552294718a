"""Runs sparkhf's engine without Spark, in one process for each core, to show what Spark itself costs."""

import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context

from benchmarks import CLASSIFIER


@cache
def _load_scorer(precision):
    from sparkhf.engine.runtime.process import set_up_process
    from sparkhf.engine.scorer import Scorer
    from sparkhf.engine.specify import build_spec
    from sparkhf.models import resolve_model
    from sparkhf.settings.model import ModelSettings

    set_up_process(threads=1)
    settings = ModelSettings(model=CLASSIFIER, precision=precision)
    with resolve_model(settings) as resolved:
        spec, _ = build_spec(resolved, settings, {})
        return Scorer(resolved.folder, spec)


def _score(precision, texts):
    _load_scorer(precision).score([(text,) for text in texts])


class BareEngine:
    """One process for each core. Each keeps its loaded models between calls, as a Spark worker does."""

    def __init__(self, cores):
        self.processes = [ProcessPoolExecutor(max_workers=1, mp_context=get_context("spawn")) for _ in range(cores)]

    def time_scoring(self, precision, partitions):
        """Scores one partition of texts in each process, and returns the seconds until the last is done."""
        start = time.perf_counter()
        futures = [
            process.submit(_score, precision, texts) for process, texts in zip(self.processes, partitions, strict=True)
        ]
        for future in futures:
            future.result()
        return time.perf_counter() - start

    def close(self):
        for process in self.processes:
            process.shutdown()
