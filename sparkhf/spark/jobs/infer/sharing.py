"""Decides what becomes of each column that the output has already. Several jobs and the table's users may share it.

A stored prediction is this run's if it has the name of one of the run's, or is renamed to it. It goes only if the run
is told to drop it. Any other is another job's, and stays. So does every column that sparkhf did not write.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pyspark.sql.types import StructField, StructType

from sparkhf.errors import UsageError, did_you_mean, quote_names
from sparkhf.settings.scoring import InferSettings
from sparkhf.spark.jobs.infer.description import PredictionRecord, TableDescription, key_column_name
from sparkhf.spark.jobs.infer.predictions import Prediction

OVERWRITE = "--overwrite (in Python, overwrite=True)"


@dataclass(frozen=True)
class ColumnPlan:
    """What a run keeps of the output's columns. It is empty for a table that the job has not written.

    Attributes:
        stored: The table's description as the run found it.
        former_names: For each of the run's predictions that the table has, its name there.
        others: The predictions of other jobs, by name.
        other_fields: The columns of those predictions.
        users_fields: The columns that sparkhf did not write.
        warnings: What the user should know about the plan.
    """

    stored: TableDescription | None = None
    former_names: dict[str, str] = field(default_factory=dict)
    others: dict[str, PredictionRecord] = field(default_factory=dict)
    other_fields: dict[str, StructField] = field(default_factory=dict)
    users_fields: list[StructField] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def plan_columns(
    stored: TableDescription, schema: StructType, settings: InferSettings, predictions: Sequence[Prediction]
) -> ColumnPlan:
    """Returns the plan for an output with this description and schema. Raises UsageError if it would lose a column."""
    # A prediction whose columns someone has dropped from the table is gone.
    unclaimed = {
        name: each for name, each in stored.predictions.items() if set(each.column_names(name)) & {*schema.names}
    }
    warnings = _remove_dropped(unclaimed, settings)
    former_names = {}
    for prediction in predictions:
        if former_name := _find_name(prediction.name, unclaimed) or _find_renamed(prediction, unclaimed):
            former_names[prediction.name] = former_name
            del unclaimed[former_name]

    written_names = {*stored.columns, *(name for each in predictions for name in _find_unrecorded(each, schema))}
    users_fields = [each for each in schema if each.name not in written_names]
    if not settings.key:
        warnings += _check_nothing_to_keep(unclaimed, users_fields, settings)
        return ColumnPlan(stored, former_names, warnings=warnings)
    other_fields: dict[str, StructField] = {}
    for name, record in unclaimed.items():
        _check_can_be_kept(name, record, schema, settings.output)
        other_fields |= {column_name: schema[column_name] for column_name in record.column_names(name)}
    return ColumnPlan(stored, former_names, unclaimed, other_fields, users_fields, warnings)


def _find_name(name: str, records: dict[str, PredictionRecord]) -> str | None:
    return next((stored_name for stored_name in records if stored_name.lower() == name.lower()), None)


def _remove_dropped(records: dict[str, PredictionRecord], settings: InferSettings) -> list[str]:
    """Removes the predictions to drop from `records`. Returns a warning for each that is not there."""
    # A scheduled job must not fail on the night after the one on which it has dropped a prediction.
    absent = [name for name in settings.drop_predictions if not _find_name(name, records)]
    for name in settings.drop_predictions:
        records.pop(_find_name(name, records) or "", None)
    return [
        f'"drop_predictions" names "{name}", which is no prediction in {settings.output}.{did_you_mean(name, records)}'
        for name in absent
    ]


def _find_renamed(prediction: Prediction, records: dict[str, PredictionRecord]) -> str | None:
    """Returns the stored prediction with the same model and input columns, to which a new "output_column" refers."""
    if prediction.request.is_listed:
        return None
    columns = prediction.model.task.columns
    template = columns.template.text if columns.template else None
    names = [
        name
        for name, record in records.items()
        if record.fingerprint in prediction.model.spec.accepted_fingerprints
        and [each.lower() for each in record.column] == [each.lower() for each in prediction.settings.column]
        and (record.cells and record.cells.template) == template
    ]
    if len(names) > 1:
        raise UsageError(
            f'"{prediction.name}" could be a new name for any of {quote_names(names)}, which have this model and these '
            'columns. Name it under "predictions", and any that it replaces in "drop_predictions".'
        )
    return names[0] if names else None


def _find_unrecorded(prediction: Prediction, schema: StructType) -> list[str]:
    """Returns the columns that a killed run has added for this prediction, where a MERGE can carry no record."""
    name = prediction.name
    result_names = [f"{name}_{each}" for each in prediction.model.fields] if prediction.settings.flatten else [name]
    names = [*result_names, key_column_name(name)]
    if not set(names) <= set(schema.names):
        return []
    has_its_type = prediction.settings.flatten or schema[name].dataType.simpleString() == prediction.model.result_type
    return names if has_its_type else []


def _check_nothing_to_keep(
    others: dict[str, PredictionRecord], users_fields: list[StructField], settings: InferSettings
) -> list[str]:
    """Refuses a run without a key on a table that has others' columns. With "overwrite", returns warnings instead."""
    users_names = quote_names(each.name for each in users_fields)
    if users_fields and not settings.overwrite:
        raise UsageError(
            f"Someone has added the column(s) {users_names} to {settings.output}. Their values can stay only if the "
            f'job has a "key", by which it finds each row again. Give one, or drop them with {OVERWRITE}.'
        )
    if others and not settings.overwrite:
        raise UsageError(
            f"{settings.output} has the prediction(s) {quote_names(others)}, which this run does not make. They can "
            'stay only if the job has a "key", by which it finds each row again. Give one, add them to "predictions", '
            'or remove them with "drop_predictions".'
        )
    warnings = [f'"overwrite" drops the values of {users_names}, which someone added to {settings.output}.']
    return (warnings if users_fields else []) + [
        f'"overwrite" drops "{name}", the results of {record.model}, which can stay only with a "key".'
        for name, record in others.items()
    ]


def _check_can_be_kept(name: str, record: PredictionRecord, schema: StructType, output_name: str) -> None:
    cure = 'Run its own job once, or remove it with "drop_predictions".'
    if missing := [each for each in record.column_names(name) if each not in schema.names]:
        raise UsageError(f'The prediction "{name}" in {output_name} has lost {quote_names(missing)}. {cure}')
    if record.cells is None:
        raise UsageError(
            f'An earlier sparkhf wrote "{name}" to {output_name}, and did not record how it reads a row. {cure}'
        )


def check_same_rows(plan: ColumnPlan, planned: TableDescription, settings: InferSettings) -> None:
    """Refuses another input or key than the other jobs have, with which each job would delete the others' rows."""
    if not plan.others or plan.stored is None or settings.overwrite:
        return
    # A table that had no key takes the first that a job brings.
    if plan.stored.key and not planned.has_key_of(plan.stored):
        difference = f"the key {quote_names(plan.stored.key)}"
    elif not planned.has_input_of(plan.stored):
        difference = f"the input {plan.stored.input_name or plan.stored.input or 'of a DataFrame'}"
    else:
        return
    raise UsageError(
        f"{settings.output} also has the prediction(s) {quote_names(plan.others)}, with {difference}. Jobs that share "
        f"a table need the same input and key. To change those for all of them, run once with {OVERWRITE}."
    )
