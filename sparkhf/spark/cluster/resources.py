"""How many tasks the cluster runs at once, and what each gets of a GPU."""

import time

from pyspark import TaskContext
from pyspark.sql import SparkSession
from pyspark.sql import functions as sql

from sparkhf.spark.cluster import compat
from sparkhf.spark.cluster.connect import is_remote
from sparkhf.spark.cluster.session import allocates_dynamically, cluster_setting, is_local

TASK_GPUS = "spark.task.resource.gpu.amount"
EXECUTOR_GPUS = "spark.executor.resource.gpu.amount"
SECONDS_FOR_EXECUTORS = 20
# Several tasks a slot give progress to report and even out slow nodes; too many give tiny files.
TASKS_PER_SLOT = 32
LEAST_TASK_ROWS = 200
MOST_TASK_ROWS = 100_000


def _number(spark: SparkSession, name: str, default: float) -> float:
    return float(cluster_setting(spark, name) or default)


def task_cpus(spark: SparkSession) -> int:
    return int(_number(spark, "spark.task.cpus", 1))


def gpu_share(spark: SparkSession) -> float:
    return min(_number(spark, TASK_GPUS, 0) or 1, 1)


def task_gpu() -> str | None:
    """The address of the GPU that Spark gave the running task."""
    context = TaskContext.get()
    gpus = context.resources().get("gpu") if context else None
    return gpus.addresses[0] if gpus and gpus.addresses else None


def task_slots(spark: SparkSession) -> int:
    """Counts executors that dynamic allocation may still add."""
    cpus = task_cpus(spark)
    gpus = _number(spark, TASK_GPUS, 0)
    by_gpus = gpus and not is_remote(spark)
    if not allocates_dynamically(spark):
        return max(1, scheduled_slots(spark) if by_gpus else _cores(spark) // cpus)
    now = _registered_slots(spark) if by_gpus else _cores(spark) // cpus
    each = slots_per_executor(_number(spark, "spark.executor.cores", 0), cpus, _number(spark, EXECUTOR_GPUS, 0), gpus)
    return max(1, now, int(_number(spark, "spark.dynamicAllocation.maxExecutors", 0)) * each)


def _cores(spark: SparkSession) -> int:
    if not is_remote(spark):
        return spark.sparkContext.defaultParallelism
    # A range has a partition for each.
    return spark.range(100_000).select(sql.spark_partition_id()).distinct().count()


def slots_per_executor(cores: float, task_cores: int, gpus: float, task_gpus: float) -> int:
    limits = [cores // task_cores] if cores else []
    if task_gpus:
        # A task's share of a GPU never spans two.
        limits.append(gpus * int(1 / task_gpus) if task_gpus < 1 else gpus // task_gpus)
    return int(min(limits, default=1))


def scheduled_slots(spark: SparkSession, wanted: int = 1) -> int:
    """The scheduler's own count, which spark.default.parallelism does not sway. Waits a while for `wanted`."""
    if allocates_dynamically(spark):
        return task_slots(spark)
    deadline = time.monotonic() + (0 if is_local(spark) else SECONDS_FOR_EXECUTORS)
    while (slots := _registered_slots(spark)) < wanted and time.monotonic() < deadline:
        time.sleep(0.5)
    return slots


def _registered_slots(spark: SparkSession) -> int:
    context = compat.java_context(spark).sc()
    return context.maxNumConcurrentTasks(context.resourceProfileManager().defaultResourceProfile())


def task_count(rows: int, slots: int, most_waves: int = TASKS_PER_SLOT) -> int:
    """A whole number of waves over the cluster's slots, whatever the input's file layout."""
    waves = max(min(rows // (slots * LEAST_TASK_ROWS), most_waves), -(-rows // (slots * MOST_TASK_ROWS)))
    return max(1, min(rows, slots * max(1, waves)))
