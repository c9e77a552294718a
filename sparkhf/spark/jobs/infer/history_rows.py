"""Turns the record of a run into rows, one for each prediction. `history` and the run log have the same columns."""

from collections.abc import Mapping, Sequence
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkhf.spark.jobs.infer.cascade_counts import CascadeCounts
from sparkhf.spark.jobs.infer.description import models_in
from sparkhf.spark.jobs.infer.run_counts import read_label_counts

# These are null for a model that is no cascade. A run log that lacks them gains them with its next row.
CASCADE_COLUMN_TYPES = {"student_share": "double", "audited": "long", "audit_agreement": "double"}
# These are the columns of a run log, so a change to them is a change of its format. Here "time" is in milliseconds.
COLUMN_TYPES = {
    "time": "long",
    "output": "string",
    "version": "long",
    "run": "string",
    "status": "string",
    "reason": "string",
    "prediction": "string",
    "model": "string",
    "task": "string",
    "fingerprint": "string",
    "input_version": "long",
    "scored": "long",
    "reused": "long",
    "failed": "long",
    "seconds": "double",
    "run_seconds": "double",
    "tokens": "long",
    "label_shares": "map<string,double>",
    "warnings": "array<string>",
    **CASCADE_COLUMN_TYPES,
}


def list_rows(
    record: Mapping[str, Any], output: str, time: int, version: int | None, status: str, reason: str | None = None
) -> list[dict[str, Any]]:
    """Returns the rows for a run's record. One of format 1 has no counts, and a run that only drops no prediction."""
    of_the_run = {
        **dict.fromkeys(COLUMN_TYPES),
        "time": time,
        "output": output,
        "version": version,
        "run": record.get("run"),
        "status": status,
        "reason": reason,
        "input_version": record.get("input_version"),
        "run_seconds": record.get("seconds"),
        "warnings": record.get("warnings"),
    }
    models = models_in(record)
    rows = []
    for name, counts in record.get("counts", dict.fromkeys(models)).items():
        row = {**of_the_run, "prediction": name}
        row |= {entry: models.get(name, {}).get(entry) for entry in ("model", "task", "fingerprint")}
        if counts:
            row |= {entry: counts[entry] for entry in ("scored", "reused", "failed", "seconds", "tokens")}
            row["label_shares"] = read_label_counts(counts).shares()
            row["warnings"] = [*record["warnings"], *counts["warnings"]]
            row |= CascadeCounts(**counts["cascade"]).as_fields() if "cascade" in counts else {}
        rows.append(row)
    return rows or [of_the_run]


def to_dataframe(spark: SparkSession, rows: Sequence[Mapping[str, Any]]) -> DataFrame:
    schema = ", ".join(f"{name} {sql_type}" for name, sql_type in COLUMN_TYPES.items())
    frame = spark.createDataFrame([tuple(row[name] for name in COLUMN_TYPES) for row in rows], schema)
    return frame.withColumn("time", sql.timestamp_millis("time"))
