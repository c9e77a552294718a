"""Lists, downloads and deletes files: through Hadoop on a classic session, and through queries on Spark Connect."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.errors import AnalysisException, PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkhf.distributed.shared_paths import download_file
from sparkhf.distributed.stores import open_store
from sparkhf.errors import UsageError, first_line, without_password
from sparkhf.spark.cluster import compat
from sparkhf.spark.cluster.connect import is_remote
from sparkhf.spark.cluster.session import cluster_setting

# This matches the start of a URI, such as "s3://bucket" or "file:".
SCHEME_AND_HOST = r"^\w+:(//[^/]*)?"


class HadoopFileSystem:
    """Reaches files through Hadoop's FileSystem API in the driver's JVM, with the session's Hadoop settings."""

    def __init__(self, spark: Any) -> None:
        self.spark = spark

    def qualify(self, path: str) -> str:
        """Returns the path as a full URI, with local symbolic links resolved."""
        hadoop_fs, hadoop_path = self._open(_to_spark_path(path))
        return resolve_local_links(hadoop_fs.makeQualified(hadoop_path).toString())

    def exists(self, path: str) -> bool:
        hadoop_fs, hadoop_path = self._open(path)
        return hadoop_fs.exists(hadoop_path)

    def holds_files(self, path: str) -> bool:
        """Returns whether the path is a file, or a folder that is not empty."""
        hadoop_fs, hadoop_path = self._open(path)
        return hadoop_fs.exists(hadoop_path) and hadoop_fs.listStatusIterator(hadoop_path).hasNext()

    def list_sizes(self, path: str) -> Iterator[tuple[str, int]]:
        """Yields the URI and size of each file at or below a path. If there is no such path, it is a glob pattern."""
        hadoop_fs, hadoop_path = self._open(path)
        is_pattern = not hadoop_fs.exists(hadoop_path)
        matches = hadoop_fs.globStatus(hadoop_path) if is_pattern else [hadoop_fs.getFileStatus(hadoop_path)]
        for match in matches or []:
            statuses = hadoop_fs.listFiles(match.getPath(), True)
            while statuses.hasNext():
                status = statuses.next()
                yield status.getPath().toString(), status.getLen()

    def list_folders(self, path: str) -> list[str]:
        """Returns the names of the folders directly in `path`, which need not exist."""
        hadoop_fs, folder = self._open(path)
        entries = hadoop_fs.listStatus(folder) if hadoop_fs.exists(folder) else []
        return [entry.getPath().getName() for entry in entries if entry.isDirectory()]

    def download(self, uri: str, target: Path) -> None:
        """Copies a file to a path on the driver, whose folders it makes."""
        hadoop_fs, source = self._open(uri)
        _, local_path = self._open(f"file:{target}")
        target.parent.mkdir(parents=True, exist_ok=True)
        # The first flag keeps the source, and the last one keeps Hadoop from writing a file of checksums.
        hadoop_fs.copyToLocalFile(False, source, local_path, True)

    def hadoop_setting(self, name: str) -> str | None:
        return compat.java_session(self.spark).sessionState().newHadoopConf().get(name)

    def delete(self, path: str, marker: str) -> None:
        """Deletes a folder. A file named `marker` stays in it until all else is gone, to show an unfinished delete."""
        hadoop_fs, folder = self._open(path)
        _, marker_path = self._open(f"{path}/{marker}")
        hadoop_fs.create(marker_path).close()
        for entry in hadoop_fs.listStatus(folder):
            if entry.getPath().getName() != marker:
                hadoop_fs.delete(entry.getPath(), True)
        hadoop_fs.delete(folder, True)

    def paths_read_by(self, rows: DataFrame) -> list[str]:
        """Returns the root paths of the file sources that a DataFrame reads, those of its subqueries included.

        They come from the query's plan, because `inputFiles` is empty once the DataFrame is cached.
        """
        file_relation_class = compat.jvm().Class.forName("org.apache.spark.sql.execution.datasources.HadoopFsRelation")
        main_plan = compat.analyzed_plan(rows)
        plans = [main_plan, *_scala_seq_to_list(main_plan.subqueriesAll())]
        leaves = [leaf for plan in plans for leaf in _scala_seq_to_list(plan.collectLeaves())]
        relations = [leaf.relation() for leaf in leaves if leaf.nodeName() == "LogicalRelation"]
        root_paths = []
        for relation in relations:
            if file_relation_class.isInstance(relation):
                root_paths += _scala_seq_to_list(relation.location().rootPaths())
        return [resolve_local_links(path.toString()) for path in root_paths]

    def _open(self, path: str) -> tuple[Any, Any]:
        """Returns the JVM's FileSystem that serves a path, and the JVM's Path for it."""
        hadoop_path = compat.jvm().org.apache.hadoop.fs.Path(path)
        hadoop_conf = compat.java_session(self.spark).sessionState().newHadoopConf()
        return hadoop_path.getFileSystem(hadoop_conf), hadoop_path


class ConnectFileSystem:
    """Reaches the files of a Spark Connect server by querying the binaryFile source.

    It has the methods of HadoopFileSystem, except that it cannot delete.
    """

    def __init__(self, spark: SparkSession) -> None:
        self.spark = spark

    def qualify(self, path: str) -> str:
        """Returns the path as the server should get it. Raises UsageError if it is relative."""
        path = _to_spark_path(path).rstrip("/")
        is_absolute_or_uri = re.match(r"/|[A-Za-z][\w+.-]*:/", path)
        if not is_absolute_or_uri:
            raise UsageError(f'On Spark Connect a path is the server\'s, so write "{path}" in full, or as a URI.')
        return resolve_local_links(path)

    def exists(self, path: str) -> bool:
        return self._list_files(escape_glob(path)) is not None

    def holds_files(self, path: str) -> bool:
        """Returns whether the path has a Delta log or any data file."""
        if self.exists(f"{path}/_delta_log"):
            return True
        files = self._list_files(escape_glob(path))
        return files is not None and bool(files.take(1))

    def list_sizes(self, path: str) -> Iterator[tuple[str, int]]:
        """Yields the URI and size of each file that Spark sees: those that are neither empty nor hidden."""
        files = self._list_files(escape_glob(path))
        if files is None:
            files = self._list_files(path)
        if files is not None:
            yield from map(tuple, files.toLocalIterator())

    def list_folders(self, path: str) -> list[str]:
        """Returns the names of the folders directly in `path`. Only those that hold data files can be seen."""
        files = self._list_files(escape_glob(path))
        if files is None:
            return []
        depth = len(re.sub(SCHEME_AND_HOST, "", path).split("/"))
        segments = sql.split(sql.regexp_replace(files.columns[0], SCHEME_AND_HOST, ""), "/")
        is_in_subfolder = sql.size(segments) > depth + 1
        names = files.where(is_in_subfolder).select(segments[depth]).distinct()
        return [name for (name,) in names.collect()]

    def paths_read_by(self, rows: DataFrame) -> list[str]:
        """Returns the folders of the files that a DataFrame reads."""
        return sorted({resolve_local_links(file.rpartition("/")[0]) for file in rows.inputFiles()})

    def download(self, uri: str, target: Path) -> None:
        """Copies a file to a path on the client, with the client's own credentials. A row could not hold a model."""
        download_file(*open_store(uri, self.hadoop_setting), target)

    def hadoop_setting(self, name: str) -> str | None:
        """Returns one of the server's Hadoop settings, unless it is a key, which the server hides."""
        value = cluster_setting(self.spark, name) or cluster_setting(self.spark, f"spark.hadoop.{name}")
        return None if name.endswith((".key", ".token")) else value

    def _list_files(self, pattern: str) -> DataFrame | None:
        """Returns a DataFrame of the files' paths and sizes, or None if nothing matches the pattern."""
        try:
            files = self.spark.read.format("binaryFile").option("recursiveFileLookup", True).load(pattern)
            return files.select(*files.columns[:1], "length")
        except AnalysisException as error:
            if "PATH_NOT_FOUND" not in str(error):
                raise
            return None


def file_system(spark: SparkSession) -> HadoopFileSystem | ConnectFileSystem:
    """Returns the file system that works on this session."""
    return ConnectFileSystem(spark) if is_remote(spark) else HadoopFileSystem(spark)


@contextmanager
def explain_unreachable(reference: str) -> Iterator[None]:
    """Turns a failure of the file system or the catalog in the block into a UsageError that names the cause."""
    try:
        yield
    except UsageError:
        raise
    except (PySparkException, Py4JJavaError, OSError, ValueError) as error:
        cause = first_line(error.java_exception if isinstance(error, Py4JJavaError) else error)
        raise UsageError(without_password(f"{reference} cannot be reached: {with_cure(cause)}")) from None


def with_cure(cause: str) -> str:
    """Returns the message of one of Hadoop's errors, followed by the cure if it is a usual one."""
    if re.search(r'No FileSystem for scheme:? "?s3n?\b', cause):
        return f"{cause}. Outside EMR and Databricks, Spark calls S3 s3a://. Write the URI with that scheme."
    if "Relative path in absolute URI" in cause:
        return f"{cause}. Hadoop cannot match a pattern against a name with a colon. Give the folder, or rename it."
    if re.search(r"S3AFileSystem not found", cause):
        return (
            f"{cause}. Start Spark with --packages org.apache.hadoop:hadoop-aws:VERSION, where VERSION is that of the "
            "hadoop-client JARs in Spark's jars folder."
        )
    return cause


def resolve_local_links(uri: str) -> str:
    """Follows the symbolic links in a "file:" URI, so that two names for the same folder compare equal."""
    if not uri.startswith("file:"):
        return uri
    local_path = Path(re.sub("^file:/*", "/", uri))
    return f"file:{local_path.resolve()}"


def _to_spark_path(path: str) -> str:
    """Rewrites the two forms of path that Spark would misread: "~/...", and "/dbfs/..." on Databricks."""
    if "DATABRICKS_RUNTIME_VERSION" in os.environ and path.startswith("/dbfs/"):
        return "dbfs:" + path.removeprefix("/dbfs")
    return str(Path(path).expanduser()) if path.startswith("~") else path


def escape_glob(path: str) -> str:
    """Returns the Hadoop glob pattern that matches this path and no other."""
    return re.sub(r"[][{}*?\\]", r"\\\g<0>", path)


def _scala_seq_to_list(sequence: Any) -> list[Any]:
    return [sequence.apply(index) for index in range(sequence.size())]
