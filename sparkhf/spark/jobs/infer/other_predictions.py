"""The predictions that other jobs keep in the output. A run scores none of them, and leaves no stale one behind."""

from pyspark.sql import Column
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.infer.description import PredictionRecord, key_column_name
from sparkhf.spark.jobs.infer.hashing import CORRECTION_MARK, ModelCells, extract_input_hash, sampling_cell


class OtherPrediction:
    """Builds the column expressions that tell whether another job's result still belongs to a row.

    Args:
        name: The prediction's name.
        record: What the output's description says of it.
        index: A number that no other prediction of the run has.
        readable: Rows of the kind that it reads: the input's or, if it depends on a prediction, the output's.
        key_text: The row's key as text.

    Attributes:
        column_names: Its columns in the output.
        hashes: An array of the input hashes that its own job may give a row. Only that job's model could say which.
        hashes_name, holds_name: Its columns in the changes. See changes.py.
    """

    def __init__(self, name: str, record: PredictionRecord, index: int, readable: Input, key_text: Column) -> None:
        rule = record.cells
        assert rule, "plan_columns refuses a prediction without one"
        self.name = name
        self.record = record
        self.depends_on = record.depends_on
        self.column_names = record.column_names(name)
        self.hashes_name = f"hashes{index}"
        self.holds_name = f"holds{index}"
        if rule.time_zone and rule.time_zone != readable.rows.sparkSession.conf.get("spark.sql.session.timeZone"):
            raise UsageError(f"It reads timestamps in {rule.time_zone}. Set spark.sql.session.timeZone to that.")
        cells = ModelCells(readable, record.column, rule.as_columns(record.column))
        possible_samples = (False, True) if rule.samples is None else (rule.samples,)
        self.hashes = sql.array(
            *(
                cells.hash([sampling_cell(key_text)] if samples else [], mark)
                for samples in possible_samples
                for mark in (None, sql.lit(CORRECTION_MARK).cast("binary"))
            )
        )

    def matches(self, old: Column, hashes: Column) -> Column:
        """Returns whether the stored columns in the struct `old` have no result, or one for any of these hashes."""
        key = old[key_column_name(self.name)]
        return key.isNull() | sql.array_contains(hashes, extract_input_hash(key)).eqNullSafe(True)

    def output_columns(self, change: Column, stored: dict[str, Column] | None = None) -> dict[str, Column]:
        """Returns its columns by name: the `stored` values, by default the change's `old` ones, or else nulls."""
        stored = stored or {name: change["old"][name] for name in self.column_names}
        return {name: sql.when(change[self.holds_name], value) for name, value in stored.items()}
