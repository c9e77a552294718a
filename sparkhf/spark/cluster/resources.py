"""Counts the cluster's task slots, finds each task's CPUs and GPU, and chooses the number of tasks for a job.

A *task slot* is the capacity to run a single task, so a cluster runs as many tasks at once as it has slots.
"""

import math
import time

from pyspark import TaskContext
from pyspark.sql import SparkSession
from pyspark.sql import functions as sql

from sparkhf.spark.cluster import compat
from sparkhf.spark.cluster.connect import is_remote
from sparkhf.spark.cluster.session import allocates_dynamically, cluster_setting, is_local

TASK_GPUS_SETTING = "spark.task.resource.gpu.amount"
EXECUTOR_GPUS_SETTING = "spark.executor.resource.gpu.amount"
EXECUTOR_WAIT_SECONDS = 20
# Under dynamic allocation, a stage has tasks for this many times the slots that the cluster has when it starts.
GROWTH_PER_STAGE = 4
# Several tasks for each slot give progress to report and even out slow nodes, but too many give tiny files.
DEFAULT_MAX_WAVES = 32
MIN_TASK_ROWS = 200
MAX_TASK_ROWS = 100_000


def task_cpus(spark: SparkSession) -> int:
    """Returns the number of cores that Spark gives each task."""
    return int(_numeric_setting(spark, "spark.task.cpus", default=1))


def gpu_share(spark: SparkSession) -> float:
    """Returns the fraction of a GPU that Spark gives each task. It is 1 if Spark does not schedule GPUs."""
    gpus_per_task = _numeric_setting(spark, TASK_GPUS_SETTING, default=0)
    return min(gpus_per_task or 1, 1)


def task_gpu() -> str | None:
    """Returns the address of the GPU that Spark gave the running task, or None if there is no such GPU or task."""
    return next(iter(task_gpus()), None)


def task_gpus() -> list[str]:
    """Returns the addresses of all GPUs that Spark gave the running task."""
    context = TaskContext.get()
    gpus = context.resources().get("gpu") if context else None
    return sorted(gpus.addresses) if gpus else []


def present_slots(spark: SparkSession) -> int:
    """Returns the number of task slots that the cluster has now, or that dynamic allocation is sure to give it."""
    # GPUs may allow fewer tasks than the cores do. The scheduler knows, but Spark Connect cannot ask it.
    asks_scheduler = _numeric_setting(spark, TASK_GPUS_SETTING, default=0) and not is_remote(spark)
    if not allocates_dynamically(spark):
        return max(1, scheduled_slots(spark) if asks_scheduler else _count_cores(spark) // task_cpus(spark))
    slots = _count_registered_slots(spark) if asks_scheduler else _count_cores(spark) // task_cpus(spark)
    min_executors = int(_numeric_setting(spark, "spark.dynamicAllocation.minExecutors", default=0))
    return max(1, slots, max(1, min_executors) * _count_executor_slots(spark))


def task_slots(spark: SparkSession) -> int:
    """Returns the number of task slots to plan a stage for.

    Dynamic allocation adds executors only for tasks that wait, so there this is more than the cluster has now. It is
    not all that the cluster may grow to, since platforms allow thousands of executors by default.
    """
    slots = present_slots(spark)
    if not allocates_dynamically(spark):
        return slots
    return max(slots, min(slots * GROWTH_PER_STAGE, _count_allowed_slots(spark)))


def node_cores(spark: SparkSession) -> int | None:
    """Returns how many cores Spark uses beside one set of GPUs, or None if it may use all of a node's."""
    master = cluster_setting(spark, "spark.master") or ""
    if is_local(spark):
        return _count_registered_slots(spark) * task_cpus(spark)
    if master.startswith("k8s:"):
        # A pod sees all cores of its machine, and only its own GPUs.
        return int(_numeric_setting(spark, "spark.executor.cores", default=1))
    return None


def slots_per_executor(cores: float, task_cores: int, gpus: float, gpus_per_task: float) -> int:
    """Returns how many tasks fit in an executor that has `cores` and `gpus`. An amount that is not set is 0."""
    limits = [cores // task_cores] if cores else []
    if gpus_per_task:
        # A task's fraction of a GPU never spans two GPUs.
        limits.append(gpus * int(1 / gpus_per_task) if gpus_per_task < 1 else gpus // gpus_per_task)
    return int(min(limits, default=1))


def scheduled_slots(spark: SparkSession, wanted: int = 1) -> int:
    """Returns the number of task slots as Spark's scheduler counts them, whatever spark.default.parallelism says.

    A cluster's executors may still be starting, so this waits up to EXECUTOR_WAIT_SECONDS for `wanted` slots. Under
    dynamic allocation, it counts on getting them if the cluster may grow that far.
    """
    if allocates_dynamically(spark):
        return max(present_slots(spark), min(wanted, _count_allowed_slots(spark)))
    deadline = time.monotonic() + (0 if is_local(spark) else EXECUTOR_WAIT_SECONDS)
    slots = _count_registered_slots(spark)
    while slots < wanted and time.monotonic() < deadline:
        time.sleep(0.5)
        slots = _count_registered_slots(spark)
    return slots


def task_count(rows: int, slots: int, max_waves: int = DEFAULT_MAX_WAVES) -> int:
    """Returns how many tasks to split `rows` into, whatever the layout of the input's files.

    It is a whole number of waves, each of a task for every slot, unless there are fewer rows than slots. There are
    more than `max_waves` only if a task would otherwise have over MAX_TASK_ROWS rows.
    """
    preferred_waves = min(rows // (slots * MIN_TASK_ROWS), max_waves)
    required_waves = math.ceil(rows / (slots * MAX_TASK_ROWS))
    waves = max(1, preferred_waves, required_waves)
    return max(1, min(rows, slots * waves))


def _numeric_setting(spark: SparkSession, name: str, default: float) -> float:
    return float(cluster_setting(spark, name) or default)


def _count_executor_slots(spark: SparkSession) -> int:
    return slots_per_executor(
        cores=_numeric_setting(spark, "spark.executor.cores", default=0),
        task_cores=task_cpus(spark),
        gpus=_numeric_setting(spark, EXECUTOR_GPUS_SETTING, default=0),
        gpus_per_task=_numeric_setting(spark, TASK_GPUS_SETTING, default=0),
    )


def _count_allowed_slots(spark: SparkSession) -> int:
    """Returns the number of task slots that dynamic allocation may grow the cluster to."""
    max_executors = _numeric_setting(spark, "spark.dynamicAllocation.maxExecutors", default=2**31 - 1)
    return int(max_executors) * _count_executor_slots(spark)


def _count_cores(spark: SparkSession) -> int:
    if not is_remote(spark):
        return spark.sparkContext.defaultParallelism
    # Spark Connect does not tell its default parallelism, but a range has a partition for each core.
    return spark.range(100_000).select(sql.spark_partition_id()).distinct().count()


def _count_registered_slots(spark: SparkSession) -> int:
    """Returns the number of task slots on the executors that have registered with the driver so far."""
    context = compat.java_context(spark).sc()
    return context.maxNumConcurrentTasks(context.resourceProfileManager().defaultResourceProfile())
