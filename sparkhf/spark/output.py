"""Checks and writes a job's output table."""

import json
import re
from collections.abc import Iterator
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame
from pyspark.sql.types import ArrayType, DataType, MapType, StructType

from sparkhf.errors import UsageError, first_line
from sparkhf.spark.session import setting
from sparkhf.spark.tables import Input, Table

# Of the output table: its columns, and the record in its commits' userMetadata.
FORMAT_VERSION = 1
COLUMN_MAPPING = "delta.columnMapping.mode"
# Spark replaces ${...} anywhere in a statement, even inside a quoted path.
SUBSTITUTION = "spark.sql.variable.substitute"
# Types that Delta stores only with a table feature.
TYPE_FEATURES = {"timestamp_ntz": "timestampNtz", "variant": "variantType"}


class Output(Table):
    def check(self, source: Input, overwrite: bool, job: str = "infer") -> None:
        """Refuses an output whose writing would destroy something."""
        if (mine := self.location) and any(_nested(mine, theirs) for theirs in source.folders()):
            raise UsageError(f"The output {self.name} is the input, or one lies in the other. Choose another output.")
        if not self.exists:
            schema = "" if self.path else self.name.rpartition(".")[0]
            if schema and not self.spark.catalog.databaseExists(schema):
                raise UsageError(f'The catalog has no schema "{schema}" to hold the output. Create it first.')
        elif not (self.delta or self._is_unfinished()):
            raise UsageError(f"The output {self.name} exists and is not a Delta table. Choose another, or remove it.")
        elif self.delta and not overwrite and not self._is_ours(job):
            raise UsageError(
                f"The output {self.name} is a table that sparkhf did not write with {job}. Choose another, or replace "
                "its rows with --overwrite (in Python, overwrite=True)."
            )

    def _is_unfinished(self) -> bool:
        """Whether the folder is what a first run leaves when it fails: data files, and a log with no commit."""
        if not self.path:
            return False
        files, log = self._hadoop(f"{self.path}/_delta_log")
        return files.exists(log)

    def _is_ours(self, job: str) -> bool:
        for commit in self.delta.history().select("userMetadata").dropna().toLocalIterator():
            if commit.userMetadata.startswith('{"sparkhf":'):
                record = json.loads(commit.userMetadata)["sparkhf"]
                if (found := record["format"]) > FORMAT_VERSION:
                    raise UsageError(f"{self.name} has format {found}, from a newer sparkhf. Upgrade this one.")
                return record.get("job", "infer") == job
        return False

    def replace(self, rows: DataFrame, record: dict[str, Any]) -> None:
        """Replaces the table's rows in one commit, which carries `record`."""
        needed = dict(_needed_properties(rows.schema))
        writer = rows.write.format("delta").mode("overwrite").options(overwriteSchema=True, **needed)
        writer = writer.option("userMetadata", json.dumps({"sparkhf": {"format": FORMAT_VERSION, **record}}))
        try:
            if self.delta and needed:
                self._upgrade(needed)
            if self.path:
                writer.save(self.path)
            else:
                writer.saveAsTable(self.name)
        except AnalysisException as error:
            raise UsageError(f"Delta cannot write these rows to {self.name}: {first_line(error)}") from None
        except Py4JJavaError as error:
            if "DELTA_CANNOT_CREATE_LOG_PATH" not in str(error):
                raise
            raise UsageError(f"The output {self.name} cannot be created. Check its path and permissions.") from None

    def _upgrade(self, needed: dict[str, str]) -> None:
        """A write turns features on only for a new table."""
        detail = self.delta.detail().first()
        present = {f"delta.feature.{feature}" for feature in detail.tableFeatures}
        if detail.properties.get(COLUMN_MAPPING, "none") != "none":
            present.add(COLUMN_MAPPING)
        if lacking := ", ".join(f"'{name}' = '{value}'" for name, value in needed.items() if name not in present):
            # Delta's parser takes no parameter markers here. A name has already been parsed as one and nothing more.
            table = f"delta.`{self.path.replace('`', '``')}`" if self.path else self.name
            with setting(self.spark, SUBSTITUTION, "false"):
                self.spark.sql(f"ALTER TABLE {table}\nSET TBLPROPERTIES ({lacking})")


def _nested(one: str, other: str) -> bool:
    return f"{one}/".startswith(f"{other}/") or other.startswith(f"{one}/")


def _needed_properties(kind: DataType) -> Iterator[tuple[str, str]]:
    """What a table must have to hold these columns. Nothing more is turned on, since older readers may lack it."""
    if isinstance(kind, StructType):
        for field in kind:
            if re.search(r"[ ,;{}()\n\t=]", field.name):
                yield COLUMN_MAPPING, "name"
            yield from _needed_properties(field.dataType)
    elif isinstance(kind, MapType):
        yield from _needed_properties(kind.keyType)
        yield from _needed_properties(kind.valueType)
    elif isinstance(kind, ArrayType):
        yield from _needed_properties(kind.elementType)
    elif kind.typeName() in TYPE_FEATURES:
        yield f"delta.feature.{TYPE_FEATURES[kind.typeName()]}", "supported"
