"""Each task in sparkhf's engine, beside the pipeline or sentence-transformers at its best batch size, on one thread."""

import argparse
import os
import tempfile
import time
from functools import partial

import numpy as np
import transformers

from benchmarks.measure import machine, note
from benchmarks.task_cases import CASES
from sparkhf.engine.runtime.process import set_up_process
from tests.helpers.reference import embeddings, open_scorer


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def quality(case, exact, fast, rows, right):
    ours = exact.score(rows)
    rough = fast.score(rows)
    if case.metric:
        return f"{100 * case.metric(ours, right):.2f}, {100 * case.metric(rough, right):.2f} on {len(rows):,} rows"
    if "embedding" in ours[0]:
        one, other = (each / np.linalg.norm(each, axis=1)[:, None] for each in map(embeddings, (ours, rough)))
        return f"cosine {(one * other).sum(axis=1).mean():.4f}"
    return f"{sum(a['label'] == b['label'] for a, b in zip(ours, rough, strict=True))} of {len(rows)} labels kept"


def measure(name, repeats):
    case = CASES[name]
    rows, right = case.data()
    timed = rows[: case.timed_rows]
    peer = case.peer(case.model)
    exact, fast = (open_scorer(case.model, precision=precision, **case.options) for precision in ("exact", "fast"))
    lower = fast.plan.precision != "fp32"
    peer(timed[:2], 1)
    sweep = {size: seconds(partial(peer, timed, size)) for size in case.batch_sizes}
    best = min(sweep, key=sweep.get)
    note(name, "peer's seconds by batch size", sweep, fast.plan)
    ways = [partial(peer, timed, best), *(partial(scorer.score, timed) for scorer in (exact, fast)[: 1 + lower])]
    times = {way: [] for way in ways}
    for repeat in range(repeats):
        for way in ways[:: -1 if repeat % 2 else 1]:
            times[way].append(seconds(way))
    theirs, *ours = (np.array(times[way]) for way in ways)
    cells = [f"{np.median(theirs / own):.2f}x ({min(theirs / own):.2f}-{max(theirs / own):.2f})" for own in ours]
    cells += [quality(case, exact, fast, rows, right)] if lower else ["as `exact`", ""]
    print(f"| {name} | {len(timed) / np.median(theirs):.3g} at batch {best} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tasks", description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    set_up_process(threads=1)
    transformers.logging.set_verbosity_error()
    print(machine())
    print("| Task | Peer, rows/s | `exact` | `fast` | Metric: `exact`, `fast` |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory(prefix="sparkhf-benchmark-") as folder:
        os.environ["SPARKHF_CACHE_DIR"] = folder
        for name in options.cases:
            if name == "answers" and "question-answering" not in transformers.pipelines.get_supported_tasks():
                note("answers is left out: only transformers 4 has its pipeline")
            else:
                measure(name, options.repeats)


if __name__ == "__main__":
    main()
