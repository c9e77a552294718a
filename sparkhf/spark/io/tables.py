"""Opens tables by catalog name or by path, and reads their rows and their Delta history."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.errors import AnalysisException, ParseException, PySparkException
from pyspark.sql import Column, DataFrame, SparkSession

from sparkhf.errors import UsageError, did_you_mean, first_line
from sparkhf.spark.cluster.connect import is_dataframe, is_remote
from sparkhf.spark.cluster.executors import send_code
from sparkhf.spark.cluster.file_systems import explain_unreachable, file_system, resolve_local_links
from sparkhf.spark.cluster.overrides import run_sql_verbatim
from sparkhf.spark.cluster.planning import INTERPRETED_CONF, ONE_JOB_CONF, tuned
from sparkhf.spark.cluster.session import get_or_start_session, is_local, require_delta
from sparkhf.spark.io import catalogs
from sparkhf.spark.io.commits import Commit, read_commits
from sparkhf.spark.io.readers.documents import DocumentFiles
from sparkhf.spark.io.readers.listing import SkippedFiles
from sparkhf.spark.io.table_names import is_path, join_name, split_name

IN_MEMORY_CATALOG_WARNING = (
    "This session's catalog lives in memory, and forgets its tables when the process ends. Start the session with "
    "spark.sql.catalogImplementation set to hive, or use paths."
)

# A history is read in steps. The first reads this many commits, and each later one this many times as many.
RECENT_COMMITS = 10
HISTORY_GROWTH_FACTOR = 10
# Delta gives these errors for a folder whose log has no commit, as when a first write has failed.
NO_COMMIT = re.compile(r"DELTA_MISSING_DELTA_TABLE|DELTA_TABLE_NOT_FOUND|DELTA_NOT_A_DELTA_TABLE")


@dataclass(frozen=True)
class Input:
    """The rows that a job reads, and where they come from.

    Attributes:
        rows: The rows. Those of a Delta table stay at `version`, whatever is committed later.
        name: What messages call the input.
        location: The path of the table or files, if it is known.
        version: The version that is read, if the input is a Delta table.
        reference: The path or catalog name that opens the table again, from any working directory.
        table: The table, if the input is a Delta table.
        skipped_files: The files in the input's folder or pattern that are not read.
        warnings: The warnings that were logged when the files were opened.
        files: The files that the rows stand for, if they are documents that the job is to read itself.
        read_errors: For a column that is null where a document cannot be read, an expression for the cause.
    """

    rows: DataFrame
    name: str
    location: str | None = None
    version: int | None = None
    reference: str | None = None
    table: Table | None = None
    skipped_files: Sequence[SkippedFiles] = ()
    warnings: Sequence[str] = ()
    files: DocumentFiles | None = None
    read_errors: Mapping[str, Column] = field(default_factory=dict)

    @property
    def commit(self) -> Commit | None:
        """The commit of the version that is read, if the input is a Delta table and its history has that commit."""
        return self.table.commit(self.version) if self.table and self.version is not None else None

    def commits_since(self, since: int) -> list[Commit]:
        """Returns the commits after version `since`, up to `version`, the newest first."""
        assert self.table and self.version is not None
        commits = takewhile(lambda commit: commit.version > since, self.table.commits())
        return [commit for commit in commits if commit.version <= self.version]

    def read_change_feed(self, since: int) -> DataFrame:
        """Returns the change data feed after version `since`, up to `version`."""
        assert self.table and self.version is not None
        return self.table.load(readChangeFeed=True, startingVersion=since + 1, endingVersion=self.version)

    def folders(self) -> list[str]:
        """Returns the paths that the rows are read from."""
        return [self.location] if self.location else file_system(self.rows.sparkSession).paths_read_by(self.rows)


class _SqlDeltaTable:
    """Stands in for DeltaTable, in SQL. That class needs a plugin on Spark Connect, and may go around a catalog."""

    def __init__(self, table: Table) -> None:
        self.table = table

    def detail(self) -> DataFrame:
        return self.table.run_sql("DESCRIBE DETAIL")

    def history(self, limit: int) -> DataFrame:
        return self.table.run_sql("DESCRIBE HISTORY", f"LIMIT {limit}")


class Table:
    """A table, which need not exist yet. What it reads of its state is cached, so open it again after a write.

    Attributes:
        name: The catalog name or the path, as the user wrote it.
        path: The absolute path, or None for a table in the catalog.
        exists: Whether the catalog had the table, or the path held files, when this object was made.
        hides_history: Whether the catalog has refused the table's history, as for a table with a row filter.
    """

    def __init__(self, spark: SparkSession, reference: str) -> None:
        if path_in_sql := re.fullmatch(r"delta\.`(.*/.*)`", reference, re.IGNORECASE):
            reference = path_in_sql[1].replace("``", "`")
        self.spark = spark
        self.name = reference
        self.file_system = file_system(spark)
        self.hides_history = False
        with explain_unreachable(reference):
            self.path = self.file_system.qualify(reference) if is_path(reference) else None
            self.exists = self.file_system.holds_files(self.path) if self.path else self._is_in_catalog()

    def _is_in_catalog(self) -> bool:
        try:
            return self.spark.catalog.tableExists(self.name)
        except ParseException:
            raise UsageError(
                f'"{self.name}" is not a table name. If it is a path, write it as "./{self.name}"; if it is a name '
                "with unusual characters, put it in backticks."
            ) from None

    @cached_property
    def is_governed(self) -> bool:
        """Whether the table's files may be reached only through its catalog, as those in Unity Catalog."""
        return not self.path and not catalogs.is_in_session_catalog(self.spark, self.name)

    def has_file(self, path: str) -> bool:
        """Returns whether there is a file or folder at this full path."""
        return self.file_system.exists(path)

    def sibling_name(self, suffix: str) -> str:
        """Returns the path or name of a table in the same folder or schema, with `suffix` after this table's name."""
        if self.path:
            return self.path + suffix
        *schema_parts, base_name = split_name(self.name)
        return join_name([*schema_parts, base_name + suffix])

    @property
    def base_name(self) -> str:
        """The table's name without its folder or schema."""
        return self.path.rpartition("/")[2] if self.path else split_name(self.name)[-1]

    @property
    def schema_name(self) -> str:
        """The catalog and the schema as far as the table's name gives them, spelled for SQL. A path has ""."""
        return "" if self.path else join_name(split_name(self.name)[:-1])

    def list_siblings(self) -> list[str]:
        """Returns the names in the folder or schema that holds this table, or would hold it."""
        if self.path:
            return self.file_system.list_folders(self.path.rpartition("/")[0])
        # `catalog.listTables` would open every table of the schema.
        statement = f"SHOW TABLES IN {self.schema_name}" if self.schema_name else "SHOW TABLES"
        listing = run_sql_verbatim(self.spark, statement)
        return [entry.tableName for entry in listing.collect()]

    @property
    def sql_identifier(self) -> str:
        """The table's identifier in a SQL statement."""
        return f"delta.`{self.path.replace('`', '``')}`" if self.path else self.sibling_name("")

    def run_sql(self, before: str, after: str = "") -> DataFrame:
        """Runs the statement that has the table's identifier between `before` and `after`."""
        # Delta's parser takes no parameter markers for a table.
        return run_sql_verbatim(self.spark, f"{before} {self.sql_identifier} {after}")

    @cached_property
    def delta(self) -> Any:
        """An object with DeltaTable's `detail` and `history`, or None if there is no Delta table with a history here.

        Raises UsageError if there is a Delta table that cannot be opened, as for lack of a permission.
        """
        if not self.exists:
            return None
        with explain_unreachable(self.name):
            try:
                if is_remote(self.spark) or self.is_governed:
                    table = _SqlDeltaTable(self)
                    return table if table.history(1).take(1) else None
                return self.as_delta_table()
            except (PySparkException, Py4JJavaError) as error:
                self.hides_history = catalogs.refuses_history(error)
                if self.hides_history or self._is_not_delta(error):
                    return None
                raise

    def _is_not_delta(self, error: Exception) -> bool:
        """Returns whether Delta has failed with this error because what lies here is something else."""
        if not self.path:
            return catalogs.is_surely_not_delta(self.spark, self.name)
        return bool(NO_COMMIT.search(str(error))) or not self.has_file(f"{self.path}/_delta_log")

    def as_delta_table(self) -> Any:
        """Returns the table as a `delta.tables.DeltaTable`."""
        from delta.tables import DeltaTable

        return DeltaTable.forPath(self.spark, self.path) if self.path else DeltaTable.forName(self.spark, self.name)

    @cached_property
    def detail(self) -> Any:
        """The row that DESCRIBE DETAIL gives for a Delta table."""
        # Delta replays the table's log for this. Compiled code pays only on a log that takes a cluster.
        with tuned(self.spark, {**ONE_JOB_CONF, **(INTERPRETED_CONF if is_local(self.spark) else {})}):
            return self.delta.detail().first()

    @cached_property
    def _known_commits(self) -> list[Commit]:
        """The newest commits, as they were when first asked for. `commits` adds older ones when it needs them."""
        return self._read_history(RECENT_COMMITS) if self.delta else []

    def _read_history(self, limit: int) -> list[Commit]:
        with tuned(self.spark, INTERPRETED_CONF):
            return read_commits(self.delta.history(limit))

    def commits(self) -> Iterator[Commit]:
        """Yields the table's history, the newest commit first, and reads little more of it than is asked for."""
        known = self._known_commits
        yielded = 0
        while yielded < len(known):
            yield known[yielded]
            yielded += 1
            may_have_older = len(known) >= RECENT_COMMITS and known[-1].version > 0
            if yielded == len(known) and may_have_older:
                longer_history = self._read_history(len(known) * HISTORY_GROWTH_FACTOR)
                known += [commit for commit in longer_history if commit.version < known[-1].version]

    def commit(self, version: int) -> Commit | None:
        """Returns the commit of that version, if the history has it."""
        for commit in self.commits():
            if commit.version <= version:
                return commit if commit.version == version else None
        return None

    @property
    def version(self) -> int | None:
        """The newest version when the history was first read, or None if there is no Delta table here."""
        return self._known_commits[0].version if self._known_commits else None

    def load(self, **options: Any) -> DataFrame:
        """Returns the rows that Delta's reader gives with these options."""
        reader = self.spark.read.format("delta").options(**options)
        return reader.load(self.path) if self.path else reader.table(self.name)

    @property
    def location(self) -> str | None:
        """The path of the table's files. A table in the catalog has one only if it is a Delta table."""
        # On Spark Connect, only the server knows the scheme of a plain path.
        path_has_scheme = self.path and not self.path.startswith("/")
        if not self.delta or path_has_scheme:
            return self.path
        return resolve_local_links(self.detail.location)

    def read(self, version: int | None = None) -> Input:
        """Returns the table as a job's input. A Delta table is held at `version`, by default its present one."""
        if not self.exists:
            raise UsageError(self._why_absent())
        if self.delta:
            return self._read_delta(self.version if version is None else version)
        if not self.path:
            return self._read_as_view()
        if self.has_file(f"{self.path}/train/_delta_log"):
            raise UsageError(f"{self.name} holds a table for each split. Name one, as in {self.name}/train.")
        raise UsageError(
            f"{self.name} is not a Delta table: it has no _delta_log. Make one of it first, with the "
            'prepare job or as in spark.read.parquet(FILES).write.format("delta").save(PATH).'
        )

    def _read_delta(self, version: int | None) -> Input:
        try:
            rows = self.load(versionAsOf=version)
            rows.schema  # noqa: B018 - Spark Connect opens the table only when it is asked for something.
        except (PySparkException, Py4JJavaError) as error:
            if not self.path and catalogs.refuses_history(error):
                self.hides_history = True
                return self._read_as_view()
            if not isinstance(error, AnalysisException):
                raise
            raise UsageError(f"Version {version} of {self.name} cannot be read: {first_line(error)}") from None
        reference = self.path or self.name
        return Input(rows, self.name, location=self.location, version=version, reference=reference, table=self)

    def _read_as_view(self) -> Input:
        """Returns the rows that the catalog gives now, of which no version is known."""
        with explain_unreachable(self.name):
            rows = self.spark.table(self.name)
            rows.schema  # noqa: B018 - Spark Connect opens the table only when it is asked for something.
        return Input(rows, self.name, reference=self.name)

    def _why_absent(self) -> str:
        """Returns the message for a table that does not exist, with the likeliest cause."""
        if self.path:
            return f"There is no table at {self.path}."
        if Path(self.name).is_file():
            return f"{self.name} is a file. Make a Delta table of it first, with the prepare job."
        if Path(self.name).exists():
            return f'The catalog has no table "{self.name}". For the path of that name, write "./{self.name}".'
        base_name = self.base_name
        schema = self.schema_name
        catalog_hint = f" {IN_MEMORY_CATALOG_WARNING}" if catalogs.has_in_memory_catalog(self.spark) else ""
        if schema and not self.spark.catalog.databaseExists(schema):
            return f'The catalog has no schema "{schema}", so no table "{self.name}".{catalog_hint}'
        siblings = self.list_siblings()
        # The prepare job writes NAME_train for the output NAME.
        train_name = f"{base_name}_train"
        suggestion = did_you_mean(train_name if train_name in siblings else base_name, siblings)
        return f'The catalog has no table "{self.name}".{suggestion or catalog_hint}'


def job_session(*tables: Any) -> SparkSession:
    """Returns the session, with Delta, for a job on these names, paths and DataFrames. None stands for no table."""
    for table in tables:
        _check_table_argument(table)
    spark = next((table.sparkSession for table in tables if is_dataframe(table)), None)
    if not spark:
        # Spark's default catalog lives in memory, where no table outlasts its job. Spark's shells use Hive's too.
        uses_catalog = any(isinstance(table, str) and not is_path(table) for table in tables)
        defaults = {"spark.sql.catalogImplementation": "hive"} if uses_catalog else {}
        spark = get_or_start_session({}, defaults=defaults)
    require_delta(spark)
    send_code(spark)
    return spark


def _check_table_argument(table: Any) -> None:
    if is_dataframe(table) and table.isStreaming:
        raise UsageError("The input is a stream. Score it with predict_udf, and write it with writeStream.")
    if not (is_dataframe(table) or isinstance(table, str | None)):
        raise UsageError(f"The input must be a table name, a path or a Spark DataFrame, not {type(table)}.")


def read_input(spark: SparkSession, table: DataFrame | str | None) -> Input:
    """Returns a catalog name, a path or a DataFrame as a job's input."""
    if table is None:
        raise UsageError("The input must be a table name, a path or a Spark DataFrame, not None.")
    return Table(spark, table).read() if isinstance(table, str) else Input(table, "the DataFrame")
