"""The objectives of an embedder. Each compares the rows of a whole batch with each other.

So `loss` and `validate` get the embeddings of a batch's distinct texts in place of logits, and a `Pair` for each row.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from sparkhf.tasks.base import Prepared
from sparkhf.tasks.objectives.base import Objective, ValidationTotals
from sparkhf.tasks.objectives.ranking import QUERIES_AT_ONCE, Correlations, RankedQueries, count_as_similar

if TYPE_CHECKING:
    from torch import Tensor

# A cosine is multiplied by this, which is a temperature of 0.05. It is the default of sentence-transformers too.
COSINE_SCALE = 20.0


class Pair(NamedTuple):
    """A row of a batch, by the indices of its embeddings.

    Attributes:
        query: The row's first text.
        texts: Its positive, followed by any negatives.
        value: Its label, if the pairs have scores.
        query_as_text: The text that equals the query, if some row of the batch has that as a positive or a negative.
    """

    query: int
    texts: tuple[int, ...]
    value: float
    query_as_text: int | None


class EmbedderObjective(Objective):
    """What the objectives of an embedder share.

    Args:
        is_cosine: Whether the model's vectors are compared by their cosine, and not by their dot product.
    """

    trains_on_whole_rows = True
    # Each rank holds the embeddings of all these rows, and compares every query with every text.
    epoch_validation_rows = 10_000

    def __init__(self, is_cosine: bool = True) -> None:
        super().__init__()
        self.is_cosine = is_cosine
        self.scale = COSINE_SCALE if is_cosine else 1.0

    def config(self) -> dict[str, Any]:
        return {}

    def _comparable(self, embeddings: Tensor) -> Tensor:
        """Returns vectors whose dot products are the model's similarities."""
        from torch.nn import functional

        return functional.normalize(embeddings) if self.is_cosine else embeddings


class InBatchNegatives(EmbedderObjective, RankedQueries):
    """Cross-entropy over the batch's texts, among which a query must pick its own positive.

    It is sentence-transformers' MultipleNegativesRankingLoss, except that no text that is right for a query counts
    against it: not a copy of its positive, not the positive of a copy of the query, and not the query itself.
    """

    def loss(self, logits: Tensor, labels: Sequence[Pair], weighted: bool) -> Tensor:
        import torch
        from torch.nn import functional

        vectors = self._comparable(logits)
        column_of = {text: column for column, text in enumerate(_distinct_texts(labels))}
        candidates = vectors[list(column_of)]
        right_columns: dict[int, set[int]] = defaultdict(set)
        for pair in labels:
            right_texts = (pair.texts[0], pair.query_as_text)
            right_columns[pair.query].update(column_of[text] for text in right_texts if text is not None)

        losses = []
        for start in range(0, len(labels), QUERIES_AT_ONCE):
            pairs = labels[start : start + QUERIES_AT_ONCE]
            targets = [column_of[pair.texts[0]] for pair in pairs]
            is_masked = torch.zeros(len(pairs), len(column_of), dtype=torch.bool)
            for row, (pair, target) in enumerate(zip(pairs, targets, strict=True)):
                is_masked[row, list(right_columns[pair.query] - {target})] = True
            similarities = self.scale * vectors[[pair.query for pair in pairs]] @ candidates.T
            similarities = similarities.masked_fill(is_masked.to(logits.device), -torch.inf)
            target_ids = torch.tensor(targets, device=logits.device)
            losses.append(functional.cross_entropy(similarities, target_ids, reduction="sum"))
        return torch.stack(losses).sum()

    def validate(
        self, task: Any, inputs: Sequence[Prepared], logits: Tensor, labels: Sequence[Pair]
    ) -> ValidationTotals:
        vectors = logits.cpu().numpy()
        distinct_pairs = dict.fromkeys((pair.query, pair.texts[0]) for pair in labels)
        queries, positives = map(list, zip(*distinct_pairs, strict=True))
        ranks = count_as_similar(vectors[queries], vectors[positives], vectors[_distinct_texts(labels)], self.is_cosine)
        relevant_by_query = defaultdict(list)
        for query, rank in zip(queries, ranks.tolist(), strict=True):
            relevant_by_query[query].append({"rank": rank, "grade": 1})
        loss = float(self.loss(logits, labels, weighted=False))
        return ValidationTotals(loss, len(labels), self.sum_outcomes(relevant_by_query.values()))


def _distinct_texts(pairs: Sequence[Pair]) -> list[int]:
    return list(dict.fromkeys(text for pair in pairs for text in pair.texts))


class ScoredPairs(EmbedderObjective, Correlations):
    """CoSENT (Su, 2022): of any two pairs, the one with the higher label should be the more similar.

    Only the order of the labels counts, so they may be on any scale.
    """

    def _similarities(self, embeddings: Tensor, pairs: Sequence[Pair]) -> Tensor:
        vectors = self._comparable(embeddings)
        return (vectors[[pair.query for pair in pairs]] * vectors[[pair.texts[0] for pair in pairs]]).sum(dim=1)

    def loss(self, logits: Tensor, labels: Sequence[Any], weighted: bool) -> Tensor:
        """Returns log(1 + the sum of exp(lower pair's similarity - higher pair's)), once for each row."""
        import torch

        pairs = sorted(labels, key=lambda pair: pair.value)
        similarities = self.scale * self._similarities(logits, pairs)
        # Running sums over the sorted pairs take the place of a matrix of all pairs of pairs.
        values = torch.tensor([pair.value for pair in pairs], dtype=torch.float64, device=logits.device)
        lower_counts = torch.searchsorted(values, values)
        has_lower = lower_counts > 0
        terms = similarities.logcumsumexp(dim=0)[lower_counts[has_lower] - 1] - similarities[has_lower]
        return len(pairs) * torch.cat([terms, terms.new_zeros(1)]).logsumexp(dim=0)

    def validate(
        self, task: Any, inputs: Sequence[Prepared], logits: Tensor, labels: Sequence[Any]
    ) -> ValidationTotals:
        similarities = self._similarities(logits, labels).tolist()
        outcomes = Counter(zip((pair.value for pair in labels), similarities, strict=True))
        return ValidationTotals(float(self.loss(logits, labels, weighted=False)), len(labels), outcomes)
