"""Decides which column holds a job's documents, and what the rows that are made of them look like."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pyspark.sql import Column
from pyspark.sql import functions as sql
from pyspark.sql.types import BinaryType

from sparkhf.documents.parsing import require_parsers
from sparkhf.errors import UsageError, prefixed_errors
from sparkhf.settings.scoring import InferSettings
from sparkhf.spark.io.cells import type_of
from sparkhf.spark.io.columns import (
    exact_column,
    filter_input,
    find_column,
    find_top_level_columns,
    text_column,
    visible_names,
)
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.infer.predictions import Prediction
from sparkhf.spark.udf.chunks import check_budget
from sparkhf.spark.udf.documents import CHUNK_COLUMNS

KEY_COLUMN = "document_key"
ERROR_COLUMN = "document_error"
# A parsed file's text has this name.
TEXT = "text"
CHUNK_TEXT = "chunk_text"


def has_documents(source: Input, settings: InferSettings) -> bool:
    return bool(settings.chunk_tokens or settings.parse or source.files)


class DocumentPlan:
    """How a job turns documents into rows. Creating it raises UsageError if the settings do not suit the input.

    Args:
        source: The job's input, with a row for each document.
        settings: The settings as the user gave them.
        predictions: The job's predictions, whose settings name columns of that input.

    Attributes:
        parses: Whether the documents are files. If not, they are texts.
        key: The columns that identify a document.
        column: The column that has the documents. The files of a folder are in none, and go by the name "text".
        text_name: The column of the rows that the models read.
        picks_documents: Whether "where" and "limit" pick documents. If "where" needs their rows, both pick rows.
        kept_names: The input's columns that the rows have.
        own_types: The SQL type of each column that the rows have besides those.
        row_settings: The settings by which the rows are scored.
        predictions: The predictions, with settings that name columns of the rows.
        chunk_readers: The models that each chunk must fit.
        fingerprint: It changes with whatever makes other rows of the same document.
    """

    def __init__(self, source: Input, settings: InferSettings, predictions: Sequence[Prediction]) -> None:
        self.settings = settings
        self.parses = settings.parse or bool(source.files)
        self.key = settings.key or (["path"] if source.files else [])
        if not self.key:
            setting = "chunk_tokens" if settings.chunk_tokens else "parse"
            raise UsageError(f'"{setting}" needs a "key": the columns by which a later run finds each document again.')
        if settings.parse:
            require_parsers('"parse"')
        self.column = TEXT if source.files else _choose_column(source, settings, predictions)
        self.text_name = CHUNK_TEXT if settings.chunk_tokens else TEXT
        self.picks_documents = _is_condition_on(source, settings.where)
        self.kept_names = self._choose_kept_names(source)
        self.own_types = self._choose_own_types()
        self._check_names_are_free(source)

        row_values = {"key": ["chunk_id"] if settings.chunk_tokens else settings.key, "select": self._select()}
        self.row_settings = settings.model_copy(update=row_values)
        self.predictions = [self._on_rows(prediction, row_values) for prediction in predictions]
        readers = [each for each in self.predictions if self.text_name in each.settings.column]
        self.chunk_readers = [each.model for each in readers]
        budget = self._check_chunk_readers(readers) if settings.chunk_tokens else None
        self.fingerprint = repr([self.key, self.column, self.parses, list(self.own_types), budget])

    @property
    def chunk_names(self) -> list[str]:
        return [name for name in self.own_types if name in CHUNK_COLUMNS]

    @property
    def kept_columns(self) -> Column:
        """A struct of the `kept_names`."""
        return sql.struct(*map(exact_column, self.kept_names))

    @property
    def narrows_documents(self) -> bool:
        """Whether a run covers only some of the documents."""
        return self.settings.narrows and self.picks_documents

    @property
    def keeps_text(self) -> bool:
        """Whether the rows have the whole text of a parsed file."""
        return TEXT in self.own_types

    def cell(self, source: Input) -> Column:
        """Returns the bytes of each document in a table."""
        return find_column(source, self.column).cast("binary")

    def describe_rows(self, source: Input) -> "DocumentRows":
        """Returns the input of a run on this version of the documents."""
        nulls = [sql.lit(None).cast(sql_type).alias(name) for name, sql_type in self.own_types.items()]
        rows = source.rows.select(*map(exact_column, self.kept_names), *nulls)
        # With the start of its key, each unreadable document is an input of its own, and counts as one failure.
        error = sql.concat(sql.col(ERROR_COLUMN), sql.lit("\n"), sql.substring(KEY_COLUMN, 1, 16))
        fields = {**vars(source), "rows": rows, "read_errors": {self.text_name: error}}
        return DocumentRows(**fields, documents=source, plan=self)

    def _choose_kept_names(self, source: Input) -> list[str]:
        """Returns all columns, but that of the documents only if it is to be carried: it may be huge."""
        settings = self.settings
        names = visible_names(source)
        carries_all = not settings.chunk_tokens and not settings.select
        needed = set(find_top_level_columns([*self.key, *settings.select], names))
        left_out = set() if carries_all else set(find_top_level_columns([self.column], names)) - needed
        return [name for name in names if name not in left_out]

    def _choose_own_types(self) -> dict[str, str]:
        settings = self.settings
        is_selected = TEXT in map(str.lower, settings.select) and TEXT not in map(str.lower, self.kept_names)
        types = {TEXT: "string"} if self.parses and (is_selected or not settings.chunk_tokens) else {}
        if settings.chunk_tokens:
            types |= {name: each for name, each in CHUNK_COLUMNS.items() if self.parses or name != "chunk_page"}
        return {**types, ERROR_COLUMN: "string", KEY_COLUMN: "string"}

    def _check_names_are_free(self, source: Input) -> None:
        for name in self.kept_names:
            if name.lower() in self.own_types:
                raise UsageError(
                    f'{source.name} has a column "{name}", and the rows that are made of documents get one of that '
                    "name. Rename it, as in a view."
                )

    def _select(self) -> list[str]:
        """Returns the user's "select", with the columns that later runs need."""
        if not self.settings.select:
            return []
        key_columns = find_top_level_columns(self.key, self.kept_names)
        return [*key_columns, *self.settings.select, *(name for name in self.own_types if name != TEXT)]

    def _on_rows(self, prediction: Prediction, row_values: dict[str, list[str]]) -> Prediction:
        document_names = {self.column.lower(), self.text_name, *([TEXT] if self.parses else [])}
        names = [self.text_name if name.lower() in document_names else name for name in prediction.settings.column]
        settings = prediction.settings.model_copy(update={**row_values, "column": names})
        return replace(prediction, request=replace(prediction.request, settings=settings))

    def _check_chunk_readers(self, readers: Sequence[Prediction]) -> str:
        """Returns the fingerprint of the chunks' budget."""
        if not readers:
            raise UsageError(f'"chunk_tokens" needs a model that reads "{self.column}", whose tokens it counts.')
        for reader in readers:
            with prefixed_errors(reader.request.message_prefix):
                check_budget([reader.model], self.settings)
                if len(reader.settings.column) > 1:
                    raise UsageError('"chunk_tokens" is for a task on one text. Join the columns in the input first.')
        return check_budget(self.chunk_readers, self.settings).fingerprint


@dataclass(frozen=True, kw_only=True)
class DocumentRows(Input):
    """The input of a run on documents. Its `rows` show only the columns: `DocumentChangeDetector` makes the values.

    Attributes:
        documents: The job's input, with a row for each document.
    """

    documents: Input
    plan: DocumentPlan


def _choose_column(source: Input, settings: InferSettings, predictions: Sequence[Prediction]) -> str:
    """Returns the column of a table that has the documents: the job's "column", or else its first prediction's."""
    first = predictions[0].settings if predictions else settings
    name = (settings if "column" in settings.model_fields_set else first).column[0]
    name = TEXT if name.lower() == CHUNK_TEXT else name
    if not settings.parse:
        if not predictions or predictions[0].model.task.columns.medium == "text":
            text_column(source, name)  # This refuses a column that is missing, or has no text.
        return name
    # A model's usual column, or a template's, names the text that parsing gives.
    name = "content" if name.lower() == TEXT else name
    data_type = type_of(source, find_column(source, name))
    if not isinstance(data_type, BinaryType):
        raise UsageError(
            f'"parse" takes the bytes of files, and column "{name}" of {source.name} is {data_type.simpleString()}. '
            "Cast HTML to binary, and load paths with Spark's binaryFile."
        )
    return name


def _is_condition_on(source: Input, where: str | None) -> bool:
    try:
        filter_input(source, where)
    except UsageError:
        return False
    return True
