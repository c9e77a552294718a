"""One rank in one Spark task, so that it has an executor's cores and GPU and not the driver's."""

import os

from pyspark.sql import SparkSession

from sparkhf.distributed.rank_info import RankInfo
from sparkhf.distributed.supervisor import Assignment, supervise
from sparkhf.spark.cluster.resources import task_gpu


def launch(spark: SparkSession, assignment: Assignment) -> None:
    def task(_: int) -> None:
        supervise(assignment, RankInfo("single", gpu=task_gpu()), os.environ)

    spark.sparkContext.parallelize([0], 1).foreach(task)
