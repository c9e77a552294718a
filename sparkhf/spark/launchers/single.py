"""One rank in one Spark task, so that it has an executor's cores and GPU and not the driver's."""

import os

from pyspark import TaskContext
from pyspark.sql import SparkSession

from sparkhf.training.supervisor import Assignment, Seat, supervise


def launch(spark: SparkSession, assignment: Assignment) -> None:
    def task(_: int) -> None:
        supervise(assignment, Seat("single", gpu=task_gpu()), os.environ)

    spark.sparkContext.parallelize([0], 1).foreach(task)


def task_gpu() -> str | None:
    context = TaskContext.get()
    gpus = context.resources().get("gpu") if context else None
    return gpus.addresses[0] if gpus else None
