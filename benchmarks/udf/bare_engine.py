"""Runs sparkhf's engine without Spark, in one process for each core, to show what Spark itself costs.

It can also run the engine of an earlier commit, to show what has been gained since.
"""

import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context

from benchmarks import CLASSIFIER, ROOT

RELEASE = "04a171a"


def extract_release(folder):
    """Writes the files of the first release into a new folder, and returns that. It needs the project's git history."""
    folder.mkdir()
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


@cache
def _load_released_scorer(checkout, precision):
    # Starting this process has imported today's package.
    for name in [name for name in sys.modules if name.partition(".")[0] in ("sparkhf", "tests")]:
        del sys.modules[name]
    sys.path.insert(0, str(checkout))
    from sparkhf.engine.process import set_up_process
    from tests.reference import open_scorer

    set_up_process(1)
    return open_scorer(CLASSIFIER, precision=precision)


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


def _score(checkout, precision, texts):
    scorer = _load_released_scorer(checkout, precision) if checkout else _load_scorer(precision)
    scorer.score([(text,) for text in texts])


class BareEngine:
    """One process for each core. Each keeps its loaded models between calls, as a Spark worker does.

    With a `checkout` of the first release, they run that release's engine.
    """

    def __init__(self, cores, checkout=None):
        self.checkout = checkout
        self.processes = [ProcessPoolExecutor(max_workers=1, mp_context=get_context("spawn")) for _ in range(cores)]

    def time_scoring(self, precision, partitions):
        """Scores one partition of texts in each process, and returns the seconds until the last is done."""
        start = time.perf_counter()
        futures = [
            process.submit(_score, self.checkout, precision, texts)
            for process, texts in zip(self.processes, partitions, strict=True)
        ]
        for future in futures:
            future.result()
        return time.perf_counter() - start

    def close(self):
        for process in self.processes:
            process.shutdown()
