"""The objective of extractive question answering: an answer's first and last token, measured as SQuAD does."""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sparkhf.errors import RowError
from sparkhf.tasks.base import Prepared, Result
from sparkhf.tasks.inputs.windows import Windows
from sparkhf.tasks.objectives.base import Objective
from sparkhf.tasks.objectives.metrics import Metrics

if TYPE_CHECKING:
    from torch import Tensor

METRICS = ("exact_match", "f1")
REMOVE_PUNCTUATION = str.maketrans("", "", string.punctuation)
# The trained model may give answers of at least this many tokens, and longer ones if its training rows had them.
MIN_ANSWER_TOKENS = 30
CHARACTERS_PER_ANSWER_TOKEN = 4


class Answers(Objective):
    """Cross-entropy over each window's positions, for the start and for the end of the answer.

    A label lists the right answers, each with `text` and `start`. The first that is found in the context is learned,
    and an empty list says that the context has no answer. A target is the positions of the answer's first and last
    token, followed by the window's size.

    Args:
        allows_no_answer: Whether any training row has no answer, as in SQuAD 2.
        longest_answer: The length of the longest answer in the training rows, in characters.
    """

    default_metric = "f1"
    trains_on_windows = True

    def __init__(self, allows_no_answer: bool = False, longest_answer: int = 0) -> None:
        super().__init__()
        self.allows_no_answer = allows_no_answer
        self.max_answer_tokens = max(MIN_ANSWER_TOKENS, longest_answer // CHARACTERS_PER_ANSWER_TOKEN)

    def config(self) -> dict[str, Any]:
        return {
            "problem_type": None,
            "id2label": {0: "start", 1: "end"},
            "label2id": {"start": 0, "end": 1},
            "sparkhf_no_answer": self.allows_no_answer,
            "sparkhf_answer_tokens": self.max_answer_tokens,
        }

    def targets(self, task: Any, prepared: Prepared, label: Any) -> list[Any]:
        windows: Windows = prepared.context
        tokens = _answer_tokens(windows, label)
        if label and not tokens:
            raise RowError("The answer is not in the context.")
        targets = []
        for window, (start, stop) in zip(windows.model_inputs, windows.spans, strict=True):
            if tokens and start <= tokens.start and tokens.stop <= stop:
                shift = windows.lead - start
                targets.append([tokens[0] + shift, tokens[-1] + shift, window.size])
            else:
                position = task.no_answer_position(window)
                targets.append([position, position, window.size])
        return targets

    def loss(self, logits: Tensor, labels: Sequence[list[int]], weighted: bool) -> Tensor:
        import torch

        window_sizes = [size for _, _, size in labels]
        log_likelihoods = []
        for window_logits, (first, last, _) in zip(logits.split(window_sizes), labels, strict=True):
            log_probabilities = window_logits.log_softmax(dim=0)
            log_likelihoods.append(log_probabilities[first, 0] + log_probabilities[last, 1])
        return -torch.stack(log_likelihoods).sum() / 2

    def row_outcomes(self, result: Result, label: Any) -> Counter[Any]:
        predicted = _normalized_words(result["answer"])
        right_answers = [_normalized_words(answer["text"]) for answer in label] or [[]]
        scores: dict[str, Any] = {
            "exact_match": float(predicted in right_answers),
            "f1": max(_word_f1(predicted, right) for right in right_answers),
        }
        return Counter(scores)

    def is_correct(self, result: Result, label: Any) -> bool:
        return bool(self.row_outcomes(result, label)["exact_match"])

    def compute_metrics(self, outcomes: Counter[Any], rows: int) -> Metrics:
        return {name: outcomes[name] / rows for name in METRICS}

    def metric_names(self, labels: Sequence[str]) -> list[str]:
        return list(METRICS)


class Replies(Answers):
    """The texts that a model in a server writes, of which no likelihood is known. They are compared with a target."""

    def row_outcomes(self, result: Result, label: str) -> Counter[Any]:
        # SQuAD's rule would take "3.5" for "35", and drop the "A" of a multiple choice.
        written, target = (text.casefold().strip().removesuffix(".").split() for text in (result["text"] or "", label))
        scores: dict[str, Any] = {"exact_match": float(written == target), "f1": _word_f1(written, target)}
        return Counter(scores)


def _answer_tokens(windows: Windows, answers: Sequence[Mapping[str, Any]]) -> range:
    """Returns the tokens of the first answer that is in the context. The range is empty if none is."""
    for answer in answers:
        span = _find_answer(windows.text, answer)
        if span and (tokens := windows.covering(*span)):
            return tokens
    return range(0)


def _find_answer(context: str, answer: Mapping[str, Any]) -> tuple[int, int] | None:
    """Returns the answer's occurrence that is nearest to its stated start, which is often a few characters off."""
    stated_start = answer["start"] or 0
    for flags in (0, re.IGNORECASE):
        if spans := [match.span() for match in re.finditer(re.escape(answer["text"]), context, flags)]:
            return min(spans, key=lambda span: abs(span[0] - stated_start))
    return None


def _normalized_words(answer: str) -> list[str]:
    """Returns an answer's words as SQuAD compares them: without case, punctuation or articles."""
    return re.sub(r"\b(a|an|the)\b", " ", answer.lower().translate(REMOVE_PUNCTUATION)).split()


def _word_f1(predicted: list[str], right: list[str]) -> float:
    if not predicted and not right:
        return 1.0
    shared = (Counter(predicted) & Counter(right)).total()
    return 2 * shared / (len(predicted) + len(right))
