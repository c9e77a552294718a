"""sparkhf's engine without Spark, in one process for each core, to see what Spark costs."""

import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context

from benchmarks import CLASSIFIER


@cache
def _scorer(precision):
    from sparkhf.engine.runtime.process import set_up_process
    from sparkhf.engine.scorer import Scorer
    from sparkhf.engine.specify import build_spec
    from sparkhf.models import resolve_model
    from sparkhf.settings.model import ModelSettings

    set_up_process(threads=1)
    settings = ModelSettings(model=CLASSIFIER, precision=precision)
    with resolve_model(settings) as resolved:
        return Scorer(resolved.folder, build_spec(resolved, settings, {})[0])


def _score(precision, texts):
    _scorer(precision).score([(text,) for text in texts])


class BareEngine:
    def __init__(self, cores):
        self.processes = [ProcessPoolExecutor(1, get_context("spawn")) for _ in range(cores)]

    def seconds(self, precision, shares):
        start = time.perf_counter()
        for running in [
            each.submit(_score, precision, share) for each, share in zip(self.processes, shares, strict=True)
        ]:
            running.result()
        return time.perf_counter() - start

    def close(self):
        for process in self.processes:
            process.shutdown()
