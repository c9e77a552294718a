"""Keeps a run from dropping columns that it could not bring back, and from mixing two models' results unnoticed."""

from collections import Counter

from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError, quote_names
from sparkhf.spark.io.output import Output
from sparkhf.spark.jobs.infer.layout import MODEL_DIGITS, OutputLayout, with_aliases


def check_columns(output: Output, stored: DataFrame, layout: OutputLayout, input_columns: list[str]) -> list[str]:
    """Refuses a run that would drop a user's column or another model's results, unless it may "overwrite" them.

    Returns a warning for each such loss that was allowed. `stored` has the rows of an output that the job wrote.
    """
    job = layout.job
    record = output.ownership.record
    old_name = record.get("output_column", job.output_column)
    old_results = [
        name for name in stored.columns if f"{name}_".startswith(f"{old_name}_") and name not in input_columns
    ]
    expected = [*input_columns, old_name, *(f"{old_name}_{field}" for field in ("key", *layout.fields))]
    added = output.ownership.users_columns(layout.schema.names, expected)
    warnings = output.check_added_columns(added, job.overwrite)
    old_results = [name for name in old_results if name not in added]
    if not old_results or old_name.lower() == job.output_column.lower():
        return warnings

    if record["fingerprint"] not in layout.fingerprints:
        origin = f"another model or other options ({record['model']})"
    elif sorted(map(str.lower, record["column"])) != sorted(map(str.lower, job.column)):
        origin = f"this model on other input ({quote_names(record['column'])})"
    else:
        return warnings  # The results only get a new name.
    if not job.overwrite:
        raise UsageError(
            f'{output.name} holds the results of {origin} under the name "{old_name}", and this run would drop '
            f'{quote_names(old_results)} to write "{job.output_column}". Choose another output, or drop them with '
            "--overwrite (in Python, overwrite=True)."
        )
    return [*warnings, f'"overwrite" drops {quote_names(old_results)} from {output.name}: the results of {origin}.']


def check_one_embedding_model(name: str, stored: DataFrame, changes: DataFrame, layout: OutputLayout) -> None:
    """Refuses a run whose `changes` would leave another model's vectors among the `stored` rows of table `name`."""
    key, result = layout.own_result(stored.schema)
    of_other_models = stored.where(~layout.is_own(key) & result["error"].isNull())
    ids = of_other_models.select(*with_aliases(layout.stored_ids(stored.schema), layout.ids))
    if count := ids.join(changes.select(*layout.ids), layout.ids, "anti").count():
        raise UsageError(
            f'{count:,} row(s) of {name} have embeddings from another model or other options, and with "where" or '
            '"limit" they would stay beside this run\'s. Two models\' vectors do not compare. Run without "where" and '
            '"limit", or choose another output.'
        )


def mixed_model_warnings(output: Output, rows: DataFrame, layout: OutputLayout, own_model: str) -> list[str]:
    """Returns a warning with the number of `rows` from each model, if any of them is not this run's."""
    key, _ = layout.own_result(rows.schema)
    own = layout.fingerprints[0][:MODEL_DIGITS]
    fingerprint = sql.when(layout.is_own(key), own).otherwise(sql.substring(key, 1, MODEL_DIGITS))
    counts = Counter[str](dict(rows.where(key.isNotNull()).groupBy(fingerprint).count().collect()))
    if set(counts) <= {own}:
        return []
    models = {own: f"this run's {own_model}"}
    for commit in output.commits():
        if commit.record and "fingerprint" in commit.record:
            models.setdefault(commit.record["fingerprint"][:MODEL_DIGITS], commit.record["model"])
        if set(counts) <= set(models):
            break
    shares = (
        f"{count:,} row(s) from {models.get(digits, 'an earlier model')} (fingerprint {digits})"
        for digits, count in counts.most_common()
    )
    return [
        f'"{layout.job.output_column}" in {output.name} holds results of another model or of other options: '
        f'{"; ".join(shares)}. To score all rows with this model, run without "where" and "limit".'
    ]
