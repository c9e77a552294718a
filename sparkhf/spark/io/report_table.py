"""The table of "rows_output", to which a job that judges a model writes rows of its input with columns of its own."""

from collections.abc import Collection
from typing import Any

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkhf.log import log_warnings
from sparkhf.spark.io.columns import exact_column
from sparkhf.spark.io.output import Output, check_storable
from sparkhf.spark.io.tables import Input


class ReportTable:
    """An output that each run replaces whole. It is checked when it is opened, before any row is scored."""

    def __init__(self, spark: SparkSession, name: str, job: str, source: Input, overwrite: bool) -> None:
        self.output = Output(spark, name)
        self.job = job
        self.source = source
        self.output.check(source, overwrite, job=job)
        check_storable(source.rows.schema, name)
        added_columns = self.output.ownership.columns_added_by_others(source.rows.columns)
        warnings = [*self.output.check_added_columns(added_columns, overwrite), *self.output.ownership.edit_warnings()]
        self.warnings = log_warnings(warnings)

    def replace(self, rows: DataFrame, facts: dict[str, Any]) -> DataFrame:
        """Writes the rows, with `facts` about the models in the commit's record, and returns the table's rows."""
        record = {"job": self.job, "input": self.source.location, "input_version": self.source.version, **facts}
        self.output.replace(rows, record)
        return Output(self.output.spark, self.output.name).read().rows


def pack_row(source: Input, taken_names: Collection[str]) -> tuple[Column, list[str]]:
    """Returns a struct of all of the input's columns, and a warning for each that gives way to one of the job's own."""
    names = {name.lower() for name in source.rows.columns}
    fields = []
    warnings = []
    for name in source.rows.columns:
        new_name = name
        while new_name.lower() in taken_names or (new_name != name and new_name.lower() in names):
            new_name = f"input_{new_name}"
        if new_name != name:
            warnings.append(
                f'The column "{name}" of {source.name} is called "{new_name}" in the rows that are given back.'
            )
        fields.append(exact_column(name).alias(new_name))
    return sql.struct(*fields), warnings
