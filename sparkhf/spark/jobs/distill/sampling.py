"""Draws rows from a table by hash, so that only their content and a seed decide which.

Think of every row as being drawn again and again, at random times and all at the same rate. The first n draws are then
n rows taken uniformly and with replacement. An input that k rows have is first drawn after an exponential time of rate
k, which its hash stands in for. So a larger sample contains a smaller one, and a table that has grown a little gives
mostly the same sample, whose labels are paid for already.
"""

import hashlib
import heapq
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError
from sparkhf.log import logger
from sparkhf.spark.cluster.caching import cached
from sparkhf.spark.io.cells import input_cells
from sparkhf.spark.io.columns import find_column, with_aliases
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.infer.hashing import input_hash
from sparkhf.tasks.base import Columns

HASH = "input_hash"
# A uniform number is made of this many hex digits of a SHA-256, which a double holds exactly.
UNIFORM_DIGITS = 13


@dataclass(frozen=True)
class Population:
    """The rows of a table that have an input.

    Attributes:
        name: What messages call the table.
        rows: Has HASH and the `input_columns`, which are the user's columns under plain names.
        occurrences: Has each distinct HASH and its "count". It is cached.
    """

    name: str
    rows: DataFrame
    input_columns: list[str]
    occurrences: DataFrame

    def draw_distinct(self, count: int, seed: str) -> Counter[str]:
        """Returns the hashes of the first `count` distinct inputs that are drawn, or of all, in that order."""
        return Counter(each for _, each, _ in self._first_draws(count, seed))

    def draw_with_replacement(self, count: int, seed: str) -> Counter[str]:
        """Draws `count` rows, and returns how often each input's hash was drawn."""
        upcoming = self._first_draws(count, seed)  # A sorted list is a heap.
        draws = Counter[str]()
        for _ in range(count):
            time, drawn, rate = upcoming[0]
            draws[drawn] += 1
            digest = hashlib.sha256(f"{seed} {drawn} {draws[drawn]}".encode()).hexdigest()
            uniform = (int(digest[:UNIFORM_DIGITS], 16) + 0.5) / 16**UNIFORM_DIGITS
            heapq.heapreplace(upcoming, (time - math.log(uniform) / rate, drawn, rate))
        return draws

    def _first_draws(self, count: int, seed: str) -> list[tuple[float, str, int]]:
        """Returns the time of the first draw, the hash and the number of rows of the earliest inputs, in that order."""
        digest = sql.sha2(sql.concat(sql.lit(f"{seed} "), HASH), 256)
        uniform = (sql.conv(sql.substring(digest, 1, UNIFORM_DIGITS), 16, 10).cast("double") + 0.5) / 16**UNIFORM_DIGITS
        times = self.occurrences.select((-sql.log(uniform) / sql.col("count")).alias("time"), HASH, "count")
        return [tuple(row) for row in times.orderBy("time", HASH).take(count)]

    @contextmanager
    def fetch(self, draws: Mapping[str, int]) -> Iterator[DataFrame]:
        """Yields a cached row for each drawn input, with HASH, the `input_columns` and its number of "draws"."""
        drawn = self.rows.sparkSession.createDataFrame(list(draws.items()), f"{HASH} string, draws long")
        with cached(self.rows.join(sql.broadcast(drawn), HASH).dropDuplicates([HASH])) as sample:
            if sample.count() < len(draws):
                raise UsageError(f"{self.name} gives other rows each time that it is read. Save it as a table first.")
            yield sample


@contextmanager
def open_population(source: Input, names: Sequence[str], columns: Columns) -> Iterator[Population]:
    """Counts the distinct inputs in the named columns. `columns` says what the teacher reads."""
    cells = [cell.cast("binary") for cell in input_cells(source, names, columns)]
    input_columns = [f"input{index}" for index in range(len(names))]
    values = with_aliases([find_column(source, name) for name in names], input_columns)
    rows = source.rows.select(input_hash(cells).alias(HASH), *values)
    has_input = sql.col(HASH).isNotNull()
    with cached(rows.groupBy(HASH).count()) as occurrences:
        sums = occurrences.agg(sql.sum("count"), sql.sum(sql.when(has_input, sql.col("count"))), sql.count(HASH))
        total, with_input, distinct = (number or 0 for number in sums.collect()[0])
        if not with_input:
            cause = f"all {total:,} are null" if total else "it is empty"
            raise UsageError(f"No row of {source.name} has an input: {cause}.")
        logger.info(f"Of {total:,} rows of {source.name}, {with_input:,} have an input, and {distinct:,} are distinct.")
        yield Population(source.name, rows, input_columns, occurrences.where(has_input))
