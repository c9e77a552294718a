"""The launcher "single", which starts one rank in one Spark task."""

import os

from pyspark.sql import SparkSession

from sparkhf.distributed.rank_info import RankInfo
from sparkhf.distributed.supervisor import Assignment, supervise
from sparkhf.spark.cluster.resources import task_gpu


def launch(spark: SparkSession, assignment: Assignment) -> None:
    """Runs the rank's supervisor in a Spark task, so the rank has an executor's cores and GPU, not the driver's."""

    def supervise_rank(_: int) -> None:
        supervise(assignment, RankInfo("single", gpu=task_gpu()), os.environ)

    spark.sparkContext.parallelize([0], numSlices=1).foreach(supervise_rank)
