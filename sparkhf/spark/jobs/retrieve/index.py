"""Opens an *index*: a table that the scoring job has written embeddings to, with the model that made them."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkhf.engine.remote.specify import SERVERS_PRECISION, build_remote_spec
from sparkhf.engine.specify import build_spec
from sparkhf.errors import UsageError, did_you_mean, prefixed_errors, quote_names
from sparkhf.log import log_warnings
from sparkhf.models.hub import HUB_MODEL
from sparkhf.settings.base import parse_settings
from sparkhf.settings.documents import RetrieveSettings
from sparkhf.settings.remote import RemoteSettings
from sparkhf.spark.io.cells import input_cells
from sparkhf.spark.io.columns import column_or_none, digest_of, exact_column, filter_input
from sparkhf.spark.io.output import Output
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.infer.description import PredictionRecord, key_column_name, read_description
from sparkhf.spark.jobs.infer.hashing import DIGEST_BYTES, FINGERPRINT_DIGITS
from sparkhf.spark.udf.models import CheckedModel
from sparkhf.spark.udf.predict import open_model
from sparkhf.tasks.builtin.feature_extraction import FeatureExtraction
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.sentence.config import SentenceConfig

MODEL_WITH_REVISION = re.compile(r"(.+)@(.+)")
PROMPT_OPTIONS = ("prefix", "prompt_name")
NO_QUERY_PROMPT_WARNING = (
    'The model has no saved prompt for queries, so they get that of the index\'s rows. "prefix" sets another.'
)


@dataclass(frozen=True)
class StoredVectors:
    """The columns of an output table that hold one prediction's embeddings.

    Attributes:
        name: The prediction's name.
        record: What made them.
    """

    name: str
    record: PredictionRecord

    @property
    def key(self) -> Column:
        return exact_column(key_column_name(self.name))

    def field(self, name: str) -> Column:
        is_flattened = self.record.result_columns != [self.name]
        return exact_column(f"{self.name}_{name}") if is_flattened else exact_column(self.name)[name]

    @property
    def has_vector(self) -> Column:
        """Whether a row has one. This reads no vector."""
        return self.key.isNotNull() & self.field("error").isNull()

    def is_in(self, rows: Input) -> bool:
        """Returns whether the rows have these columns, with embeddings in them."""
        if not set(self.record.column_names(self.name)) <= set(rows.rows.columns):
            return False
        result_type = rows.rows.schema[self.record.result_columns[0]].dataType
        has_flattened_embedding = f"{self.name}_embedding" in self.record.result_columns
        return has_flattened_embedding or "embedding" in getattr(result_type, "names", ())

    def count(self, rows: Input, *models: CheckedModel) -> tuple[int, int]:
        """Returns how many rows have a vector, and how many an error. Raises UsageError for another model's vectors."""
        fingerprint = sql.when(self.has_vector, sql.substring(self.key, 1, FINGERPRINT_DIGITS))
        counts: dict[str | None, int] = dict(
            rows.rows.where(self.key.isNotNull()).groupBy(fingerprint).count().collect()
        )
        error_count = counts.pop(None, 0)
        accepted = {each[:FINGERPRINT_DIGITS] for model in models for each in model.spec.accepted_fingerprints}
        if foreign_count := sum(count for each, count in counts.items() if each not in accepted):
            raise UsageError(
                f"{foreign_count:,} row(s) of {rows.name} have embeddings from another model than "
                f"{models[0].resolved.name}, or from other options than the index's. Two models' vectors do not "
                "compare. Score the table again."
            )
        return sum(counts.values()), error_count


class Index:
    """The rows that a search looks through, at one version of the table.

    Attributes:
        source: The rows that meet "index_where".
        key: The columns that identify a row, if the table has any.
        vectors: The embeddings that are searched.
        vector_names: The columns of all its embeddings, which a match leaves out.
    """

    def __init__(self, spark: SparkSession, settings: RetrieveSettings) -> None:
        self.settings = settings
        table = Output(spark, settings.index)
        if table.exists and not (table.delta and table.has_record_of("infer")):
            raise UsageError(
                f"The scoring job has not written {table.name}, so nothing tells which model made its vectors. Make "
                "the index with score_table."
            )
        source = table.read()
        description = read_description(table, source.rows.columns, Input(source.rows.select(), source.name))
        self.key = description.key
        predictions = [StoredVectors(name, record) for name, record in description.predictions.items()]
        embeddings = {each.name: each for each in predictions if each.is_in(source)}
        self.vectors = _choose_vectors(embeddings, settings)
        self.vector_names = [name for each in embeddings.values() for name in each.record.column_names(each.name)]
        self.source = replace(source, rows=filter_input(source, settings.index_where, setting="index_where"))

    @property
    def searched_rows(self) -> DataFrame:
        return self.source.rows.where(self.vectors.has_vector)

    def other_columns(self, rows: Input) -> list[Column]:
        """Returns the columns of the index, or of rows like its own, that are not an embedding's."""
        return [exact_column(name) for name in rows.rows.columns if name not in self.vector_names]

    def row_id(self, rows: Input) -> Column:
        """Returns 16 bytes for a row that has this index's embeddings. Only equal rows of a table share them."""
        keys = [key for name in self.key if (key := column_or_none(rows, name)) is not None]
        columns = keys if keys and len(keys) == len(self.key) else self.other_columns(rows)
        return sql.substring(digest_of(sql.struct(*columns, self.vectors.key)), 1, DIGEST_BYTES)

    def text(self, rows: Input) -> Column:
        """Returns the text that was embedded, for a reranker to read."""
        record = self.vectors.record
        if record.cells is None or record.cells.medium != "text":
            raise UsageError(f'"rerank" reads text, and {self.source.name} has embeddings of something else.')
        if missing := [name for name in record.column if column_or_none(rows, name) is None]:
            raise UsageError(f'"rerank" reads {quote_names(missing)}, which {rows.name} lacks. Add it to "select".')
        return input_cells(rows, record.column, record.cells.as_columns(record.column))[-1]

    @contextmanager
    def open_model(self) -> Iterator[CheckedModel]:
        """Opens the model with the index's options. Raises UsageError unless it is the one that made the index."""
        record = self.vectors.record
        with ExitStack() as cleanup:
            settings = self._model_settings()
            with prefixed_errors(f"{self.source.name} can be searched only with {record.model} and its options. "):
                model = cleanup.enter_context(open_model(settings, self._task_options()))
            if record.fingerprint not in model.spec.accepted_fingerprints:
                has_changed = model.resolved.name == record.model
                other = "has changed since, or had other options" if has_changed else f"is not {model.resolved.name}"
                raise UsageError(
                    f"{self.source.name} has the embeddings of {record.model}, which {other}. Two models' vectors do "
                    'not compare. Name the index\'s model and any "tokenizer" that it had, or score the index again.'
                )
            yield model

    def for_queries(self, model: CheckedModel) -> CheckedModel:
        """Returns the index's model with the prompt and the precision for queries."""
        options = self._task_options()
        if prompt := self._choose_query_prompt(model, options):
            options = {name: value for name, value in options.items() if name not in PROMPT_OPTIONS} | prompt
        settings = self._model_settings()
        if settings.is_remote:
            spec, remote_task = build_remote_spec(model.resolved, settings, options)
            return replace(model, spec=spec, task=remote_task)
        settings = settings.model_copy(update={"precision": self.settings.precision or settings.precision})
        spec, task = build_spec(model.resolved, settings, options)
        return replace(model, spec=spec, task=task)

    def _choose_query_prompt(self, model: CheckedModel, options: dict[str, Any]) -> dict[str, str]:
        """Returns the option that gives queries their prompt, or none if they get that of the index's rows."""
        if given := self.settings.model_dump(include=set(PROMPT_OPTIONS), exclude_none=True):
            return given
        prompts = model.task.saved.prompts if isinstance(model.task, FeatureExtraction) else {}
        # sentence-transformers saves an empty query prompt with every model.
        if prompts.get("query") or ("query" in prompts and "prompt_name" in options):
            return {"prompt_name": "query"}
        return {}

    def prompt_warnings(self, model: CheckedModel) -> list[str]:
        """Returns a warning if queries would get the prompt that the user chose for the index's rows."""
        options = self._task_options()
        rows_have_prompt = any(options.get(name) for name in PROMPT_OPTIONS)
        return [NO_QUERY_PROMPT_WARNING] if rows_have_prompt and not self._choose_query_prompt(model, options) else []

    def _task_options(self) -> dict[str, Any]:
        options = self.vectors.record.options
        return {name: value for name, value in options.items() if name not in ("max_length", "precision", "template")}

    def _model_settings(self) -> RemoteSettings:
        settings = self.settings
        record = self.vectors.record
        is_from_server = record.options.get("precision") == SERVERS_PRECISION
        if is_from_server != bool(settings.endpoint or settings.server):
            cure = 'Give its "endpoint" or "server"' if is_from_server else 'Leave "endpoint" and "server" out'
            raise UsageError(f"{self.source.name} was made {'by a' if is_from_server else 'with no'} server. {cure}.")
        on_hub = HUB_MODEL.fullmatch(record.model)
        if settings.endpoint:
            on_hub = None if settings.model == record.model else MODEL_WITH_REVISION.fullmatch(record.model)
        model = settings.model
        if model is None and record.model.startswith("pipeline("):
            raise UsageError(
                f'{self.source.name} was made with {record.model}, which was in memory. Give it as "model".'
            )
        if model is None:
            model = on_hub[1] if on_hub else record.model
        values = {
            **{name: getattr(settings, name) for name in ("token", "tokenizer", "trust_remote_code", "work_dir")},
            **{name: getattr(settings, name) for name in ("endpoint", "api_key", "server")},
            "model": model,
            "revision": settings.revision or (on_hub[2] if on_hub and model == on_hub[1] else None),
            "task": record.task,
            "max_length": record.options.get("max_length") or None,
            "precision": "exact" if is_from_server else record.options.get("precision", "exact"),
        }
        return parse_settings(RemoteSettings, values)


def uses_cosine(model: CheckedModel) -> bool:
    """Returns whether the model's vectors are compared by their cosine. Else it was trained for the dot product."""
    saved = ModelParts(model.resolved.folder, False).read_json("config_sentence_transformers.json")
    config = SentenceConfig(similarity=saved.get("similarity_fn_name") or "cosine")
    log_warnings(config.similarity_warnings)
    return config.is_cosine


def _choose_vectors(embeddings: dict[str, StoredVectors], settings: RetrieveSettings) -> StoredVectors:
    if not embeddings:
        raise UsageError(f"{settings.index} has no embeddings. Score it with a model for feature-extraction.")
    wanted = settings.index_column
    names = [name for name in embeddings if wanted is None or name.lower() == wanted.lower()]
    if len(names) != 1:
        raise UsageError(
            f'{settings.index} has the embeddings {quote_names(embeddings)}. Name one of them as "index_column".'
            + (did_you_mean(wanted, embeddings) if wanted else "")
        )
    return embeddings[names[0]]
