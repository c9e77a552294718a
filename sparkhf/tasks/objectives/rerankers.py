"""The objectives of a reranker. A label has the pair's `value`, and a hash of its `query` and of its `text`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sparkhf.tasks.base import Prepared
from sparkhf.tasks.objectives.base import Objective, ValidationTotals
from sparkhf.tasks.objectives.metrics import Metrics
from sparkhf.tasks.objectives.ranking import Correlations, RankedQueries

if TYPE_CHECKING:
    from torch import Tensor


class RerankerObjective(Objective):
    """Binary cross-entropy of each pair's one logit, as in sentence-transformers' BinaryCrossEntropyLoss.

    Args:
        lowest: The label that becomes the target 0.
        highest: The label that becomes the target 1.
    """

    def __init__(self, lowest: float = 0.0, highest: float = 1.0) -> None:
        super().__init__()
        self.lowest = lowest
        self.highest = highest

    def config(self) -> dict[str, Any]:
        return {"problem_type": None, "id2label": {0: "LABEL_0"}, "label2id": {"LABEL_0": 0}}

    def loss(self, logits: Tensor, labels: Sequence[Any], weighted: bool) -> Tensor:
        from torch.nn import functional

        values = logits.new_tensor([label["value"] for label in labels])
        targets = ((values - self.lowest) / (self.highest - self.lowest)).clamp(0, 1)
        return functional.binary_cross_entropy_with_logits(logits[:, 0], targets, reduction="sum")

    def validate(
        self, task: Any, inputs: Sequence[Prepared], logits: Tensor, labels: Sequence[Any]
    ) -> ValidationTotals:
        scores = [result["score"] for result in task.decode(inputs, logits[:, None].cpu().numpy())]
        records = list(zip(labels, scores, strict=True))
        return ValidationTotals(float(self.loss(logits, labels, weighted=False)), len(labels), records=records)


class Relevance(RerankerObjective, RankedQueries):
    """Grades of relevance, such as 0 and 1. Each query's own texts are ranked, and one above 0 is relevant."""

    def validation_metrics(self, totals: ValidationTotals, rows: int) -> Metrics:
        candidates_by_query: dict[int, dict[int, tuple[float, float]]] = defaultdict(dict)
        for label, score in totals.records:
            candidates = candidates_by_query[label["query"]]
            # A pair that is listed twice counts once, with its higher grade.
            candidate = (label["value"], score)
            candidates[label["text"]] = max(candidate, candidates.get(label["text"], candidate))
        return self.compute_metrics(self.sum_outcomes(map(_rank_relevant, candidates_by_query.values())), rows)


def _rank_relevant(candidates: Mapping[int, tuple[float, float]]) -> list[dict[str, float]]:
    """Returns the relevant ones among a query's grades and scores. Of equal scores, the lower grade ranks higher."""
    ranking = sorted((-score, grade) for grade, score in candidates.values())
    return [{"rank": rank, "grade": grade} for rank, (_, grade) in enumerate(ranking, start=1) if grade > 0]


class RerankerScores(RerankerObjective, Correlations):
    """Scores on any scale, such as ratings of similarity or a larger reranker's."""

    def validation_metrics(self, totals: ValidationTotals, rows: int) -> Metrics:
        return self.compute_metrics(Counter((label["value"], score) for label, score in totals.records), rows)
