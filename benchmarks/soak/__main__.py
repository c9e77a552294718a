"""Kills the driver, an executor or a Python worker at seeded moments of the scoring job, and fills the cache's disk.

The job runs on a standalone cluster, with its tables on an S3 server, all on loopback. After each fault the job runs
again, and its output must then hold the input's rows with the answers of plain transformers, as a clean run's does.
It needs Linux, and `unshare` for the small disks. The exit code is 1 if any output was wrong.
"""

import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from benchmarks import common
from benchmarks.soak.faults import RUN_KINDS, TARGETS, Soak
from tests.helpers.platforms.object_store import s3_client, s3_server
from tests.helpers.platforms.standalone import standalone_cluster
from tests.helpers.tiny import TinyModels

# A worker daemon gets a disk for the node's cache that only it and its children see, and that goes away with them.
ON_A_SMALL_DISK = 'mount -t tmpfs -o size=32m none "$SPARKHF_CACHE_DIR" && exec "$@"'


def with_small_disk(command):
    return ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", ON_A_SMALL_DISK, "sh", *command]


def run_faults(soak, kills):
    """Causes the faults, and returns how many of each target's runs ended in each way, and how many were "wrong"."""
    counts = {target: Counter() for target in (*TARGETS, "full disk")}
    for number in range(kills):
        target = TARGETS[number % len(TARGETS)]
        kind = soak.chance.choice(RUN_KINDS)
        ending = None
        while ending is None:
            soak.make_work(kind)
            ending = soak.run_and_kill(kind, target)
        problem = soak.run_next()
        counts[target].update([ending, "wrong" if problem else "right"])
        common.log_progress(f"{number + 1}: {target}, {kind} run, {ending}; the next run:", problem or "right")
    error = soak.run_on_full_disks()
    problem = soak.run_next()
    counts["full disk"].update(["failed" if error else "went on", "wrong" if problem else "right"])
    common.log_progress("Full disk:", error, "The next run:", problem or "right")
    return counts


def main():
    parser = common.make_parser("benchmarks.soak", __doc__)
    parser.add_argument("--kills", type=int, default=100, help="how many processes are killed")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the moments and of the input's changes")
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    folder = Path(tempfile.mkdtemp(prefix="sparkhf-soak-"))
    common.log_progress(f"The logs are in {folder}, which is kept if anything goes wrong.")
    started = time.monotonic()
    with (
        s3_server(folder / "s3") as endpoint,
        standalone_cluster(folder, endpoint, wrap_worker=with_small_disk) as cluster,
        closing(Soak(cluster, s3_client(endpoint), TinyModels(folder / "models"), options.seed)) as soak,
    ):
        soak.measure_clean_runs()
        common.log_progress("Seconds of a clean run:", soak.clean_seconds)
        counts = run_faults(soak, options.kills)
    columns = {"The run went on": "went on", "It failed": "failed", "Next run right": "right", "Wrong": "wrong"}
    rows = [[target, *(count[name] for name in columns.values())] for target, count in counts.items()]
    common.print_table(["Fault", *columns], rows)
    print(f"\nSeed {options.seed}, in {(time.monotonic() - started) / 60:.0f} minutes.")
    if any(count["wrong"] for count in counts.values()):
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
