"""Starts a group of processes (ranks) in Spark tasks, all at once, for training or for scoring.

A new launcher needs a module here with a function `launch`, an entry in LAUNCHERS, and a process group in
sparkhf/distributed/process_groups.py.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from sparkhf.distributed.network import why_interfaces_unusable
from sparkhf.distributed.shared_paths import SharedPath
from sparkhf.distributed.supervisor import Assignment
from sparkhf.errors import RankError, UsageError, first_line
from sparkhf.spark.cluster.executors import run_on_executors
from sparkhf.spark.cluster.resources import gpu_share, scheduled_slots, task_cpus
from sparkhf.spark.cluster.session import allocates_dynamically, is_local
from sparkhf.spark.launchers import horovod, single, torch

LAUNCHERS = {"horovod": horovod.launch, "torch": torch.launch, "single": single.launch}
INSTALL_HINTS = {"horovod": "build it with scripts/build-horovod.sh", "deepspeed": 'pip install "sparkhf[deepspeed]"'}


@dataclass(frozen=True)
class Launch:
    """A plan for starting ranks, which can be run any number of times. `plan_launch` makes one that fits the cluster.

    Attributes:
        launcher: The name of the launcher, which is a key of LAUNCHERS.
        workers: The number of ranks.
        threads: The number of CPU threads that each rank computes with.
        interfaces: The network interfaces that the ranks must use, if the user named any.
    """

    launcher: str
    workers: int
    threads: int
    interfaces: tuple[str, ...] = ()

    def run(self, spark: SparkSession, work: Callable[[Any], None], folder: SharedPath, device: str = "auto") -> None:
        """Calls `work` on every rank with that rank's process group, and raises the first failure.

        `folder` takes the ranks' messages. All nodes must share it, and no earlier launch may have used it.
        """
        nccl_variables = {
            name: value for name, value in os.environ.items() if name.startswith(("NCCL_", "TORCH_NCCL_"))
        }
        assignment = Assignment(
            work=work,
            folder=folder,
            size=self.workers,
            threads=self.threads,
            device=device,
            gpu_share=gpu_share(spark),
            interfaces=self.interfaces,
            environment=nccl_variables,
        )
        try:
            LAUNCHERS[self.launcher](spark, assignment)
        except (PySparkException, Py4JJavaError, RuntimeError) as error:
            # A supervisor never raises. So one was lost, and the failures that the others report only follow from that.
            cause = error.java_exception.getMessage() if isinstance(error, Py4JJavaError) else error
            raise RankError(
                f"The launcher {self.launcher} lost a rank, or could not start: {first_line(cause)}"
            ) from error
        assignment.raise_failure()


def plan_launch(
    spark: SparkSession,
    launcher: str,
    workers: int | None,
    max_useful_workers: int,
    packages: Sequence[str] = (),
    interfaces: Sequence[str] = (),
) -> Launch:
    """Returns a launch that fits the cluster, with "auto" and the defaults resolved.

    Args:
        spark: The session whose executors will run the ranks.
        launcher: The name of a launcher, or "auto".
        workers: The number of ranks, or None for the default.
        max_useful_workers: The largest number of ranks that the job gains from. It limits only the default.
        packages: The packages that the executors must have, besides the launcher's.
        interfaces: The network interfaces that the ranks must use.

    Raises:
        UsageError: The launch would wait for ever, or would fail on every rank.
    """
    slots = scheduled_slots(spark, workers or 1)
    if workers is None:
        # On one machine, threads beat processes, which must also exchange gradients.
        uses_one_rank = launcher == "single" or (is_local(spark) and launcher == "auto" and not packages)
        workers = 1 if uses_one_rank else max(1, min(slots, max_useful_workers))
    if workers > slots:
        raise UsageError(
            f'"workers" is {workers}, but the cluster has {slots} task slot(s), and all workers must run at once. '
            "Ask for fewer, or add cores."
        )
    launcher = _resolve_launcher(spark, launcher, workers)
    for package in packages:
        _require_package(spark, package, on_driver=False)
    if launcher == "torch" and allocates_dynamically(spark):
        raise UsageError(
            "TorchDistributor cannot run with spark.dynamicAllocation.enabled. Turn it off, or use Horovod."
        )
    if interfaces:
        _check_interfaces(spark, interfaces, on_driver=launcher == "horovod")
    # In local mode, the ranks also take the cores of the task slots that stay empty.
    slots_per_rank = slots // workers if is_local(spark) else 1
    return Launch(launcher, workers, threads=task_cpus(spark) * slots_per_rank, interfaces=tuple(interfaces))


def _resolve_launcher(spark: SparkSession, launcher: str, workers: int) -> str:
    """Returns the launcher to use, which is never "auto". Raises UsageError if Horovod is asked for and is missing."""
    if launcher == "auto":
        if workers == 1:
            return "single"
        return "torch" if _find_where_missing(spark, "horovod") else "horovod"
    if launcher == "horovod":
        _require_package(spark, "horovod")
    return launcher


def _check_interfaces(spark: SparkSession, interfaces: Sequence[str], on_driver: bool) -> None:
    """Raises UsageError if the executors, or with `on_driver` the driver, cannot use the network interfaces."""
    reasons = run_on_executors(spark, lambda _: why_interfaces_unusable(interfaces))
    if on_driver:
        reasons.append(why_interfaces_unusable(interfaces))
    problems = [reason for reason in reasons if reason]
    if problems:
        raise UsageError(f'"interfaces" cannot be used: {problems[0]}')


def _find_where_missing(spark: SparkSession, package: str, on_driver: bool = True) -> str | None:
    """Returns "the driver" or "the executors" if the package is missing there, and otherwise None."""
    if on_driver and find_spec(package) is None:
        return "the driver"
    is_installed = run_on_executors(spark, lambda _: find_spec(package) is not None)
    return None if all(is_installed) else "the executors"


def _require_package(spark: SparkSession, package: str, on_driver: bool = True) -> None:
    """Raises UsageError if the package is missing on the executors, or with `on_driver` on the driver."""
    missing_on = _find_where_missing(spark, package, on_driver)
    if missing_on:
        raise UsageError(f"{package} is not installed on {missing_on}. To install it: {INSTALL_HINTS[package]}")
