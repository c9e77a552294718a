"""Checks that stop a run before it loses data, mixes two models' results unnoticed, or passes a limit of the user's.

Throughout, `stored` has the rows of an output table that the job wrote, and `changes` has the columns that changes.py
describes.
"""

import uuid
from collections import Counter
from collections.abc import Sequence

from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkhf.errors import RunStopped, UsageError, quote_names
from sparkhf.settings.scoring import InferSettings
from sparkhf.spark.io.columns import check_key, exact_column, with_aliases
from sparkhf.spark.io.output import Output
from sparkhf.spark.io.readers.for_scoring import LACKS_PARSERS
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.infer.description import key_column_name, models_in
from sparkhf.spark.jobs.infer.documents.plan import KEY_COLUMN
from sparkhf.spark.jobs.infer.hashing import FINGERPRINT_DIGITS
from sparkhf.spark.jobs.infer.layout import OutputLayout
from sparkhf.spark.jobs.infer.outcome import DEFAULT_ERROR_RATE, count_rows_and_errors, has_too_many_errors
from sparkhf.spark.jobs.infer.prediction_layout import PredictionLayout
from sparkhf.spark.jobs.infer.predictions import Prediction
from sparkhf.spark.jobs.infer.races import is_shared
from sparkhf.spark.jobs.infer.sharing import OVERWRITE
from sparkhf.spark.jobs.infer.work import Work


class TooManyErrors(RunStopped):
    """A prediction has spent its error budget. The message ends with the causes and the keys of some rows."""

    def __init__(self, without_examples: str, examples: str = "") -> None:
        super().__init__(f"{without_examples} {examples}".rstrip())
        self.without_examples = without_examples


def check_has_something_to_do(settings: InferSettings, predictions: Sequence[Prediction]) -> None:
    """Refuses a run that only drops predictions, on an output that the job has not written."""
    if not predictions:
        raise UsageError(f"The scoring job has not written {settings.output}, so it has no predictions to drop.")


def check_users_columns(output: Output, stored: DataFrame, layout: OutputLayout) -> list[str]:
    """Refuses to write over values of the table's users, unless the run may "overwrite" them. Then it warns.

    Those are in a column of theirs whose name the run now needs, or in a field that they added to a carried struct.
    """
    taken_names = [each.name for each in layout.plan.users_fields if each not in layout.users_fields]
    with_values = [name for name in taken_names if not stored.where(exact_column(name).isNotNull()).isEmpty()]
    if with_values and not layout.settings.overwrite:
        raise UsageError(
            f"Someone has added the column(s) {quote_names(with_values)} to {output.name}, and a prediction or a "
            "column of the input has the same name. Give the prediction another name, leave the input's column out "
            f'with "select", or write over their values with {OVERWRITE}.'
        )
    lost = [*with_values, *output.ownership.nested_fields_added_by_others()]
    return output.check_added_columns(lost, layout.settings.overwrite)


def check_key_finds_stored_rows(output_name: str, stored: DataFrame, layout: OutputLayout) -> None:
    """Refuses a new key by which the values of other jobs and of users could not be told apart."""
    described = layout.plan.stored
    if described is None or not is_shared(layout):
        return
    if not layout.has_key_columns(stored.schema):
        raise UsageError(
            f'{output_name} lacks a column of the "key" {quote_names(layout.settings.key)}, so the columns that others '
            'keep in it would lose their rows. First add it to "select" in a run with the old key.'
        )
    if not layout.description.has_key_of(described):
        check_key(stored.select(*layout.keys), layout.settings.key, output_name)


def check_is_only_job_on_chunks(output_name: str, layout: OutputLayout) -> None:
    """Refuses to share a table of chunks. Each job would cut them for its own models, and undo the other's work."""
    if layout.settings.chunk_tokens and layout.others:
        raise UsageError(
            f"{output_name} has the prediction(s) {quote_names(each.name for each in layout.others)}, which this run "
            'does not make, and chunks must fit every model that reads them. Add them to "predictions", or remove them '
            'with "drop_predictions".'
        )


def check_keeps_chunks(output_name: str, stored: DataFrame, layout: OutputLayout) -> None:
    """Refuses to replace a table of chunks by whole documents, as a run that forgot "chunk_tokens" would."""
    has_chunks = {"chunk_id", KEY_COLUMN} <= set(stored.columns)
    if has_chunks and "chunk_id" not in layout.schema.names and not layout.settings.overwrite:
        raise UsageError(
            f'{output_name} has a row for each chunk, and this run has no "chunk_tokens". Give that setting, or '
            f"replace the chunks by whole documents with {OVERWRITE}."
        )


def check_can_still_parse(output_name: str, stored: DataFrame, source: Input) -> None:
    """Refuses to delete the rows of parsed files only because the packages that parse them have gone missing."""
    if KEY_COLUMN in stored.columns and any(each.kind == LACKS_PARSERS for each in source.skipped_files):
        raise UsageError(
            f"{output_name} has rows of PDF, HTML or DOCX files, which this Python cannot parse. Install the packages: "
            'pip install "sparkhf[documents]"'
        )


def check_model_change(output_name: str, stored: DataFrame, prediction: PredictionLayout) -> None:
    """Refuses a run on another model's results if "on_model_change" is "fail", or is "keep" and their fields differ."""
    on_model_change = prediction.settings.on_model_change
    has_other_fields = prediction.find_columns(stored.schema, prediction.former_name) is None
    forbids_other_models = on_model_change == "fail" or (on_model_change == "keep" and has_other_fields)
    key_name = key_column_name(prediction.former_name)
    if not forbids_other_models or key_name not in stored.columns:
        return
    if not stored.where(~prediction.is_from_this_model(exact_column(key_name))).isEmpty():
        detail = ", in other fields," if has_other_fields else ""
        raise UsageError(
            f"{prediction.message_prefix}{output_name} holds results of another model or of other options{detail} and "
            f'"on_model_change" is "{on_model_change}". To score its rows again, set it to "rescore".'
        )


def check_rewrite_covers_all_rows(output_name: str, settings: InferSettings, can_merge: bool) -> None:
    """Refuses to write the table anew from a part of the input, which would lose all other rows."""
    if settings.narrows and not can_merge:
        raise UsageError(f'The columns of {output_name} must change, which takes a run without "where" and "limit".')


def check_one_embedding_model(output_name: str, stored: DataFrame, changes: DataFrame, layout: OutputLayout) -> None:
    """Refuses a run whose `changes` would leave another model's vectors among the `stored` rows."""
    for prediction in (each for each in layout.own if "embedding" in each.fields):
        key, result = prediction.stored_columns(stored.schema)
        from_other_models = stored.where(~prediction.is_from_this_model(key) & result["error"].isNull())
        their_ids = from_other_models.select(*with_aliases(layout.stored_ids(stored.schema), layout.id_names))
        remaining_count = their_ids.join(changes.select(*layout.id_names), layout.id_names, "anti").count()
        if remaining_count:
            raise UsageError(
                f"{prediction.message_prefix}{remaining_count:,} row(s) of {output_name} have embeddings from another "
                'model or other options, and with "where" or "limit" they would stay beside this run\'s. Two models\' '
                'vectors do not compare. Run without "where" and "limit", or choose another output.'
            )


def check_max_rows_to_score(work: Work) -> None:
    """Raises RunStopped if more of a prediction's inputs need scoring than "max_rows_to_score" allows."""
    max_rows = work.prediction.settings.max_rows_to_score
    if max_rows is not None and work.to_score > max_rows:
        raise RunStopped(
            f'{work.prediction.message_prefix}The run would score {work.to_score:,} inputs, and "max_rows_to_score" '
            f"is {max_rows:,}. None of them was scored. Raise it, or narrow the run."
        )


def check_error_rate(
    layout: OutputLayout, work: Work, changes: DataFrame, staged_results: DataFrame | None, failed_count: int
) -> None:
    """Raises RunStopped if `failed_count` is more of a prediction's new inputs than "max_error_rate" allows."""
    prediction = work.prediction
    max_rate = prediction.settings.max_error_rate
    if not has_too_many_errors(failed_count, work.new_count, max_rate):
        return
    # The hash gets a name that no carried column has.
    own_name = f"hash_{uuid.uuid4().hex}"
    rows = changes.select("row.*", sql.col(prediction.hash_name).alias(own_name))
    names = [f"name{index}" for index in range(len(layout.naming_keys))]
    named = rows.select(*with_aliases(layout.naming_keys, names), sql.col(own_name).alias("hash"))
    failed = named.join(work.select_new_failures(staged_results), "hash")
    example_columns = [sql.col(name) for name in names or ["key"]]
    _, _, causes = count_rows_and_errors(failed, sql.col("result"), example_columns)
    raise TooManyErrors(
        f'{prediction.message_prefix}{failed_count:,} of {work.new_count:,} new inputs failed, and "max_error_rate" '
        f"is {DEFAULT_ERROR_RATE if max_rate is None else max_rate}. Nothing was published; the results so far are "
        "kept for the next run. To publish the failures as error rows, raise that setting.",
        examples=" ".join(map(str, causes)),
    )


def mixed_model_warnings(output: Output, rows: DataFrame, prediction: PredictionLayout) -> list[str]:
    """Returns a warning with the number of the output's `rows` from each model, if any is not the prediction's."""
    key = prediction.stored_columns(rows.schema).key
    this_fingerprint = prediction.fingerprints[0][:FINGERPRINT_DIGITS]
    row_fingerprint = sql.when(prediction.is_from_this_model(key), this_fingerprint).otherwise(
        sql.substring(key, 1, FINGERPRINT_DIGITS)
    )
    row_counts = Counter[str](dict(rows.where(key.isNotNull()).groupBy(row_fingerprint).count().collect()))
    if set(row_counts) <= {this_fingerprint}:
        return []
    name_by_fingerprint = {this_fingerprint: f"this run's {prediction.model.resolved.name}"}
    for commit in output.commits():
        if commit.record and commit.record.get("job", "infer") == "infer":
            for entry in models_in(commit.record).values():
                name_by_fingerprint.setdefault(entry["fingerprint"][:FINGERPRINT_DIGITS], entry["model"])
        if set(row_counts) <= set(name_by_fingerprint):
            break
    shares = (
        f"{count:,} row(s) from {name_by_fingerprint.get(fingerprint, 'an earlier model')} (fingerprint {fingerprint})"
        for fingerprint, count in row_counts.most_common()
    )
    return [
        f'"{prediction.name}" in {output.name} holds results of another model or of other options: '
        f'{"; ".join(shares)}. To score all rows with this model, run without "where" and "limit".'
    ]
