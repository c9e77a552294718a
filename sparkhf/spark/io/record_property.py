"""The copy of a run's record in the output's table properties, which lasts when Delta's history expires."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

from sparkhf.spark.io.commits import Commit
from sparkhf.spark.io.tables import Table

RECORD_PROPERTY = "sparkhf.record"
# The property has only those entries of the record that seldom change, since each change takes a commit of its own.
LASTING_ENTRIES = ("format", "job", "input", "input_id", "input_name", "key", "columns", "predictions")


def read_record_property(table: Table) -> dict[str, Any]:
    """Returns the record in a Delta table's properties, or an empty one if it has none."""
    properties = {row[0]: row[1] for row in table.run_sql("SHOW TBLPROPERTIES").collect()}
    # That statement hides a value with a word such as "token" in it. DESCRIBE DETAIL does not, but replays the log.
    if properties.get(RECORD_PROPERTY, "").endswith("(redacted)"):
        properties = Table(table.spark, table.name).detail.properties
    try:
        return json.loads(unquote(properties.get(RECORD_PROPERTY, "{}")))
    except ValueError:  # Someone has edited it.
        return {}


def has_record_property(table: Table, record: Mapping[str, Any]) -> bool:
    """Returns whether the property is up to date with this record."""
    return read_record_property(table) == _lasting_entries(record)


def write_record_property(table: Table, record: Mapping[str, Any]) -> None:
    """Copies the record of sparkhf's last write to the property, in one commit."""
    # Quotes, backslashes and dollar signs are percent-encoded, since SQL would not take them as they are.
    value = quote(json.dumps(_lasting_entries(record)), safe=' {}[]":,/@')
    table.run_sql("ALTER TABLE", f"SET TBLPROPERTIES ('{RECORD_PROPERTY}' = '{value}')")


def _lasting_entries(record: Mapping[str, Any]) -> dict[str, Any]:
    return {name: record[name] for name in LASTING_ENTRIES if name in record}


def writes_record_property(commit: Commit) -> bool:
    """Returns whether this is a commit of `write_record_property`."""
    properties = commit.parameters.get("properties", "")
    return commit.operation == "SET TBLPROPERTIES" and properties.startswith(f'{{"{RECORD_PROPERTY}":')
