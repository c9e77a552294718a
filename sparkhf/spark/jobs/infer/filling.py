"""Fills the changes with what each prediction is to have in them, one prediction after another.

The run's own predictions get their results by input hash. Those of other jobs keep the stored result if it still
belongs to the row. changes.py describes the columns that are added here.
"""

import uuid
from collections.abc import Mapping

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.spark.cluster.planning import Planner
from sparkhf.spark.io.columns import exact_column, with_aliases
from sparkhf.spark.jobs.infer.changes import Changes, any_of, errors_as_text
from sparkhf.spark.jobs.infer.description import key_column_name
from sparkhf.spark.jobs.infer.layout import OutputLayout
from sparkhf.spark.jobs.infer.other_predictions import OtherPrediction
from sparkhf.spark.jobs.infer.prediction_layout import PredictionLayout

MISSING_RESULT_ERROR = "sparkhf: a row has no result"


def with_old_values(layout: OutputLayout, changes: Changes, stored: DataFrame | None) -> DataFrame:
    """Returns the changes with `old`, if the run needs anything of the stored rows that have their keys."""
    names = _list_needed_old_columns(layout, is_rewrite=changes.counts is None)
    if stored is None or not names:
        return changes.rows
    planner = changes.planner
    values = [(exact_column(name) if name in stored.columns else sql.lit(None).cast("string")) for name in names]
    old = stored.select(
        *with_aliases(layout.keys, layout.id_names), sql.struct(*with_aliases(values, names)).alias("old")
    )
    if changes.counts is not None:
        old = planner.look_up(old, changes.rows.select(*layout.id_names), changes.row_count, layout.id_names, "semi")
    # Someone may have inserted a key a second time.
    return planner.join(changes.rows, planner.gather(old).dropDuplicates(layout.id_names), layout.id_names, "left")


def _list_needed_old_columns(layout: OutputLayout, is_rewrite: bool) -> list[str]:
    """Returns the stored columns that a run reads. A MERGE leaves the others in place, and a rewrite cannot."""
    names = [each.name for each in layout.users_fields] if is_rewrite else []
    read_predictions = {name.lower() for each in layout.in_order for name in each.depends_on}
    for other in layout.others:
        is_read = other.name.lower() in read_predictions
        names += other.column_names if is_rewrite or is_read else [key_column_name(other.name)]
        names += [key_column_name(each.name) for each in _find_sources(layout, other)]
    return list(dict.fromkeys(names))


def _find_sources(
    layout: OutputLayout, dependent: PredictionLayout | OtherPrediction
) -> list[PredictionLayout | OtherPrediction]:
    """Returns the predictions whose results this one reads."""
    return [each for each in layout.in_order if each.name.lower() in map(str.lower, dependent.depends_on)]


def with_dependent_input(layout: OutputLayout, rows: DataFrame, prediction: PredictionLayout) -> DataFrame:
    """Returns the changes with the hash and the texts of a prediction whose sources have been filled in."""
    cells_hash, texts = prediction.hash_and_texts(layout.stored_carried())
    return _compute_on_output_rows(
        layout, rows, prediction, {prediction.hash_name: cells_hash, prediction.texts_name: texts}
    )


def _compute_on_output_rows(
    layout: OutputLayout, rows: DataFrame, dependent: PredictionLayout | OtherPrediction, new: Mapping[str, Column]
) -> DataFrame:
    """Adds `new` columns to the changes. They are expressions on the carried columns and the dependent's sources."""
    # Each change goes into one struct, named as no column of the table can be, so that every other name is the table's.
    change_name = f"change_{uuid.uuid4().hex}"
    change = sql.col(change_name)
    columns = {name: change["row"][name] for name in layout.carried}
    for source in _find_sources(layout, dependent):
        columns |= source.output_columns(change)
    as_struct = rows.select(sql.struct("*").alias(change_name))
    output_rows = as_struct.select(change_name, *(column.alias(name) for name, column in columns.items()))
    return output_rows.select(f"{change_name}.*", *(column.alias(name) for name, column in new.items()))


def with_staleness_check(layout: OutputLayout, rows: DataFrame, other: OtherPrediction) -> DataFrame:
    """Returns the changes with whether another job's result holds. It does not if its input or a source has gone."""
    if other.depends_on:
        rows = _compute_on_output_rows(layout, rows, other, {other.hashes_name: other.hashes})
    old = sql.col("old")
    lost_sources = []
    for source in _find_sources(layout, other):
        if isinstance(source, PredictionLayout):
            is_gone = sql.col(source.key_name).isNull()
        else:
            is_gone = ~sql.col(source.holds_name)
        lost_sources.append(is_gone & old[key_column_name(source.name)].isNotNull())
    holds = other.matches(old, sql.col(other.hashes_name)) & ~any_of(lost_sources)
    return rows.withColumn(other.holds_name, holds).drop(other.hashes_name)


def with_results(
    layout: OutputLayout,
    rows: DataFrame,
    prediction: PredictionLayout,
    results: DataFrame,
    planner: Planner,
    may_lack_results: bool,
) -> DataFrame:
    """Returns the changes with a prediction's key and result in place of its hash and texts.

    `results` has `hash`, `key` and `result`. A change without an input hash gets nulls. Any other that has no result
    fails the query, and so the commit, unless it `may_lack_results`, as in a dry run.
    """
    own_hash = sql.col(prediction.hash_name)
    # Null inputs are joined on values that match nothing and differ, so that they do not all meet in one task.
    join_value = sql.coalesce(own_hash, sql.xxhash64(*layout.id_names).cast("string"))
    joined = planner.join(rows.drop(prediction.texts_name), results, join_value == sql.col("hash"), "left")
    key = sql.col("key") if may_lack_results else sql.coalesce("key", sql.raise_error(MISSING_RESULT_ERROR))
    result = sql.col("result")
    if prediction.where is None and not prediction.depends_on:
        # As in the UDF, a null input gives a result whose fields are null.
        null_fields = [sql.lit(None).cast(field_type).alias(name) for name, field_type in prediction.fields.items()]
        result = sql.when(own_hash.isNotNull(), result).otherwise(sql.struct(*null_fields))
    filled = joined.withColumns(
        {prediction.key_name: sql.when(own_hash.isNotNull(), key), prediction.result_name: result}
    )
    return filled.drop("hash", "key", "result", prediction.hash_name)


def without_futile_retries(layout: OutputLayout, rows: DataFrame) -> DataFrame:
    """Returns the filled changes, less the retries that failed as before."""
    errors = errors_as_text([sql.col(each.result_name)["error"] for each in layout.own])
    fails_as_before = sql.col("old_errors").isNotNull() & sql.col("old_errors").eqNullSafe(errors)
    return rows.where(~fails_as_before)
