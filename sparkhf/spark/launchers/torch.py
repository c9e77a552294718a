"""The launcher "torch", which starts the ranks through Spark's TorchDistributor.

TorchDistributor runs a barrier stage, whose tasks agree on rank 0's address.
"""

import os
from collections.abc import Callable, Iterator
from typing import Any

from pyspark import BarrierTaskContext
from pyspark.sql import SparkSession

from sparkhf.distributed.rank_info import RankInfo
from sparkhf.distributed.supervisor import Assignment, supervise
from sparkhf.engine.runtime.devices import VISIBLE_DEVICES
from sparkhf.spark.cluster.resources import task_gpu
from sparkhf.spark.cluster.session import is_single_machine
from sparkhf.spark.launchers.patches import patched, restoring_environment

# TorchDistributor's task hides all GPUs. This variable keeps the executor's value for the rank.
SAVED_VISIBLE_DEVICES = f"SPARKHF_{VISIBLE_DEVICES}"


def launch(spark: SparkSession, assignment: Assignment) -> None:
    """Runs a supervisor for each rank in a barrier stage, and returns when all have ended."""
    from pyspark.ml.torch import distributor as distributor_module

    on_loopback = is_single_machine(spark)

    # This takes the place of torchrun, which needs seconds to start and listens on every interface.
    def supervise_rank(*_: Any) -> None:
        supervise(assignment, _read_rank_info(), _build_rank_environment(on_loopback))

    class Distributor(distributor_module.TorchDistributor):
        """A TorchDistributor whose tasks leave the environment variables as they found them."""

        def _get_spark_task_function(self, *arguments: Any, **keywords: Any) -> Callable[..., Any]:
            return _isolate_environment(super()._get_spark_task_function(*arguments, **keywords))

    # The log server also listens on every interface. It is not needed, since ranks report through the shared folder.
    with patched(distributor_module, "LogStreamingServer", _NoLogServer):
        distributor = Distributor(assignment.size, local_mode=False, use_gpu=False)
        distributor.logger = distributor.logger.getChild("sparkhf")
        distributor.logger.setLevel("WARNING")
        distributor._run("sparkhf.distributed.rank", supervise_rank)


def _read_rank_info() -> RankInfo:
    """Returns the rank info of the running barrier task. Its partition is its rank."""
    context = BarrierTaskContext.get()
    rank = context.partitionId()
    hosts = [task.address.rpartition(":")[0] for task in context.getTaskInfos()]
    host = hosts[rank]
    return RankInfo("torch", rank, local_rank=hosts[:rank].count(host), gpu=task_gpu(), local_size=hosts.count(host))


def _build_rank_environment(on_loopback: bool) -> dict[str, str]:
    """Returns the running task's environment variables, with the executor's GPUs visible again."""
    environment = {name: value for name, value in os.environ.items() if name != VISIBLE_DEVICES}
    if SAVED_VISIBLE_DEVICES in environment:
        environment[VISIBLE_DEVICES] = environment.pop(SAVED_VISIBLE_DEVICES)
    if on_loopback:
        environment["MASTER_ADDR"] = "127.0.0.1"
    return environment


def _isolate_environment(task: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps TorchDistributor's task so that its changes to the environment variables are undone.

    The task sets the rank's variables and hides all GPUs, in a Python worker that Spark will use again.
    """

    def isolated_task(rows: Any) -> Iterator[Any]:
        with restoring_environment():
            if VISIBLE_DEVICES in os.environ:
                os.environ[SAVED_VISIBLE_DEVICES] = os.environ[VISIBLE_DEVICES]
            yield from task(rows)

    return isolated_task


class _NoLogServer:
    """A stand-in for TorchDistributor's LogStreamingServer, which opens no socket."""

    port = -1

    def start(self, spark_host_address: str) -> None:
        pass

    def shutdown(self) -> None:
        pass
