"""The output's columns, and the ids and digests by which input rows are matched with stored ones.

- The *carried* columns are those of the input that the output holds too.
- After them come the columns of each prediction, this run's or another job's, and last those that users have added.
- A row's *id* is the user's "key" or, without one, its digest. hashing.py describes the digest.
"""

from collections.abc import Sequence

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import StringType, StructField, StructType

from sparkhf.errors import UsageError, prefixed_errors
from sparkhf.settings.scoring import InferSettings
from sparkhf.spark.io.cells import type_of
from sparkhf.spark.io.columns import (
    check_key_types,
    column_or_none,
    exact_column,
    find_column,
    find_top_level_columns,
    visible_names,
    with_aliases,
)
from sparkhf.spark.io.output import check_storable
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.infer.dependencies import find_dependencies, in_order_of_dependencies
from sparkhf.spark.jobs.infer.description import TableDescription, catalog_name, key_column_name
from sparkhf.spark.jobs.infer.documents.plan import DocumentRows
from sparkhf.spark.jobs.infer.hashing import key_as_text, row_digest
from sparkhf.spark.jobs.infer.other_predictions import OtherPrediction
from sparkhf.spark.jobs.infer.prediction_layout import (
    PredictionLayout,
    name_result_columns,
    null_result_columns,
    types_by_name,
)
from sparkhf.spark.jobs.infer.predictions import Prediction
from sparkhf.spark.jobs.infer.sharing import ColumnPlan


class OutputLayout:
    """Builds the column expressions that turn input rows into output rows, and that read stored rows back.

    Creating it raises UsageError if a column is missing, has the name of a result's column, or does not suit Delta.

    Attributes:
        keys: The columns of the user's "key", as expressions that work on the input and on the output.
        naming_keys: The columns by which a message names a row: the key's or, for a chunk, its document's.
        where, limit: Those settings, unless they have picked the documents that the rows are made of.
        id_names: `id0`, `id1`, ...: the names that `to_comparable_rows` gives the columns of the id.
        carried: The carried columns as expressions on the input, by their names in the output.
        schema: The columns that sparkhf writes: the carried ones, and those of all predictions.
        users_fields: The columns that users have added, and that stay.
        own: The run's predictions.
        roots: Those of them that read only the input. The others are *dependent*.
        others: The predictions of other jobs.
        in_order: All predictions, each after those that it reads.
        description: What the output is to say of itself after this run.
    """

    def __init__(
        self, source: Input, settings: InferSettings, predictions: Sequence[Prediction], plan: ColumnPlan
    ) -> None:
        # Only the names are checked here, since a column of a type that Delta refuses may not be carried.
        check_storable(StructType([StructField(name, StringType()) for name in source.rows.columns]), settings.output)
        self.settings = settings
        self.plan = plan
        self.keys = [find_column(source, name) for name in settings.key]
        key_types = [type_of(source, key).simpleString() for key in self.keys]
        check_key_types(key_types, settings.key)
        documents = source.plan if isinstance(source, DocumentRows) else None
        self.naming_keys = [find_column(source, name) for name in documents.key] if documents else self.keys
        picks_rows = not (documents and documents.picks_documents)
        self.where = settings.where if picks_rows else None
        self.limit = settings.limit if picks_rows else None
        self.id_names = [f"id{index}" for index in range(len(self.keys) or 1)]
        self.carried = _find_carried_columns(source, settings, plan, has_predictions=bool(predictions))
        self.carried_input = Input(source.rows.select(*self.carried.values()), source.name)

        null_columns = _list_null_columns(predictions, plan)
        _check_names_are_free(null_columns, self.carried_input, settings)
        named_nulls = [column.alias(name) for columns in null_columns.values() for name, column in columns.items()]
        output_rows = Input(self.carried_input.rows.select("*", *named_nulls), "the rows to write")
        self.schema = StructType([plan.other_fields.get(each.name, each) for each in output_rows.rows.schema])
        check_storable(self.schema, settings.output)
        written_names = {name.lower() for name in self.schema.names}
        self.users_fields = [each for each in plan.users_fields if each.name.lower() not in written_names]

        depends_on = {each.name: find_dependencies(each, source, null_columns) for each in predictions}
        depends_on |= {name: record.depends_on for name, record in plan.others.items()}
        order = in_order_of_dependencies(depends_on)
        readable = {name: output_rows if depends_on[name] else source for name in order}
        key_text = key_as_text(self.keys, key_types) if self.keys else None
        self.own: list[PredictionLayout] = []
        for index, prediction in enumerate(predictions):
            name = prediction.name
            with prefixed_errors(prediction.request.message_prefix):
                if depends_on[name]:
                    _check_is_carried(prediction.settings.column, source, self.carried_input)
                self.own.append(PredictionLayout(prediction, index, readable[name], depends_on[name], key_text, plan))
        self.others: list[OtherPrediction] = []
        for index, (name, record) in enumerate(plan.others.items(), start=len(predictions)):
            assert key_text is not None, "plan_columns keeps no other predictions without a key"
            with prefixed_errors(_about_other_prediction(name, settings)):
                self.others.append(OtherPrediction(name, record, index, readable[name], key_text))
        self.roots = [each for each in self.own if not each.depends_on]
        all_predictions: list[PredictionLayout | OtherPrediction] = [*self.own, *self.others]
        self.in_order = sorted(all_predictions, key=lambda each: order.index(each.name))

        records = {**plan.others, **{each.name: each.describe() for each in self.own}}
        input_id = source.table.detail.id if source.table else None
        ordered_records = {name: records[name] for name in null_columns}
        self.description = TableDescription(
            source.location, input_id, catalog_name(source), settings.key, self.schema.names, ordered_records
        )

    @property
    def is_steady(self) -> bool:
        """Whether the same version of the input always gives the same rows and hashes."""
        return not self.settings.narrows and all(prediction.is_steady for prediction in self.own)

    @property
    def numbers_rows(self) -> bool:
        """Whether a row's input hashes depend on the other rows."""
        return any(prediction.numbers_rows for prediction in self.own)

    @property
    def input_names(self) -> list[str]:
        """The columns of `to_comparable_rows` that hold what the predictions read."""
        own_names = [name for each in self.roots for name in (each.hash_name, each.texts_name)]
        return [*own_names, *(each.hashes_name for each in self.others if not each.depends_on)]

    def to_comparable_rows(self, rows: DataFrame, *more: Column, stored: bool = False) -> DataFrame:
        """Returns the input's rows, or with `stored` the output's, in the form in which the job compares them.

        They have `row`, the ids and the `input_names` as changes.py describes them, `digest`, and any `more` columns.
        """
        carried = self.stored_carried() if stored else list(self.carried.values())
        inputs = []
        named_hashes = []
        for prediction in self.roots:
            cells_hash, texts = prediction.hash_and_texts(carried)
            inputs += [cells_hash, texts]
            named_hashes.append(cells_hash.alias(key_column_name(prediction.name)))
        inputs += [other.hashes for other in self.others if not other.depends_on]
        digest = row_digest([*carried, *named_hashes])
        return rows.select(
            sql.struct(*carried).alias("row"),
            digest.alias("digest"),
            *with_aliases(self.keys or [digest], self.id_names),
            *with_aliases(inputs, self.input_names),
            *more,
        )

    def stored_carried(self) -> list[Column]:
        """Returns the carried columns as expressions on the output."""
        return [exact_column(name) for name in self.carried]

    def stored_digest(self, schema: StructType) -> Column:
        """Returns the digest of a row in an output table with this schema, which may lack the run's new columns."""
        carried = [exact_column(name) for name in self.carried if name in schema.names]
        hashes = [each.stored_hash(schema).alias(key_column_name(each.name)) for each in self.roots]
        return row_digest([*carried, *hashes])

    def stored_ids(self, schema: StructType) -> list[Column]:
        """Returns the id of a row in an output table with this schema."""
        return self.keys or [self.stored_digest(schema)]

    def new_fields(self, schema: StructType) -> list[StructField]:
        """Returns the columns that the run writes, and that a table with this schema lacks."""
        return [each for each in self.schema if each.name not in schema.names]

    def has_key_columns(self, schema: StructType) -> bool:
        return set(find_top_level_columns(self.settings.key, self.carried)) <= set(schema.names)

    def can_merge_into(self, schema: StructType) -> bool:
        """Returns whether a table with this schema needs no other change to its columns than new ones."""
        kept_types = types_by_name(StructType([*self.schema, *self.users_fields]))
        # Without a key, a new prediction changes the id of every row.
        gains_prediction = any(each.name not in self.carried for each in self.new_fields(schema))
        keeps_ids = self.has_key_columns(schema) if self.keys else not gains_prediction
        return types_by_name(schema).items() <= kept_types.items() and keeps_ids

    def carries_model_inputs(self) -> bool:
        """Returns whether the output surely holds all that the predictions read, so that a stored row can be scored."""
        if self.settings.select and any(each.where for each in self.roots):
            return False
        names = [name for each in self.roots for name in each.settings.column]
        names += [name for each in self.others if not each.depends_on for name in each.record.column]
        return all(column_or_none(self.carried_input, name) is not None for name in names)


def _list_null_columns(predictions: Sequence[Prediction], plan: ColumnPlan) -> dict[str, dict[str, Column]]:
    """Returns for each prediction its columns by name, as nulls of their types. The table's own order is kept."""
    columns = {each.name: name_result_columns(each, *null_result_columns(each)) for each in predictions}
    for name, record in plan.others.items():
        fields = [plan.other_fields[column_name] for column_name in record.column_names(name)]
        columns[name] = {each.name: sql.lit(None).cast(each.dataType) for each in fields}
    new_names = {former_name: name for name, former_name in plan.former_names.items()}
    stored_order = [new_names.get(name, name) for name in (plan.stored.predictions if plan.stored else ())]
    return {name: columns[name] for name in [*stored_order, *columns] if name in columns}


def _check_names_are_free(columns: dict[str, dict[str, Column]], carried: Input, settings: InferSettings) -> None:
    """Raises UsageError if a prediction has a column with the name of a carried one, or of another prediction's."""
    by_setting = "--output-column (in Python, output_column)"
    cure = 'another name under "predictions"' if settings.predictions else by_setting
    taken = dict.fromkeys(map(str.lower, carried.rows.columns), carried.name)
    for prediction_name, column_names in columns.items():
        for name in column_names:
            if name.lower() in taken:
                raise UsageError(
                    f'There is a column "{name}" in {taken[name.lower()]} already. Name the result with {cure}.'
                )
            taken[name.lower()] = f'the prediction "{prediction_name}"'


def _check_is_carried(names: Sequence[str], source: Input, carried: Input) -> None:
    """Refuses a dependent prediction that also reads a column of the input which the output lacks."""
    for name in names:
        if column_or_none(source, name) is not None and column_or_none(carried, name) is None:
            raise UsageError(f'It reads another prediction, so its column "{name}" must be among those in "select".')


def _about_other_prediction(name: str, settings: InferSettings) -> str:
    return f'{settings.output} has the prediction "{name}" of another job, which only "drop_predictions" removes. '


def _find_carried_columns(
    source: Input, settings: InferSettings, plan: ColumnPlan, has_predictions: bool
) -> dict[str, Column]:
    """Returns the input's columns that the output holds, by their names there: the key's, and those of every job."""
    input_names = visible_names(source)
    # Each selection comes with the start of a message about it. None selects all.
    selections = [(_about_other_prediction(name, settings), each.select) for name, each in plan.others.items()]
    if has_predictions or settings.select or not selections:
        selections.insert(0, ("", settings.select or None))
    carries_all = any(names is None for _, names in selections)
    whole_columns = input_names if carries_all else find_top_level_columns(settings.key, input_names)
    carried = {name: exact_column(name).alias(name) for name in whole_columns}
    input_spelling = {name.lower(): name for name in input_names}
    for message_prefix, names in selections:
        for selected in names or ():
            with prefixed_errors(message_prefix):
                column = find_column(source, input_spelling.get(selected.lower(), selected))
            # Spark names a nested field by the last part of its path.
            name = source.rows.select(column).columns[0]
            carried[name] = column.alias(name)
    return carried
