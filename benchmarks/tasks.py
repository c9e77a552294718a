"""Times each task in sparkhf's engine, beside the pipeline or sentence-transformers at its best batch size.

Everything runs on one thread, without Spark. It also compares the quality of "fast" with that of "exact".
"""

import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import transformers

from benchmarks import common
from benchmarks.data import add_data_argument, require_files
from benchmarks.task_cases import CASES
from sparkhf.engine.runtime.process import set_up_process
from tests.helpers.reference import embeddings, open_scorer


def unit_embeddings(results):
    vectors = embeddings(results)
    return vectors / np.linalg.norm(vectors, axis=1)[:, None]


def describe_quality(case, exact_results, fast_results, labels):
    """Returns the case's metric for both precisions or, if it has none, how closely "fast" agrees with "exact"."""
    rows = len(exact_results)
    if case.metric:
        exact_points = 100 * case.metric(exact_results, labels)
        fast_points = 100 * case.metric(fast_results, labels)
        return f"{exact_points:.2f}, {fast_points:.2f} on {rows:,} rows"
    if "embedding" in exact_results[0]:
        cosines = (unit_embeddings(exact_results) * unit_embeddings(fast_results)).sum(axis=1)
        return f"cosine {cosines.mean():.4f}"
    equal = sum(exact["label"] == fast["label"] for exact, fast in zip(exact_results, fast_results, strict=True))
    return f"{equal} of {rows} labels kept"


def describe_speedup(peer_seconds, sparkhf_seconds):
    """Returns the median and the range of the speedups, given the seconds of each repeat."""
    speedups = np.divide(peer_seconds, sparkhf_seconds)
    return f"{np.median(speedups):.2f}x ({speedups.min():.2f}-{speedups.max():.2f})"


def measure_case(case_name, folder, options):
    """Returns the case's row of the results table."""
    case = CASES[case_name]
    rows, labels = case.read(*(options.data / file for file in case.files))
    timed_rows = rows[: case.timed_rows]
    model = case.find_model(Path(folder, case_name))
    run_peer = case.load_peer(model)
    exact = open_scorer(model, precision="exact", **case.options)
    # Random weights leave every row a close call, so such a model shows only what int8 itself gains.
    fast = open_scorer(model, precision="int8" if case.random_config else "fast", **case.options)
    has_lower_precision = fast.plan.precision != "fp32"

    # The first call warms the peer up.
    run_peer(timed_rows[:2], 1)
    seconds_by_batch_size = {size: common.time_call(run_peer, timed_rows, size) for size in case.batch_sizes}
    best_batch_size = min(seconds_by_batch_size, key=seconds_by_batch_size.get)
    common.log_progress(case_name, "peer's seconds by batch size", seconds_by_batch_size, fast.plan)

    implementations = {"peer": partial(run_peer, batch_size=best_batch_size), "exact": exact.score}
    if has_lower_precision:
        implementations["fast"] = fast.score
    seconds = {name: [] for name in implementations}
    for repeat in range(options.repeats):
        for name in common.order_for_repeat(implementations, repeat):
            seconds[name].append(common.time_call(implementations[name], timed_rows))

    peer_rate = len(timed_rows) / np.median(seconds["peer"])
    cells = [case_name, f"{peer_rate:.3g} at batch {best_batch_size}"]
    cells.append(describe_speedup(seconds["peer"], seconds["exact"]))
    if not has_lower_precision:
        return [*cells, "as `exact`", ""]
    quality = describe_quality(case, exact.score(rows), fast.score(rows), labels)
    return [*cells, describe_speedup(seconds["peer"], seconds["fast"]), quality]


def main():
    parser = common.make_parser("benchmarks.tasks", __doc__)
    common.add_cases_argument(parser, CASES)
    parser.add_argument("--repeats", type=int, default=3, help="how often each implementation is timed")
    add_data_argument(parser, [file for case in CASES.values() for file in case.files])
    options = parser.parse_args()
    case_names = common.selected_cases(parser, options, CASES)
    require_files(parser, options.data, [file for name in case_names for file in CASES[name].files])

    set_up_process(threads=1)
    transformers.logging.set_verbosity_error()
    print(common.describe_machine())
    print(common.markdown_table(["Task", "Peer, rows/s", "`exact`", "`fast`", "Metric: `exact`, `fast`"]))
    with tempfile.TemporaryDirectory(prefix="sparkhf-benchmark-") as folder:
        os.environ["SPARKHF_CACHE_DIR"] = folder
        for name in case_names:
            if name == "answers" and "question-answering" not in transformers.pipelines.get_supported_tasks():
                common.log_progress('The case "answers" is skipped, since only transformers 4 has its pipeline.')
            else:
                print(common.markdown_row(measure_case(name, folder, options)), flush=True)


if __name__ == "__main__":
    main()
