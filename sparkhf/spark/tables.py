"""Tables by catalog name or by path. Nothing here puts a user's text into SQL."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.errors import AnalysisException, IllegalArgumentException, ParseException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import ArrayType, DataType, MapType, StructType

from sparkhf.errors import UsageError, did_you_mean, first_line

# Of the output table: its columns, and the record in its commits' userMetadata.
FORMAT_VERSION = 1


def is_path(reference: str) -> bool:
    return "/" in reference or reference.startswith((".", "~"))


@dataclass(frozen=True)
class Input:
    rows: DataFrame
    name: str
    location: str | None = None
    version: int | None = None


class Table:
    """A table that may not exist yet."""

    def __init__(self, spark: SparkSession, reference: str) -> None:
        self.spark, self.name = spark, reference
        try:
            self.path = self._qualify(reference) if is_path(reference) else None
            self.exists = self._holds_files() if self.path else spark.catalog.tableExists(reference)
        except ParseException:
            raise UsageError(
                f'"{reference}" is not a table name. If it is a path, write it as "./{reference}"; if it is a name '
                "with unusual characters, put it in backticks."
            ) from None
        except (AnalysisException, IllegalArgumentException, Py4JJavaError) as error:
            cause = error.java_exception.getMessage() if isinstance(error, Py4JJavaError) else first_line(error)
            raise UsageError(f"{reference} cannot be reached: {cause}") from None
        self.delta: Any = self._open_delta() if self.exists else None

    def _hadoop(self, path: str) -> tuple[Any, Any]:
        spark: Any = self.spark
        hadoop_path = spark._jvm.org.apache.hadoop.fs.Path(path)
        return hadoop_path.getFileSystem(spark._jsparkSession.sessionState().newHadoopConf()), hadoop_path

    def _qualify(self, path: str) -> str:
        files, hadoop_path = self._hadoop(str(Path(path).expanduser()) if path.startswith("~") else path)
        qualified = files.makeQualified(hadoop_path).toString()
        # Through links, so that two names for one folder compare equal.
        return f"file:{Path(qualified[5:]).resolve()}" if qualified.startswith("file:") else qualified

    def _holds_files(self) -> bool:
        files, path = self._hadoop(self.path or "")
        return files.exists(path) and files.listStatusIterator(path).hasNext()

    def _open_delta(self) -> Any:
        from delta.tables import DeltaTable

        try:
            if self.path:
                return DeltaTable.forPath(self.spark, self.path)
            return DeltaTable.forName(self.spark, self.name)
        except AnalysisException:
            return None

    @property
    def location(self) -> str | None:
        if self.path or not self.delta:
            return self.path
        return self._qualify(self.delta.detail().first()["location"])

    def read(self) -> Input:
        """The table's rows, held at its present version if it has versions."""
        if not self.exists:
            raise UsageError(self._why_absent())
        if self.delta:
            version = self.delta.history(1).first()["version"]
            reader = self.spark.read.format("delta").option("versionAsOf", version)
            rows = reader.load(self.path) if self.path else reader.table(self.name)
            return Input(rows, self.name, self.location, version)
        if self.path:
            raise UsageError(
                f"{self.name} is not a Delta table: it has no _delta_log. Make one of it first, as in "
                'spark.read.parquet(FILES).write.format("delta").save(PATH).'
            )
        return Input(self.spark.table(self.name), self.name)

    def _why_absent(self) -> str:
        if self.path:
            return f"There is no table at {self.path}."
        if Path(self.name).exists():
            return f'The catalog has no table "{self.name}". For the path of that name, write "./{self.name}".'
        schema, _, table = self.name.rpartition(".")
        if schema and not self.spark.catalog.databaseExists(schema):
            return f'The catalog has no schema "{schema}", so no table "{self.name}".'
        known = [entry.name for entry in self.spark.catalog.listTables(schema or None)]
        return f'The catalog has no table "{self.name}".{did_you_mean(table, known)}'

    def check_as_output(self, source: Input, overwrite: bool) -> None:
        """Refuses an output whose writing would destroy something."""
        if self._overlaps(source):
            raise UsageError(f"The output {self.name} is the input, or one lies in the other. Choose another output.")
        if not self.exists:
            schema = "" if self.path else self.name.rpartition(".")[0]
            if schema and not self.spark.catalog.databaseExists(schema):
                raise UsageError(f'The catalog has no schema "{schema}" to hold the output. Create it first.')
        elif not (self.delta or self._is_unfinished()):
            raise UsageError(f"The output {self.name} exists and is not a Delta table. Choose another, or remove it.")
        elif self.delta and not overwrite and not self._is_ours():
            raise UsageError(
                f"The output {self.name} is a table that sparkhf did not write. Choose another, or replace its "
                "rows with --overwrite."
            )

    def _overlaps(self, source: Input) -> bool:
        if not (mine := self.location):
            return False
        # A DataFrame or a view has no one location.
        theirs = [source.location] if source.location else source.rows.inputFiles()
        folders = {self._qualify(folder) for folder in {f"{path}/".rpartition("/")[0] for path in theirs[:1000]}}
        return any(f"{folder}/".startswith(f"{mine}/") or mine.startswith(f"{folder}/") for folder in folders)

    def _is_unfinished(self) -> bool:
        """Whether the folder is what a first run leaves when it fails: data files, and a log with no commit."""
        if not self.path:
            return False
        files, log = self._hadoop(f"{self.path}/_delta_log")
        return files.exists(log)

    def _is_ours(self) -> bool:
        for commit in self.delta.history().select("userMetadata").dropna().toLocalIterator():
            if commit.userMetadata.startswith('{"sparkhf":'):
                if (found := json.loads(commit.userMetadata)["sparkhf"]["format"]) > FORMAT_VERSION:
                    raise UsageError(f"{self.name} has format {found}, from a newer sparkhf. Upgrade this one.")
                return True
        return False

    def replace(self, rows: DataFrame, record: dict[str, Any]) -> None:
        """Replaces the table's rows in one commit, which carries `record`."""
        writer = rows.write.format("delta").mode("overwrite").option("overwriteSchema", True)
        writer = writer.option("userMetadata", json.dumps({"sparkhf": {"format": FORMAT_VERSION, **record}}))
        if _needs_column_mapping(rows.schema):
            writer = writer.option("delta.columnMapping.mode", "name")
        if self.path:
            writer.save(self.path)
        else:
            writer.saveAsTable(self.name)


def _needs_column_mapping(kind: DataType) -> bool:
    """Whether a field has a name that Delta stores only with that feature, which older readers lack."""
    if isinstance(kind, StructType):
        return any(re.search(r"[ ,;{}()\n\t=]", field.name) or _needs_column_mapping(field.dataType) for field in kind)
    if isinstance(kind, MapType):
        return _needs_column_mapping(kind.keyType) or _needs_column_mapping(kind.valueType)
    return isinstance(kind, ArrayType) and _needs_column_mapping(kind.elementType)
