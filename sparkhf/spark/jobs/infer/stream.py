"""Follows a Delta table with Structured Streaming, and has the job run whenever it changes.

The streaming query only tells when to run. What is done is read from the output and its last commit, as in any run, so
there is no streaming checkpoint that could disagree with them, and updates and deletes count as well as appends.
"""

import re
import time
from collections.abc import Callable
from contextlib import suppress

from pyspark.errors import StreamingQueryException
from pyspark.sql import DataFrame
from pyspark.sql.streaming import StreamingQuery

from sparkhf.spark.cluster.connect import is_remote
from sparkhf.spark.io.tables import Input, Table

TRIGGER_SECONDS = 5


def follow_table(source: Input, run: Callable[[Input], None], continuous: bool) -> None:
    """Calls `run` on `source`, and again on the table's newest version whenever that changes.

    Returns when the stream is stopped or, unless it is `continuous`, when the output has caught up.
    """
    follower = _TableFollower(source, run, continuous)
    run(source)
    with suppress(KeyboardInterrupt):
        # Spark Connect would run foreachBatch on its server, which has neither the model nor the job.
        if is_remote(follower.spark):
            follower.poll()
        else:
            follower.stream()


def is_interruption(error: BaseException | None) -> bool:
    """Returns whether the error comes of an interrupted JVM thread, which is how Spark stops a query during a run.

    Spark takes that for a failure once the run has wrapped it in an error of its own.
    """
    if error is None:
        return False
    is_named = re.search(r"java\.[\w.]+\.(Interrupted|InterruptedIO|ClosedByInterrupt)Exception", str(error))
    return bool(is_named) or is_interruption(error.__context__)


class _TableFollower:
    """Watches a Delta table, and starts a run when it has a new commit.

    Attributes:
        processed: The input as the last run read it.
        failures: The errors that runs raised, of which py4j would pass on only the text.
    """

    def __init__(self, source: Input, run: Callable[[Input], None], continuous: bool) -> None:
        self.spark = source.rows.sparkSession
        self.table_name = source.reference or ""
        self.run = run
        self.continuous = continuous
        self.processed = source
        self.failures: list[Exception] = []

    def poll(self) -> None:
        """Looks for new commits from the driver, with no streaming query."""
        self._catch_up()
        while self.continuous:
            time.sleep(TRIGGER_SECONDS)
            self._catch_up()

    def stream(self) -> None:
        """Lets a streaming query trigger the runs, and starts a new query if a change of the table ends it."""
        while True:
            starting_version = self.processed.version
            query = self._start_query()
            try:
                # The wait is in steps, so that Python sees Ctrl-C.
                while not query.awaitTermination(1):
                    pass
                return
            except StreamingQueryException:
                if self.failures and is_interruption(self.failures[0]):
                    return
                if self.failures:
                    raise self.failures[0] from None
                # Delta ends a query when the table's columns change. With no new version, the cause is another.
                self._catch_up()
                if self.processed.version == starting_version:
                    raise
            finally:
                query.stop()

    def _start_query(self) -> StreamingQuery:
        table = self.processed.table
        assert table
        reader = self.spark.readStream.format("delta")
        reader = reader.options(startingVersion=self.processed.version, skipChangeCommits=True)
        # A run covers all that is new, so one batch should too.
        reader = reader.option("maxFilesPerTrigger", 2**31 - 1)
        new_rows = reader.load(table.path) if table.path else reader.table(self.table_name)
        writer = new_rows.writeStream.foreachBatch(self._catch_up)
        if self.continuous:
            return writer.trigger(processingTime=f"{TRIGGER_SECONDS} seconds").start()
        return writer.trigger(availableNow=True).start()

    def _catch_up(self, batch: DataFrame | None = None, batch_id: int = 0) -> None:
        """Starts a run if the table has changed since the last one. It ignores what foreachBatch passes."""
        try:
            latest = Table(self.spark, self.table_name).read()
            if latest.commit != self.processed.commit:
                self.run(latest)
                self.processed = latest
        except Exception as error:
            self.failures.append(error)
            raise
