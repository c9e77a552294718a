"""The soak test's Spark driver, which is a process of its own so that it can be killed.

It lives through many runs, since starting it takes longer than a run. Its parent sends it calls through a pipe.
"""

import json
import multiprocessing
import os
import traceback
from dataclasses import asdict

import psutil

from tests.helpers.platforms.processes import kill_tree
from tests.helpers.spark.commands import users_environment


def score(spark, **settings):
    import sparkhf

    return asdict(sparkhf.score_table(**settings))


def run_sql(spark, statement):
    return [row.asDict(recursive=True) for row in spark.sql(statement).collect()]


def serve(pipe, environment, log_file):
    """Joins the cluster, and answers each call with its result and None, or with None and the error."""
    with open(log_file, "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.update(environment, PYSPARK_PYTHON=environment["CLUSTER_PYTHON"])
    os.chdir(environment["HOME"])
    import sparkhf

    spark = sparkhf.spark_session(json.loads(environment["CLUSTER_SETTINGS"]))
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((function(spark, **arguments), None))
        except Exception as error:  # noqa: BLE001 - A run may fail in any way once one of its processes is killed.
            traceback.print_exc()
            pipe.send((None, f"{type(error).__name__}: {str(error)[:2000]}"))


class Driver:
    """Starts a driver on the cluster, and has it run `score` or `run_sql`."""

    def __init__(self, cluster):
        context = multiprocessing.get_context("spawn")
        self.pipe, their_end = context.Pipe()
        environment = users_environment(**cluster.driver_environment())
        process = context.Process(target=serve, args=(their_end, environment, cluster.nodes / "driver/log"))
        process.start()
        their_end.close()
        self.process = psutil.Process(process.pid)

    def start(self, function, **arguments):
        self.pipe.send((function, arguments))

    def has_finished(self, within_seconds):
        return self.pipe.poll(within_seconds)

    def finish(self):
        """Waits for the call that was started, and returns its result and its error, of which one is None."""
        if not self.has_finished(within_seconds=1200):
            raise TimeoutError("The driver has not answered for 20 minutes.")
        return self.pipe.recv()

    def call(self, function, **arguments):
        """Returns the result of a call that must not fail."""
        self.start(function, **arguments)
        result, error = self.finish()
        if error:
            raise RuntimeError(error)
        return result

    def kill(self):
        kill_tree(self.process)
