"""The label reader of feature-extraction: pairs, pairs with negatives, or pairs with a score."""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any, ClassVar

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError
from sparkhf.settings.training import LabelSettings
from sparkhf.spark.cluster.caching import cached_step
from sparkhf.spark.io.tables import Input
from sparkhf.spark.labels.model_run import ModelRun
from sparkhf.spark.labels.readers.base import Labels
from sparkhf.spark.labels.readers.pairs import NO_LABEL, PAIR_COLUMNS, SCORES, PairReader
from sparkhf.spark.udf.vector_search import Vectors, rank_positives, vector_id
from sparkhf.tasks.base import Columns
from sparkhf.tasks.builtin.feature_extraction import FeatureExtraction
from sparkhf.tasks.objectives.base import Objective
from sparkhf.tasks.objectives.embedders import EmbedderObjective, InBatchNegatives, ScoredPairs
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.sentence.config import SentenceConfig, read_sentence_config
from sparkhf.tasks.sentence.pairs import RolePrompts, choose_role_prompts

PAIRS = "pairs"


class EmbedderReader(PairReader):
    """Measures an embedder by the rank of each query's positive among all texts of the table, or by its similarity."""

    objectives: ClassVar[dict[str, type[Objective]]] = {PAIRS: InBatchNegatives, SCORES: ScoredPairs}
    query_prefix: str | None = None

    def input_columns(self, template: str | None) -> Columns:
        if template is not None or self.task.columns.template:
            raise UsageError(
                'An embedder is trained and measured on two texts, so "template" does not apply. Make a column of the '
                "text, as with concat_ws."
            )
        return PAIR_COLUMNS

    def set_query_prefix(self, prefix: str) -> None:
        self.query_prefix = prefix

    def find_problem(self, source: Input, settings: LabelSettings) -> str:
        self.check_settings(settings, len(settings.column))
        return PAIRS if settings.label == NO_LABEL else SCORES

    def build_objective(self, rows: DataFrame, labels: Labels, parts: ModelParts) -> Objective:
        is_cosine = read_sentence_config(parts, "SentenceTransformer").is_cosine
        if labels.problem == PAIRS:
            return InBatchNegatives(is_cosine)
        self.check_values_differ(rows)
        return ScoredPairs(is_cosine)

    @property
    def saved(self) -> SentenceConfig:
        """What the model's files say. A model in a server has none."""
        return self.task.saved if isinstance(self.task, FeatureExtraction) else SentenceConfig()

    @property
    def prompts(self) -> RolePrompts:
        """The prompts that queries and documents are measured with."""
        options = self.task.options
        has_own_prompt = options.prefix is not None or options.prompt_name
        prefix = self.saved.choose_prompt(options.prefix, options.prompt_name) if has_own_prompt else None
        return choose_role_prompts(self.saved, self.query_prefix, prefix)

    def objective_of_model(self, problem: str) -> Objective:
        objective_class: Any = self.objective_class(problem)
        return objective_class(self.saved.is_cosine)

    def score(self, rows: DataFrame, input_columns: Sequence[str], run: ModelRun, objective: Objective) -> DataFrame:
        """Embeds each distinct text once. A result has the `score` of the pair and, for retrieval, its `rank`.

        The run's known results, if any, are the embeddings of the second column, with the documents' prompt.
        """
        assert isinstance(objective, EmbedderObjective)
        self.warnings += self.saved.similarity_warnings
        queries = _embed(_distinct_texts(rows, input_columns[:1]), run, self.prompts.query)
        texts = _embed_documents(rows, input_columns[1:], run, self.prompts.document)

        results = [sql.col(f"{name}_result") for name in input_columns]
        joined = rows
        for name in input_columns:
            embedded = queries if name == input_columns[0] else texts
            joined = joined.join(embedded.toDF(name, f"{name}_result"), name)
        query, positive = (result["embedding"] for result in results[:2])
        fields = {"score": _similarity(query, positive, objective.is_cosine)}
        error = sql.coalesce(*(result["error"] for result in results))
        if objective.measures_queries:
            joined = joined.withColumn("id", vector_id("true.query", "true.text"))
            pairs = joined.where(error.isNull()).select("id", sql.concat(query, positive).alias("vector"))
            joined = joined.join(_rank(pairs.dropDuplicates(["id"]), texts, run, objective.is_cosine), "id", "left")
            fields["rank"] = sql.col("rank")
        fields |= {"truncated": reduce(or_, (result["truncated"] for result in results)), "error": error}
        result = sql.struct(*(value.alias(name) for name, value in fields.items()))
        return run.cleanup.enter_context(cached_step(joined.select(*rows.columns, result.alias("result"))))

    def is_correct(self, result: Column, true: Column, objective: Objective) -> Column | None:
        return result["rank"] == 1 if objective.measures_queries else None


def _distinct_texts(rows: DataFrame, columns: Sequence[str]) -> DataFrame:
    return rows.select(sql.explode(sql.array(*columns)).alias("text")).distinct()


def _embed_documents(rows: DataFrame, columns: Sequence[str], run: ModelRun, prompt: str) -> DataFrame:
    """Returns each distinct `text` of these columns with its `result`, and embeds only those that have none yet."""
    texts = _distinct_texts(rows, columns)
    if run.known_results is None:
        return _embed(texts, run, prompt)
    known = rows.select(sql.col(columns[0]).alias("text"), run.known_results.alias("result")).dropDuplicates(["text"])
    if len(columns) == 1:
        return known
    return known.unionByName(_embed(texts.join(known, "text", "left_anti"), run, prompt))


def _embed(texts: DataFrame, run: ModelRun, prompt: str) -> DataFrame:
    """Returns each `text` with its `result`."""
    model = run.model.with_options(prefix=prompt, prompt_name=None)
    return run.add_results(texts, lambda accumulator: model.udf(False, accumulator)("text"))


def _rank(pairs: DataFrame, texts: DataFrame, run: ModelRun, is_cosine: bool) -> DataFrame:
    """Returns the `id` of each pair, and the `rank` of its positive among the texts."""
    vectors = texts.where(sql.col("result.error").isNull()).select(
        sql.unhex(sql.md5("text")).alias("id"), sql.col("result.embedding").alias("vector")
    )
    text_count, dimensions = vectors.agg(sql.count("*"), sql.max(sql.size("vector"))).collect()[0]
    pairs = run.cleanup.enter_context(cached_step(pairs))
    return rank_positives(Vectors(pairs, pairs.count()), Vectors(vectors, text_count), dimensions or 0, is_cosine)


def _similarity(first: Column, second: Column, is_cosine: bool) -> Column:
    if not is_cosine:
        return _dot(first, second)
    return sql.coalesce(
        sql.try_divide(_dot(first, second), sql.sqrt(_dot(first, first) * _dot(second, second))), _dot(first, second)
    )


def _dot(first: Column, second: Column) -> Column:
    products = sql.zip_with(first, second, lambda x, y: x.cast("double") * y)
    return sql.aggregate(products, sql.lit(0.0), lambda total, product: total + product)
