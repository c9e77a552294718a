"""The objectives of models that generate: the likelihood of the text that should follow a prompt."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from sparkhf.errors import RowError, require
from sparkhf.tasks.base import Prepared, Result, Row
from sparkhf.tasks.generation.likelihood import encode_with_target
from sparkhf.tasks.objectives.base import Example, Objective, ValidationTotals
from sparkhf.tasks.objectives.metrics import Metrics

if TYPE_CHECKING:
    from torch import Tensor

BLEU_ORDERS = 4
# The exponential of a greater loss would overflow.
MAX_LOG_PERPLEXITY = 700


class GeneratedText(Objective):
    """Cross-entropy of the target's tokens under teacher forcing, measured by its mean and by perplexity.

    The forward pass already gives each sequence's summed loss in place of logits. So a target is only the number of
    tokens that its sequence predicts.

    Args:
        config: The entries for the trained model's config, which record how it was prompted.
    """

    trains_on_windows = True
    validates_whole_rows = False
    # The metrics that compare generated text with the label. They are measured once, and not after each epoch.
    text_metrics: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self._config = dict(config or {})

    def config(self) -> dict[str, Any]:
        return self._config

    def examples(self, task: Any, rows: Sequence[Row], labels: Sequence[Any]) -> Iterator[Example | None]:
        for row, label in zip(rows, labels, strict=True):
            try:
                prepared = encode_with_target(task, row, label)
                yield prepared, [[sum(sequence.type_ids)] for sequence in prepared.model_inputs]
            except RowError:
                yield None

    def loss_weight(self, target: list[int]) -> float:
        return target[0]

    def loss(self, logits: Tensor, labels: Sequence[Any], weighted: bool) -> Tensor:
        return logits.sum()

    def validate(
        self, task: Any, inputs: Sequence[Prepared], logits: Tensor, labels: Sequence[Any]
    ) -> ValidationTotals:
        sums: dict[str, Any] = {"loss": float(logits.sum()), "tokens": sum(map(self.loss_weight, labels))}
        return ValidationTotals(sums["loss"], sums["tokens"], Counter(sums))

    def row_outcomes(self, result: Result, label: str) -> Counter[Any]:
        """Takes a result of the task `Likelihood`, which also has the generated `text` if a metric needs it."""
        outcomes = {"loss": result["loss"], "tokens": result["tokens"]}
        if self.text_metrics:
            outcomes["compared"] = 1
            outcomes |= self._compare_texts(result["text"] or "", label)
        return Counter(outcomes)

    @property
    def main_metric(self) -> str:
        return self.text_metrics[-1] if self.text_metrics else "perplexity"

    def is_correct(self, result: Result, label: str) -> bool:
        return (result["text"] or "").split() == label.split()

    def compute_metrics(self, outcomes: Counter[Any], rows: int) -> Metrics:
        loss = outcomes["loss"] / outcomes["tokens"]
        metrics: Metrics = {"loss": loss, "perplexity": math.exp(min(loss, MAX_LOG_PERPLEXITY))}
        if outcomes["compared"]:
            metrics |= self._compute_text_metrics(outcomes)
        return metrics

    def metric_names(self, labels: Sequence[str]) -> list[str]:
        return ["loss", "perplexity", *self.text_metrics]

    def _compare_texts(self, generated: str, reference: str) -> dict[str, float]:
        """Returns one row's outcomes for the `text_metrics`."""
        return {}

    def _compute_text_metrics(self, outcomes: Counter[Any]) -> Metrics:
        """Returns the `text_metrics`. By default each is the mean of its outcome over the rows."""
        return {name: outcomes[name] / outcomes["compared"] for name in self.text_metrics}


class Summaries(GeneratedText):
    """Generated text that is also measured by its mean ROUGE F-measures, with stemming."""

    text_metrics = ("rouge1", "rouge2", "rougeL")

    @classmethod
    def require_packages(cls) -> None:
        require("rouge_score", "Measuring a summarization", extra="generation")

    @cached_property
    def _rouge(self) -> Any:
        from rouge_score.rouge_scorer import RougeScorer

        return RougeScorer(self.text_metrics, use_stemmer=True)

    def _compare_texts(self, generated: str, reference: str) -> dict[str, float]:
        return {name: score.fmeasure for name, score in self._rouge.score(reference, generated).items()}


class Translations(GeneratedText):
    """Generated text that is also measured by sacreBLEU's corpus score, from counts of n-grams."""

    text_metrics = ("bleu",)

    @classmethod
    def require_packages(cls) -> None:
        require("sacrebleu", "Measuring a translation", extra="generation")

    @cached_property
    def _bleu(self) -> Any:
        from sacrebleu import BLEU

        return BLEU()

    def _compare_texts(self, generated: str, reference: str) -> dict[str, float]:
        score = self._bleu.corpus_score([generated], [[reference]])
        outcomes = {"generated_length": score.sys_len, "reference_length": score.ref_len}
        for order in range(BLEU_ORDERS):
            outcomes[f"matches{order}"] = score.counts[order]
            outcomes[f"ngrams{order}"] = score.totals[order]
        return outcomes

    def _compute_text_metrics(self, outcomes: Counter[Any]) -> Metrics:
        matches = [outcomes[f"matches{order}"] for order in range(BLEU_ORDERS)]
        ngrams = [outcomes[f"ngrams{order}"] for order in range(BLEU_ORDERS)]
        # Resampled outcomes are floats, and sacreBLEU formats the lengths as integers.
        lengths = (round(outcomes["generated_length"]), round(outcomes["reference_length"]))
        return {"bleu": self._bleu.compute_bleu(matches, ngrams, *lengths, smooth_method="exp").score}
