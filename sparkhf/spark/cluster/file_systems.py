"""The files of tables: through Hadoop where the JVM is at hand, and through queries on Spark Connect."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError
from sparkhf.spark.cluster import compat
from sparkhf.spark.cluster.connect import is_remote

MOST_LISTED = 1000
SCHEME_AND_HOST = r"^\w+:(//[^/]*)?"


def canonical(uri: str) -> str:
    """Follows local links, so that two names for one folder compare equal."""
    return f"file:{Path(re.sub('^file:/*', '/', uri)).resolve()}" if uri.startswith("file:") else uri


def _as_spark_has_it(path: str) -> str:
    if "DATABRICKS_RUNTIME_VERSION" in os.environ and path.startswith("/dbfs/"):
        return "dbfs:" + path.removeprefix("/dbfs")
    return str(Path(path).expanduser()) if path.startswith("~") else path


def _scala_items(sequence: Any) -> list[Any]:
    return [sequence.apply(index) for index in range(sequence.size())]


class HadoopFileSystem:
    def __init__(self, spark: Any) -> None:
        self.spark = spark

    def _open(self, path: str) -> tuple[Any, Any]:
        hadoop_path = compat.jvm().org.apache.hadoop.fs.Path(path)
        return hadoop_path.getFileSystem(compat.java_session(self.spark).sessionState().newHadoopConf()), hadoop_path

    def qualify(self, path: str) -> str:
        files, hadoop_path = self._open(_as_spark_has_it(path))
        return canonical(files.makeQualified(hadoop_path).toString())

    def exists(self, path: str) -> bool:
        files, hadoop_path = self._open(path)
        return files.exists(hadoop_path)

    def holds_files(self, path: str) -> bool:
        files, hadoop_path = self._open(path)
        return files.exists(hadoop_path) and files.listStatusIterator(hadoop_path).hasNext()

    def under(self, pattern: str) -> Iterator[str]:
        files, hadoop_path = self._open(pattern)
        for match in files.globStatus(hadoop_path) or []:
            found = files.listFiles(match.getPath(), True)
            while found.hasNext():
                yield found.next().getPath().toString()

    def folders_in(self, path: str) -> list[str]:
        files, folder = self._open(path)
        entries = files.listStatus(folder) if files.exists(folder) else []
        return [entry.getPath().getName() for entry in entries if entry.isDirectory()]

    def delete(self, path: str, marker: str) -> None:
        """A file named `marker` stands in the folder until all else is gone."""
        files, folder = self._open(path)
        files.create(self._open(f"{path}/{marker}")[1]).close()
        for entry in files.listStatus(folder):
            if entry.getPath().getName() != marker:
                files.delete(entry.getPath(), True)
        files.delete(folder, True)

    def read_by(self, rows: DataFrame) -> list[str]:
        """Read from the query itself, because `inputFiles` is empty once it is cached."""
        of_files = compat.jvm().Class.forName("org.apache.spark.sql.execution.datasources.HadoopFsRelation")
        plan = compat.analyzed_plan(rows)
        leaves = [
            leaf for part in (plan, *_scala_items(plan.subqueriesAll())) for leaf in _scala_items(part.collectLeaves())
        ]
        relations = [leaf.relation() for leaf in leaves if leaf.nodeName() == "LogicalRelation"]
        roots = [relation.location().rootPaths() for relation in relations if of_files.isInstance(relation)]
        return [canonical(path.toString()) for paths in roots for path in _scala_items(paths)]


class ConnectFileSystem:
    """It cannot delete."""

    def __init__(self, spark: SparkSession) -> None:
        self.spark = spark

    def qualify(self, path: str) -> str:
        path = _as_spark_has_it(path).rstrip("/")
        if not re.match(r"/|[A-Za-z][\w+.-]*:/", path):
            raise UsageError(f'On Spark Connect a path is the server\'s, so write "{path}" in full, or as a URI.')
        return canonical(path)

    def _listing(self, pattern: str) -> DataFrame | None:
        try:
            files = self.spark.read.format("binaryFile").option("recursiveFileLookup", True).load(pattern)
            return files.select(files.columns[0])
        except AnalysisException as error:
            if "PATH_NOT_FOUND" not in str(error):
                raise
            return None

    def exists(self, path: str) -> bool:
        return self._listing(_literal(path)) is not None

    def holds_files(self, path: str) -> bool:
        return self.exists(f"{path}/_delta_log") or any(self.under(_literal(path)))

    def under(self, pattern: str) -> Iterator[str]:
        files = self._listing(pattern)
        return iter([] if files is None else [path for (path,) in files.take(MOST_LISTED)])

    def folders_in(self, path: str) -> list[str]:
        """Only the folders that hold data files can be seen."""
        files = self._listing(_literal(path))
        if files is None:
            return []
        depth = len(re.sub(SCHEME_AND_HOST, "", path).split("/"))
        parts = sql.split(sql.regexp_replace(files.columns[0], SCHEME_AND_HOST, ""), "/")
        names = files.where(sql.size(parts) > depth + 1).select(parts[depth]).distinct()
        return [name for (name,) in names.collect()]

    def read_by(self, rows: DataFrame) -> list[str]:
        return sorted({canonical(file.rpartition("/")[0]) for file in rows.inputFiles()})


def _literal(path: str) -> str:
    return re.sub(r"[][{}*?\\]", r"\\\g<0>", path)


def file_system(spark: SparkSession) -> HadoopFileSystem | ConnectFileSystem:
    return ConnectFileSystem(spark) if is_remote(spark) else HadoopFileSystem(spark)
