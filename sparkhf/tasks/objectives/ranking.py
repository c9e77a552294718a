"""The metrics that embedders and rerankers share: those of a ranking for each query, and correlations for scores."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sparkhf.tasks.base import Result
from sparkhf.tasks.objectives.base import Objective
from sparkhf.tasks.objectives.metrics import Metrics
from sparkhf.tasks.objectives.numbers import Numbers

CUTOFF = 10
RANKING_METRICS = ("recall_at_10", "mrr", "ndcg_at_10")
CORRELATIONS = ("pearson", "spearman")
# Two similarities that are nearer than this, in float64, are equal but for rounding.
ROUNDING_ERROR = 1e-9
QUERIES_AT_ONCE = 1024


class RankedQueries(Objective):
    """Measures how high each query's relevant texts rank, as ranx does.

    A row of outcomes is a query. Its label lists its relevant texts, each with its `rank`, from 1, and its `grade`.
    """

    default_metric = "ndcg_at_10"
    validates_whole_rows = False
    measures_queries = True

    def row_outcomes(self, result: Result, label: Sequence[Mapping[str, float]]) -> Counter[Any]:
        grade_by_rank = _spread_ties(label)
        if not grade_by_rank:
            return Counter(queries=1)
        found = {rank: grade for rank, grade in grade_by_rank.items() if rank <= CUTOFF}
        best_grades = sorted(grade_by_rank.values(), reverse=True)[:CUTOFF]
        outcomes: dict[str, Any] = {
            "queries": 1,
            "recall_at_10": len(found) / len(grade_by_rank),
            "mrr": 1 / min(grade_by_rank),
            "ndcg_at_10": _discounted_gain(found.items()) / _discounted_gain(enumerate(best_grades, start=1)),
        }
        return Counter(outcomes)

    def sum_outcomes(self, relevant_by_query: Iterable[Sequence[Mapping[str, float]]]) -> Counter[Any]:
        outcomes = Counter[Any]()
        for relevant_texts in relevant_by_query:
            outcomes.update(self.row_outcomes({}, relevant_texts))
        return outcomes

    def compute_metrics(self, outcomes: Counter[Any], rows: int) -> Metrics:
        return {name: outcomes[name] / outcomes["queries"] for name in RANKING_METRICS}

    def metric_names(self, labels: Sequence[str]) -> list[str]:
        return list(RANKING_METRICS)


def _spread_ties(relevant_texts: Sequence[Mapping[str, float]]) -> dict[int, float]:
    """Returns the grade at each rank. Texts that tie all come with the last rank of the tie, and move up from there."""
    grade_by_rank = {}
    free_rank = math.inf
    for text in sorted(relevant_texts, key=lambda text: (text["rank"], -text["grade"]), reverse=True):
        rank = max(int(min(text["rank"], free_rank)), 1)
        grade_by_rank[rank] = text["grade"]
        free_rank = rank - 1
    return grade_by_rank


def _discounted_gain(ranks_and_grades: Iterable[tuple[int, float]]) -> float:
    return sum(grade / math.log2(rank + 1) for rank, grade in ranks_and_grades)


class Correlations(Numbers):
    """Measures scores that are on a scale of their own, so that only their correlation with the labels counts."""

    default_metric = "spearman"

    @property
    def main_metric(self) -> str:
        return self.default_metric

    def compute_metrics(self, outcomes: Counter[Any], rows: int) -> Metrics:
        metrics = super().compute_metrics(outcomes, rows)
        return {name: metrics[name] for name in CORRELATIONS}

    def metric_names(self, labels: Sequence[str]) -> list[str]:
        return list(CORRELATIONS)


def count_as_similar(queries: np.ndarray, positives: np.ndarray, texts: np.ndarray, is_cosine: bool) -> np.ndarray:
    """Returns, for each query, how many of the `texts` are at least as similar to it as its positive.

    Over all texts, the positive among them, that is the positive's rank. A tie counts against the model, so that one
    whose vectors have all become equal does not look perfect.
    """
    queries, positives, texts = (vectors.astype(np.float64) for vectors in (queries, positives, texts))
    if is_cosine:
        queries, positives, texts = map(to_unit_length, (queries, positives, texts))
    bars = np.einsum("ij,ij->i", queries, positives) - ROUNDING_ERROR
    parts = (slice(start, start + QUERIES_AT_ONCE) for start in range(0, len(queries), QUERIES_AT_ONCE))
    return np.concatenate([np.count_nonzero(queries[part] @ texts.T >= bars[part, None], axis=1) for part in parts])


def to_unit_length(vectors: np.ndarray) -> np.ndarray:
    """Returns vectors whose dot products are the cosines of these. A vector of zeros stays as it is."""
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
    return vectors / np.where(norms > 0, norms, 1)
