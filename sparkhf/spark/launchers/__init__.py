"""Starts a gang of ranks on Spark. A new launcher is one file here, one entry in LAUNCHERS, and its Gang."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from sparkhf.distributed.network import why_not_usable
from sparkhf.distributed.supervisor import Assignment
from sparkhf.errors import RankError, UsageError, first_line
from sparkhf.spark.cluster.executors import on_executors
from sparkhf.spark.cluster.resources import gpu_share, scheduled_slots, task_cpus
from sparkhf.spark.cluster.session import allocates_dynamically, is_local
from sparkhf.spark.launchers import horovod, single, torch

LAUNCHERS = {"horovod": horovod.launch, "torch": torch.launch, "single": single.launch}
INSTALL = {"horovod": "build it with scripts/build-horovod.sh", "deepspeed": 'pip install "sparkhf[deepspeed]"'}


@dataclass(frozen=True)
class Launch:
    launcher: str
    workers: int
    threads: int
    interfaces: tuple[str, ...] = ()

    def run(self, spark: SparkSession, work: Callable[[Any], None], folder: Path, device: str = "auto") -> None:
        """Calls `work` with its Gang on every rank, and raises the first failure. `folder` is shared and new."""
        nccl = {name: value for name, value in os.environ.items() if name.startswith(("NCCL_", "TORCH_NCCL_"))}
        assignment = Assignment(
            work, folder, self.workers, self.threads, device, gpu_share(spark), self.interfaces, nccl
        )
        try:
            LAUNCHERS[self.launcher](spark, assignment)
        except (PySparkException, Py4JJavaError, RuntimeError) as error:
            # A supervisor never raises, so one was lost, and the others' failures only follow from that.
            cause = error.java_exception.getMessage() if isinstance(error, Py4JJavaError) else error
            raise RankError(
                f"The launcher {self.launcher} lost a rank, or could not start: {first_line(cause)}"
            ) from error
        assignment.raise_failure()


def plan_launch(
    spark: SparkSession,
    launcher: str,
    workers: int | None,
    most_useful: int,
    packages: Sequence[str] = (),
    interfaces: Sequence[str] = (),
) -> Launch:
    """Settles "auto" and the defaults, and refuses what would wait for ever or fail on every rank.

    `packages` are those that the executors must have, besides the launcher's own.
    """
    slots = scheduled_slots(spark, workers or 1)
    if workers is None:
        # On one machine, threads beat processes, which must also exchange gradients.
        alone = launcher == "single" or (is_local(spark) and launcher == "auto" and not packages)
        workers = 1 if alone else max(1, min(slots, most_useful))
    if workers > slots:
        raise UsageError(
            f'"workers" is {workers}, but the cluster has {slots} task slot(s), and all workers must run at once. '
            "Ask for fewer, or add cores."
        )
    if launcher == "auto" and workers == 1:
        launcher = "single"
    elif launcher == "auto":
        launcher = "torch" if _lacking(spark, "horovod") else "horovod"
    elif launcher == "horovod":
        _require(spark, "horovod")
    for package in packages:
        _require(spark, package, on_driver=False)
    if launcher == "torch" and allocates_dynamically(spark):
        raise UsageError(
            "TorchDistributor cannot run with spark.dynamicAllocation.enabled. Turn it off, or use Horovod."
        )
    if interfaces:
        _check_interfaces(spark, interfaces, on_driver=launcher == "horovod")
    threads = task_cpus(spark) * (slots // workers if is_local(spark) else 1)
    return Launch(launcher, workers, threads, tuple(interfaces))


def _check_interfaces(spark: SparkSession, interfaces: Sequence[str], on_driver: bool) -> None:
    problems = on_executors(spark, lambda _: why_not_usable(interfaces))
    for problem in filter(None, [*problems, on_driver and why_not_usable(interfaces)]):
        raise UsageError(f'"interfaces" cannot be used: {problem}')


def _lacking(spark: SparkSession, package: str, on_driver: bool = True) -> str | None:
    if on_driver and find_spec(package) is None:
        return "the driver"
    found = on_executors(spark, lambda _: find_spec(package) is not None)
    return None if all(found) else "the executors"


def _require(spark: SparkSession, package: str, on_driver: bool = True) -> None:
    if where := _lacking(spark, package, on_driver):
        raise UsageError(f"{package} is not installed on {where}. To install it: {INSTALL[package]}")
