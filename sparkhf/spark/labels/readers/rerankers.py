"""The label reader of text-ranking: pairs with a grade of relevance or with a score, or rows with negatives."""

from collections.abc import Sequence
from typing import ClassVar

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError
from sparkhf.settings.training import LabelSettings
from sparkhf.spark.cluster.caching import cached
from sparkhf.spark.io.columns import find_column
from sparkhf.spark.io.tables import Input
from sparkhf.spark.labels.model_run import ModelRun
from sparkhf.spark.labels.readers.base import Labels
from sparkhf.spark.labels.readers.pairs import NO_LABEL, PAIR_COLUMNS, REGRESSION, SCORES, PairReader
from sparkhf.tasks.base import Columns
from sparkhf.tasks.objectives.base import Objective
from sparkhf.tasks.objectives.rerankers import Relevance, RerankerScores
from sparkhf.tasks.parts import ModelParts

RELEVANCE = "relevance"


class RerankerReader(PairReader):
    """Measures a reranker by how it orders each query's own texts, or by the correlation of its scores."""

    objectives: ClassVar[dict[str, type[Objective]]] = {RELEVANCE: Relevance, SCORES: RerankerScores}

    def input_columns(self, template: str | None) -> Columns:
        columns = super().input_columns(template)
        return columns if columns.template else PAIR_COLUMNS

    def find_problem(self, source: Input, settings: LabelSettings) -> str:
        """Takes whole numbers for grades of relevance, and any others for scores."""
        has_template = self.input_columns(getattr(settings, "template", None)).template
        column_count = 2 if has_template else len(settings.column)
        self.check_settings(settings, column_count)
        if settings.label == NO_LABEL and column_count == 2:
            raise UsageError(
                'A reranker needs texts that do not fit their query too. Name a "label" that says how relevant each '
                "text is, or add a column of negatives. `retrieve` finds hard ones."
            )
        if settings.problem or settings.label == NO_LABEL:
            return SCORES if settings.problem in (REGRESSION, SCORES) else RELEVANCE
        labels = source.rows.select(find_column(source, settings.label).cast("string").alias("label"))
        number = sql.expr("try_cast(label AS double)")
        return RELEVANCE if labels.where(~sql.isnan(number) & (number % 1 != 0)).isEmpty() else SCORES

    def arrange(self, selected: DataFrame, input_columns: Sequence[str]) -> DataFrame:
        """Turns a row with negatives into a pair for each of its texts. The first has the label 1, and the others 0."""
        texts = input_columns[1:]
        if len(texts) == 1:
            return selected
        pairs = [
            sql.struct(sql.col(name).alias("text1"), sql.lit(float(name == texts[0])).alias("label")) for name in texts
        ]
        others = [name for name in selected.columns if name not in (*texts, "label")]
        return selected.select(*others, sql.inline(sql.array(*pairs)))

    def build_objective(self, rows: DataFrame, labels: Labels, parts: ModelParts) -> Objective:
        lowest, highest = self.check_values_differ(rows)
        if labels.problem == RELEVANCE:
            return Relevance(0, max(highest, 1))
        are_probabilities = lowest >= 0 and highest <= 1
        return RerankerScores() if are_probabilities else RerankerScores(lowest, highest)

    def score(self, rows: DataFrame, input_columns: Sequence[str], run: ModelRun, objective: Objective) -> DataFrame:
        """For grades of relevance, a result also has the `rank` of its text among those of its query."""
        scored = super().score(rows, input_columns, run, objective)
        if not objective.measures_queries:
            return scored
        # A pair that is listed twice counts once, with its higher grade. Of equal scores, the lower grade ranks higher.
        same_pair = Window.partitionBy("true.query", "true.text")
        merged = scored.withColumns(
            {"pair_score": sql.max("result.score").over(same_pair), "grade": sql.max("true.value").over(same_pair)}
        )
        ranking = Window.partitionBy("true.query").orderBy(sql.desc_nulls_last("pair_score"), "grade", "true.text")
        ranked = merged.withColumn("rank", sql.dense_rank().over(ranking))
        ranked = ranked.withColumn("result", sql.col("result").withField("rank", sql.col("rank")))
        ranked = run.cleanup.enter_context(cached(ranked.select(*scored.columns)))
        self.warnings += _query_warnings(ranked)
        return ranked

    def is_correct(self, result: Column, true: Column, objective: Objective) -> Column | None:
        """Says whether a query's first text is relevant. The other texts are neither right nor wrong."""
        return sql.when(result["rank"] == 1, true["value"] > 0) if objective.measures_queries else None


def _query_warnings(rows: DataFrame) -> list[str]:
    """Returns warnings about the queries whose metrics are the same for any model."""
    is_relevant = sql.col("true.value") > 0
    queries = rows.groupBy("true.query").agg(
        sql.bool_or(is_relevant).alias("some"), sql.bool_and(is_relevant).alias("all")
    )
    total, with_none, with_only = queries.agg(
        sql.count("*"), sql.count_if(~sql.col("some")), sql.count_if("all")
    ).collect()[0]
    warnings = [f"{with_none:,} of {total:,} queries have no relevant text, and count as 0."] if with_none else []
    if with_only > total / 2:
        warnings.append(
            f"{with_only:,} of {total:,} queries have only relevant texts, so any model finds one first. If the labels "
            f'are ratings of single pairs, set "problem" to {REGRESSION}.'
        )
    return warnings
