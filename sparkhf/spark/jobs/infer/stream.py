"""Follows a Delta table with Structured Streaming, and has the job run whenever it changes.

The query only tells when. What is done is read from the output and its last commit, as in any run, so there is no
checkpoint that could disagree with them, and updates and deletes count as well as appends.
"""

import time
from collections.abc import Callable
from contextlib import suppress

from pyspark.errors import StreamingQueryException
from pyspark.sql import DataFrame

from sparkhf.spark.cluster.connect import is_remote
from sparkhf.spark.io.tables import Input, Table

SECONDS_BETWEEN_LOOKS = 5
INTERVAL = f"{SECONDS_BETWEEN_LOOKS} seconds"


def follow_table(source: Input, run: Callable[[Input], None], for_ever: bool) -> None:
    """Returns when the query is stopped or, unless `for_ever`, when the output has caught up."""
    spark = source.rows.sparkSession
    name = source.reference or ""
    done = source
    failures: list[Exception] = []

    def catch_up(batch: DataFrame | None = None, number: int = 0) -> None:
        nonlocal done
        try:
            if (now := Table(spark, name).read()).commit != done.commit:
                run(now)
                done = now
        except Exception as error:
            failures.append(error)  # py4j would pass on only its text
            raise

    run(source)
    with suppress(KeyboardInterrupt):
        # Spark Connect would run `catch_up` on its server, which has neither the model nor the job.
        while is_remote(spark):
            catch_up()
            if not for_ever:
                return
            time.sleep(SECONDS_BETWEEN_LOOKS)
        while True:
            start = done.version
            table = done.table
            assert table
            reader = spark.readStream.format("delta").options(startingVersion=start, skipChangeCommits=True)
            reader = reader.option("maxFilesPerTrigger", 2**31 - 1)
            writer = (reader.load(table.path) if table.path else reader.table(name)).writeStream.foreachBatch(catch_up)
            query = (writer.trigger(processingTime=INTERVAL) if for_ever else writer.trigger(availableNow=True)).start()
            try:
                # In steps, so that Python sees Ctrl-C.
                while not query.awaitTermination(1):
                    pass
                return
            except StreamingQueryException:
                if failures:
                    raise failures[0] from None
                # Delta ends a query when the table's columns change.
                catch_up()
                if done.version == start:
                    raise
            finally:
                query.stop()
