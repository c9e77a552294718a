"""Tables by catalog name or by path."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.errors import AnalysisException, IllegalArgumentException, ParseException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError, did_you_mean, first_line
from sparkhf.spark.cluster.connect import is_dataframe, is_remote
from sparkhf.spark.cluster.executors import send_code
from sparkhf.spark.cluster.file_systems import file_system
from sparkhf.spark.cluster.overrides import override_conf
from sparkhf.spark.cluster.session import require_delta, session_with
from sparkhf.spark.io.commits import Commit, read_commits

IN_MEMORY_CATALOG_WARNING = (
    "This session's catalog lives in memory, and forgets its tables when the process ends. Start the session with "
    "spark.sql.catalogImplementation set to hive, or use paths."
)

# A history is read in steps: this many commits, and then this many times as many.
RECENT_COMMITS = 10
HISTORY_GROWTH = 10
# Spark replaces ${...} anywhere in a statement, even inside a quoted path.
SUBSTITUTION = "spark.sql.variable.substitute"


def has_in_memory_catalog(spark: SparkSession) -> bool:
    return spark.conf.get("spark.sql.catalogImplementation") == "in-memory"


def _parts(name: str) -> list[str]:
    return [plain or quoted.replace("``", "`") for quoted, plain in re.findall(r"`((?:[^`]|``)*)`|([^.`\s]+)", name)]


def _joined(parts: list[str]) -> str:
    return ".".join(p if re.fullmatch(r"[A-Za-z]\w*", p, re.ASCII) else f"`{p.replace('`', '``')}`" for p in parts)


def is_path(reference: str) -> bool:
    return "/" in reference or reference.startswith((".", "~"))


@dataclass(frozen=True)
class Input:
    rows: DataFrame
    name: str
    location: str | None = None
    version: int | None = None
    reference: str | None = None  # opens the table again, from any working directory
    table: Table | None = None  # if it is a Delta table

    @property
    def commit(self) -> Commit | None:
        """The commit of the version that is read, if the input is a Delta table and its history has that commit."""
        return self.table.commit(self.version) if self.table and self.version is not None else None

    def feed_has_all_changes(self, since: int) -> bool:
        """Whether the commits after that version, up to the one that is read, are of kinds that the feed shows."""
        assert self.table and self.version is not None
        commits = takewhile(lambda commit: commit.version > since, self.table.commits())
        return all(commit.is_shown_in_feed for commit in commits if commit.version <= self.version)

    def feed(self, since: int) -> DataFrame:
        """The change data feed after that version, up to the one that is read."""
        assert self.table and self.version is not None
        if since == self.version:
            return self.rows.limit(0).withColumn("_change_type", sql.lit(""))
        return self.table.load(readChangeFeed=True, startingVersion=since + 1, endingVersion=self.version)

    def folders(self) -> list[str]:
        """Where the rows come from."""
        return [self.location] if self.location else file_system(self.rows.sparkSession).read_by(self.rows)


class _DeltaBySql:
    """DeltaTable needs a plugin in a Connect server, and these statements do not."""

    def __init__(self, table: Table) -> None:
        self.table = table

    def detail(self) -> DataFrame:
        return self.table.run_sql("DESCRIBE DETAIL")

    def history(self, most: int) -> DataFrame:
        return self.table.run_sql("DESCRIBE HISTORY", f"LIMIT {most}")


class Table:
    """A table that may not exist yet."""

    def __init__(self, spark: SparkSession, reference: str) -> None:
        if as_in_sql := re.fullmatch(r"delta\.`(.*/.*)`", reference, re.IGNORECASE):
            reference = as_in_sql[1].replace("``", "`")
        self.spark = spark
        self.name = reference
        self.file_system = file_system(spark)
        try:
            self.path = self.file_system.qualify(reference) if is_path(reference) else None
            self.exists = self.file_system.holds_files(self.path) if self.path else spark.catalog.tableExists(reference)
        except ParseException:
            raise UsageError(
                f'"{reference}" is not a table name. If it is a path, write it as "./{reference}"; if it is a name '
                "with unusual characters, put it in backticks."
            ) from None
        except (AnalysisException, IllegalArgumentException, Py4JJavaError) as error:
            cause = error.java_exception.getMessage() if isinstance(error, Py4JJavaError) else first_line(error)
            raise UsageError(f"{reference} cannot be reached: {cause}") from None

    def has_file(self, path: str) -> bool:
        return self.file_system.exists(path)

    def beside(self, suffix: str) -> str:
        """The reference of a table in the same folder or schema, with `suffix` after this one's name."""
        if self.path:
            return self.path + suffix
        *above, own = _parts(self.name)
        return _joined([*above, own + suffix])

    @property
    def own_name(self) -> str:
        """The table's name without its folder or schema."""
        return self.path.rpartition("/")[2] if self.path else _parts(self.name)[-1]

    def neighbours(self) -> list[str]:
        """Returns the names in the folder or schema that holds this table, or would hold it."""
        if self.path:
            return self.file_system.folders_in(self.path.rpartition("/")[0])
        schema = _joined(_parts(self.name)[:-1])
        # Not `listTables`, which opens every table of the schema.
        with override_conf(self.spark, SUBSTITUTION, "false"):
            listed = self.spark.sql(f"SHOW TABLES IN {schema}" if schema else "SHOW TABLES")
        return [entry.tableName for entry in listed.collect()]

    @property
    def in_sql(self) -> str:
        return f"delta.`{self.path.replace('`', '``')}`" if self.path else self.beside("")

    def run_sql(self, before: str, after: str = "") -> DataFrame:
        # Delta's parser takes no parameter markers for a table.
        with override_conf(self.spark, SUBSTITUTION, "false"):
            return self.spark.sql(f"{before} {self.in_sql} {after}")

    @cached_property
    def delta(self) -> Any:
        if not self.exists:
            return None
        try:
            if is_remote(self.spark):
                table = _DeltaBySql(self)
                return table if table.history(1).take(1) else None
            return self.as_delta_table()
        except AnalysisException:
            return None

    def as_delta_table(self) -> Any:
        from delta.tables import DeltaTable

        return DeltaTable.forPath(self.spark, self.path) if self.path else DeltaTable.forName(self.spark, self.name)

    @cached_property
    def detail(self) -> Any:
        return self.delta.detail().first()

    @cached_property
    def _known_commits(self) -> list[Commit]:
        """The newest commits, as they were when first asked for. `commits` adds older ones when it needs them."""
        return read_commits(self.delta.history(RECENT_COMMITS)) if self.delta else []

    def commits(self) -> Iterator[Commit]:
        """Yields the table's history, the newest commit first, and reads little more of it than is asked for."""
        known = self._known_commits
        yielded = 0
        while yielded < len(known):
            yield known[yielded]
            yielded += 1
            if yielded == len(known) >= RECENT_COMMITS and known[-1].version > 0:
                longer = read_commits(self.delta.history(len(known) * HISTORY_GROWTH))
                known += [commit for commit in longer if commit.version < known[-1].version]

    def commit(self, version: int) -> Commit | None:
        """Returns the commit of that version, if the history has it."""
        reached = next((commit for commit in self.commits() if commit.version <= version), None)
        return reached if reached and reached.version == version else None

    @property
    def version(self) -> int | None:
        return self._known_commits[0].version if self._known_commits else None

    def load(self, **options: Any) -> DataFrame:
        reader = self.spark.read.format("delta").options(**options)
        return reader.load(self.path) if self.path else reader.table(self.name)

    @property
    def location(self) -> str | None:
        # On Spark Connect, only the server knows the scheme of a plain path.
        if not self.delta or (self.path and not self.path.startswith("/")):
            return self.path
        return self.file_system.qualify(self.detail.location)

    def read(self, version: int | None = None) -> Input:
        """The table's rows, held at that version, or at its present one if it has versions."""
        if not self.exists:
            raise UsageError(self._why_absent())
        if self.delta:
            version = self.version if version is None else version
            try:
                (rows := self.load(versionAsOf=version)).schema  # noqa: B018 - Spark Connect looks only when asked
            except AnalysisException as error:
                raise UsageError(f"Version {version} of {self.name} cannot be read: {first_line(error)}") from None
            return Input(rows, self.name, self.location, version, self.path or self.name, self)
        if self.path:
            if self.has_file(f"{self.path}/train/_delta_log"):
                raise UsageError(f"{self.name} holds a table for each split. Name one, as in {self.name}/train.")
            raise UsageError(
                f"{self.name} is not a Delta table: it has no _delta_log. Make one of it first, with the "
                'prepare job or as in spark.read.parquet(FILES).write.format("delta").save(PATH).'
            )
        return Input(self.spark.table(self.name), self.name, reference=self.name)

    def _why_absent(self) -> str:
        if self.path:
            return f"There is no table at {self.path}."
        if Path(self.name).is_file():
            return f"{self.name} is a file. Make a Delta table of it first, with the prepare job."
        if Path(self.name).exists():
            return f'The catalog has no table "{self.name}". For the path of that name, write "./{self.name}".'
        *above, table = _parts(self.name)
        schema = _joined(above)
        why = f" {IN_MEMORY_CATALOG_WARNING}" if has_in_memory_catalog(self.spark) else ""
        if schema and not self.spark.catalog.databaseExists(schema):
            return f'The catalog has no schema "{schema}", so no table "{self.name}".{why}'
        known = self.neighbours()
        near = did_you_mean(f"{table}_train" if f"{table}_train" in known else table, known)
        return f'The catalog has no table "{self.name}".{near or why}'


def job_session(*tables: Any) -> SparkSession:
    """The session, with Delta, for a job on these names, paths and DataFrames. None stands for no table."""
    for table in tables:
        if is_dataframe(table) and table.isStreaming:
            raise UsageError("The input is a stream. Score it with predict_udf, and write it with writeStream.")
        if not (is_dataframe(table) or isinstance(table, str | None)):
            raise UsageError(f"The input must be a table name, a path or a Spark DataFrame, not {type(table)}.")
    spark = next((table.sparkSession for table in tables if is_dataframe(table)), None)
    # Spark's default catalog lives in memory, where no table outlasts its job. The shells use Hive's too.
    by_name = any(isinstance(table, str) and not is_path(table) for table in tables)
    spark = spark or session_with({}, defaults={"spark.sql.catalogImplementation": "hive"} if by_name else {})
    require_delta(spark)
    send_code(spark)
    return spark


def read_input(spark: SparkSession, table: DataFrame | str | None) -> Input:
    if table is None:
        raise UsageError("The input must be a table name, a path or a Spark DataFrame, not None.")
    return Table(spark, table).read() if isinstance(table, str) else Input(table, "the DataFrame")
