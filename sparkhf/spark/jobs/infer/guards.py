"""Checks that stop a run before it loses data, mixes two models' results unnoticed, or passes a limit of the user's.

Throughout, `stored` has the rows of an output table that the job wrote, and `changes` has the columns that changes.py
describes.
"""

from collections import Counter
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkhf.engine.worker_metrics import WorkerMetrics
from sparkhf.errors import RunStopped, UsageError, quote_names
from sparkhf.settings.scoring import InferSettings
from sparkhf.spark.io.columns import exact_column
from sparkhf.spark.io.output import Output
from sparkhf.spark.jobs.infer.layout import FINGERPRINT_DIGITS, OutputLayout, with_aliases
from sparkhf.spark.jobs.infer.outcome import DEFAULT_ERROR_RATE, count_rows_and_errors, has_too_many_errors
from sparkhf.spark.jobs.infer.work import Work


def check_columns(output: Output, stored: DataFrame, layout: OutputLayout, input_columns: list[str]) -> list[str]:
    """Refuses a run that would drop a user's column or another model's results, unless it may "overwrite" them.

    Returns a warning for each such loss that was allowed.
    """
    settings = layout.settings
    last_record = output.ownership.record
    old_name = last_record.get("output_column", settings.output_column)
    # The underscores match the old name itself, and the names of its key and its flattened fields.
    old_results = [
        name for name in stored.columns if f"{name}_".startswith(f"{old_name}_") and name not in input_columns
    ]
    expected_columns = [*input_columns, old_name, *(f"{old_name}_{field}" for field in ("key", *layout.fields))]
    users_columns = output.ownership.columns_added_by_others(layout.schema.names, expected_columns)
    warnings = output.check_added_columns(users_columns, settings.overwrite)
    old_results = [name for name in old_results if name not in users_columns]
    if not old_results or old_name.lower() == settings.output_column.lower():
        return warnings

    origin = _describe_other_origin(last_record, layout)
    if origin is None:
        return warnings  # The results only get a new name.
    if not settings.overwrite:
        raise UsageError(
            f'{output.name} holds the results of {origin} under the name "{old_name}", and this run would drop '
            f'{quote_names(old_results)} to write "{settings.output_column}". Choose another output, or drop them with '
            "--overwrite (in Python, overwrite=True)."
        )
    return [*warnings, f'"overwrite" drops {quote_names(old_results)} from {output.name}: the results of {origin}.']


def _describe_other_origin(last_record: dict[str, Any], layout: OutputLayout) -> str | None:
    """Returns where the results of the commit with this record came from, or None if this run would give the same."""
    if last_record["fingerprint"] not in layout.fingerprints:
        return f"another model or other options ({last_record['model']})"
    if sorted(map(str.lower, last_record["column"])) != sorted(map(str.lower, layout.settings.column)):
        return f"this model on other input ({quote_names(last_record['column'])})"
    return None


def check_model_change(output_name: str, stored: DataFrame, layout: OutputLayout) -> None:
    """Refuses a run on another model's results if "on_model_change" is "fail", or is "keep" and their fields differ."""
    on_model_change = layout.settings.on_model_change
    columns = layout.find_result_columns(stored.schema)
    forbids_other_models = on_model_change == "fail" or (on_model_change == "keep" and columns is None)
    if not forbids_other_models:
        return
    if columns is not None:
        prediction_key = columns.key
    elif layout.prediction_key_name in stored.columns:
        prediction_key = exact_column(layout.prediction_key_name)
    else:
        return
    if not stored.where(~layout.is_from_this_model(prediction_key)).isEmpty():
        detail = ", in other fields," if columns is None else ""
        raise UsageError(
            f'{output_name} holds results of another model or of other options{detail} and "on_model_change" is '
            f'"{on_model_change}". To score its rows again, set it to "rescore".'
        )


def check_rewrite_covers_all_rows(output_name: str, settings: InferSettings, can_merge: bool) -> None:
    """Refuses to write the table anew from a part of the input, which would lose all other rows."""
    if settings.narrows and not can_merge:
        raise UsageError(f'The columns of {output_name} must change, which takes a run without "where" and "limit".')


def check_one_embedding_model(output_name: str, stored: DataFrame, changes: DataFrame, layout: OutputLayout) -> None:
    """Refuses a run whose `changes` would leave another model's vectors among the `stored` rows."""
    key, result = layout.result_columns(stored.schema)
    from_other_models = stored.where(~layout.is_from_this_model(key) & result["error"].isNull())
    their_ids = from_other_models.select(*with_aliases(layout.stored_ids(stored.schema), layout.id_names))
    remaining_count = their_ids.join(changes.select(*layout.id_names), layout.id_names, "anti").count()
    if remaining_count:
        raise UsageError(
            f"{remaining_count:,} row(s) of {output_name} have embeddings from another model or other options, and "
            'with "where" or "limit" they would stay beside this run\'s. Two models\' vectors do not compare. Run '
            'without "where" and "limit", or choose another output.'
        )


def check_max_rows_to_score(settings: InferSettings, work: Work) -> None:
    """Raises RunStopped if more inputs need scoring than "max_rows_to_score" allows."""
    max_rows = settings.max_rows_to_score
    if max_rows is not None and work.to_score > max_rows:
        raise RunStopped(
            f'The run would score {work.to_score:,} inputs, and "max_rows_to_score" is {max_rows:,}. Nothing was '
            "scored. Raise it, or narrow the run."
        )


def check_error_rate(work: Work, changes: DataFrame, results: DataFrame, worker_metrics: WorkerMetrics) -> None:
    """Raises RunStopped if more of the new inputs failed than "max_error_rate" allows.

    `results` has `hash`, `key` and `result` for each input of the work.
    """
    layout = work.layout
    max_rate = layout.settings.max_error_rate
    # The workers' count costs no query. It includes retries of stored errors, so it can only rule a stop out.
    if not has_too_many_errors(worker_metrics.counts["errors"], work.new_count, max_rate):
        return
    failed = work.select_new_failures(results)
    failed_count = failed.count()
    if not has_too_many_errors(failed_count, work.new_count, max_rate):
        return
    example_columns = [sql.col(name) for name in (layout.id_names if layout.keys else ["key"])]
    _, _, causes = count_rows_and_errors(changes.join(failed, "hash"), sql.col("result"), example_columns)
    raise RunStopped(
        f'{failed_count:,} of {work.new_count:,} new inputs failed, and "max_error_rate" is '
        f"{DEFAULT_ERROR_RATE if max_rate is None else max_rate}. Nothing was published; the results so far are kept "
        f"for the next run. {' '.join(map(str, causes))}"
    )


def mixed_model_warnings(output: Output, rows: DataFrame, layout: OutputLayout, model_name: str) -> list[str]:
    """Returns a warning with the number of the output's `rows` from each model, if any is not this run's model."""
    key = layout.result_columns(rows.schema).key
    this_fingerprint = layout.fingerprints[0][:FINGERPRINT_DIGITS]
    row_fingerprint = sql.when(layout.is_from_this_model(key), this_fingerprint).otherwise(
        sql.substring(key, 1, FINGERPRINT_DIGITS)
    )
    row_counts = Counter[str](dict(rows.where(key.isNotNull()).groupBy(row_fingerprint).count().collect()))
    if set(row_counts) <= {this_fingerprint}:
        return []
    name_by_fingerprint = {this_fingerprint: f"this run's {model_name}"}
    for commit in output.commits():
        if commit.record and "fingerprint" in commit.record:
            name_by_fingerprint.setdefault(commit.record["fingerprint"][:FINGERPRINT_DIGITS], commit.record["model"])
        if set(row_counts) <= set(name_by_fingerprint):
            break
    shares = (
        f"{count:,} row(s) from {name_by_fingerprint.get(fingerprint, 'an earlier model')} (fingerprint {fingerprint})"
        for fingerprint, count in row_counts.most_common()
    )
    return [
        f'"{layout.settings.output_column}" in {output.name} holds results of another model or of other options: '
        f'{"; ".join(shares)}. To score all rows with this model, run without "where" and "limit".'
    ]
