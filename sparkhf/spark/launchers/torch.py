"""Ranks through Spark's TorchDistributor: a barrier stage, whose tasks agree on rank 0's address."""

import os
from collections.abc import Callable, Iterator
from typing import Any

from pyspark import BarrierTaskContext
from pyspark.sql import SparkSession

from sparkhf.distributed.rank_info import RankInfo
from sparkhf.distributed.supervisor import Assignment, supervise
from sparkhf.spark.cluster.resources import task_gpu
from sparkhf.spark.cluster.session import stays_on_loopback
from sparkhf.spark.launchers.patches import patched, restoring_environment

GPU_MASK = "CUDA_VISIBLE_DEVICES"


def launch(spark: SparkSession, assignment: Assignment) -> None:
    from pyspark.ml.torch import distributor

    loopback = stays_on_loopback(spark)

    # In place of torchrun, which takes seconds to start and listens on every interface.
    def run_rank(*_: Any) -> None:
        context = BarrierTaskContext.get()
        rank = context.partitionId()
        hosts = [task.address.rpartition(":")[0] for task in context.getTaskInfos()]
        rank_info = RankInfo("torch", rank, hosts[:rank].count(hosts[rank]), task_gpu(), hosts.count(hosts[rank]))
        environment = {name: value for name, value in os.environ.items() if name != GPU_MASK}
        if (mask := environment.pop(f"SPARKHF_{GPU_MASK}", None)) is not None:
            environment[GPU_MASK] = mask
        supervise(assignment, rank_info, {**environment, "MASTER_ADDR": "127.0.0.1"} if loopback else environment)

    class Distributor(distributor.TorchDistributor):
        def _get_spark_task_function(self, *arguments: Any, **keywords: Any) -> Callable[..., Any]:
            return _leaving_no_trace(super()._get_spark_task_function(*arguments, **keywords))

    # The log server, too, listens on every interface, and a rank's news comes through the shared folder.
    with patched(distributor, "LogStreamingServer", _NoLogServer):
        ranks = Distributor(assignment.size, local_mode=False, use_gpu=False)
        ranks.logger = ranks.logger.getChild("sparkhf")
        ranks.logger.setLevel("WARNING")
        ranks._run("sparkhf.distributed.rank", run_rank)


def _leaving_no_trace(task: Callable[..., Any]) -> Callable[..., Any]:
    """The task sets ranks' variables and hides all GPUs, in a Python worker that Spark will use again."""

    def restoring(rows: Any) -> Iterator[Any]:
        with restoring_environment():
            if GPU_MASK in os.environ:
                os.environ[f"SPARKHF_{GPU_MASK}"] = os.environ[GPU_MASK]
            yield from task(rows)

    return restoring


class _NoLogServer:
    port = -1

    def start(self, spark_host_address: str) -> None:
        pass

    def shutdown(self) -> None:
        pass
