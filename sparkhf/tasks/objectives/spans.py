"""What a model is trained towards when the label is a place in the text: entities, or an answer."""

from __future__ import annotations

import re
import string
from abc import abstractmethod
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from sparkhf.errors import RowError, UsageError
from sparkhf.tasks.base import Prepared, Result
from sparkhf.tasks.inputs.tags import OUTSIDE
from sparkhf.tasks.inputs.windows import Windows
from sparkhf.tasks.objectives import metrics
from sparkhf.tasks.objectives.classification import Objective, ValidationTotals
from sparkhf.tasks.objectives.metrics import FOUND, MISSED, WRONG, Metrics

if TYPE_CHECKING:
    from torch import Tensor

IGNORED = -100
PUNCTUATION = str.maketrans("", "", string.punctuation)
LEAST_ANSWER_TOKENS = 30


class SpanObjective(Objective):
    """Each window of a text is trained on by itself, with a list of numbers for a target. A text is judged whole."""

    trains_on_windows = validates_whole_rows = True

    def set_class_weights(self, asked: str | Mapping[str, float], counts: Mapping[str, int], rows: int) -> None:
        raise UsageError('"class_weights" does not apply to entities or answers.')

    def validate(
        self, task: Any, inputs: Sequence[Prepared], logits: Tensor, labels: Sequence[Any]
    ) -> ValidationTotals:
        judged = ValidationTotals()
        sizes = [sum(model_input.size for model_input in one.model_inputs) for one in inputs]
        for one, lines, label in zip(inputs, logits.split(sizes), labels, strict=True):
            judged.outcomes.update(self.row_outcomes(task.decode([one], [lines.cpu().numpy()])[0], label))
            try:
                targets = self.targets(task, one, label)
            except RowError:
                continue
            judged.loss += float(self.loss(lines, targets, weighted=False))
            judged.weight += sum(map(self.loss_weight, targets))
        return judged

    @abstractmethod
    def row_outcomes(self, result: Result, label: Any) -> Counter[Any]:
        """The outcomes of one row."""


class Entities(SpanObjective):
    """The names are the model's tags. A label has `spans` and, if it was given as word tags, `words`."""

    def targets(self, task: Any, prepared: Prepared, label: Any) -> list[Any]:
        windows: Windows = prepared.context
        tags = np.full(len(windows.ids), self.places[OUTSIDE])
        for span in label["spans"]:
            if tokens := windows.covering(span["start"], span["end"]):
                tags[tokens.start : tokens.stop] = self.places[f"I-{span['label']}"]
                tags[tokens.start] = self.places[f"B-{span['label']}"]
        return [
            [IGNORED] * windows.lead
            + tags[start:stop].tolist()
            + [IGNORED] * (model_input.size - windows.lead - stop + start)
            for model_input, (start, stop) in zip(windows.model_inputs, windows.spans, strict=True)
        ]

    def loss_weight(self, label: list[int]) -> float:
        return len(label) - label.count(IGNORED)

    def loss(self, logits: Tensor, labels: Sequence[list[int]], weighted: bool) -> Tensor:
        from torch.nn import functional

        targets = logits.new_tensor(list(chain.from_iterable(labels))).long()
        return functional.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")

    def row_outcomes(self, result: Result, label: Any) -> Counter[Any]:
        true, given = (
            {(e["start"], e["end"], e["label"]) for e in some} for some in (label["spans"], result["entities"])
        )
        if (words := label["words"]) is not None:
            # A word has the tag of its first character, as it has that of its first token in seqeval's use.
            covered = ((bisect_left(words, start), bisect_left(words, end), name) for start, end, name in given)
            given = {(words[first], words[stop] - 1, name) for first, stop, name in covered if first < stop}
        kinds = ((FOUND, true & given), (MISSED, true - given), (WRONG, given - true))
        return Counter((name, how) for how, these in kinds for _, _, name in these)

    def compute_metrics(self, outcomes: Counter[Any], rows: int) -> Metrics:
        return metrics.entity_metrics(outcomes, [name[2:] for name in self.names if name.startswith("B-")])


class Answers(SpanObjective):
    """A label lists the right answers, each with `text` and `start`. The first that is in the context is learned."""

    def __init__(self, may_decline: bool = False, most_characters: int = 0) -> None:
        super().__init__([])
        self.may_decline = may_decline
        self.most_tokens = max(LEAST_ANSWER_TOKENS, most_characters // 4)

    def config(self) -> dict[str, Any]:
        own = {"sparkhf_no_answer": self.may_decline, "sparkhf_answer_tokens": self.most_tokens}
        return {"problem_type": None, "id2label": {0: "start", 1: "end"}, "label2id": {"start": 0, "end": 1}, **own}

    def targets(self, task: Any, prepared: Prepared, label: Any) -> list[Any]:
        """The places of the answer's first and last token, and the window's size."""
        windows: Windows = prepared.context
        found = (windows.covering(*place) for answer in label if (place := _place(windows.text, answer)))
        if not (tokens := next(filter(None, found), range(0))) and label:
            raise RowError("The answer is not in the context.")
        targets = []
        for model_input, (start, stop) in zip(windows.model_inputs, windows.spans, strict=True):
            if tokens and start <= tokens.start and tokens.stop <= stop:
                targets.append([windows.lead + tokens[0] - start, windows.lead + tokens[-1] - start, model_input.size])
            else:
                targets.append([task.no_answer_place(model_input)] * 2 + [model_input.size])
        return targets

    def loss(self, logits: Tensor, labels: Sequence[list[int]], weighted: bool) -> Tensor:
        import torch

        windows = (lines.log_softmax(dim=0) for lines in logits.split([size for *_, size in labels]))
        right = [own[first, 0] + own[last, 1] for own, (first, last, _) in zip(windows, labels, strict=True)]
        return -torch.stack(right).sum() / 2

    def row_outcomes(self, result: Result, label: Any) -> Counter[Any]:
        given = _words(result["answer"])
        true = [_words(answer["text"]) for answer in label] or [[]]
        scores: Any = {"exact_match": float(given in true), "f1": max(_overlap(given, one) for one in true)}
        return Counter(scores)

    def compute_metrics(self, outcomes: Counter[Any], rows: int) -> Metrics:
        return {name: outcomes[name] / rows for name in metrics.OF_ANSWERS}


def _place(context: str, answer: Mapping[str, Any]) -> tuple[int, int] | None:
    """Of the occurrence that is nearest to the stated start, which is often a few characters off."""
    for flags in (0, re.IGNORECASE):
        if found := [match.span() for match in re.finditer(re.escape(answer["text"]), context, flags)]:
            return min(found, key=lambda span: abs(span[0] - (answer["start"] or 0)))
    return None


def _words(answer: str) -> list[str]:
    """As SQuAD compares answers: without case, punctuation or articles."""
    return re.sub(r"\b(a|an|the)\b", " ", answer.lower().translate(PUNCTUATION)).split()


def _overlap(given: list[str], true: list[str]) -> float:
    return 2 * (Counter(given) & Counter(true)).total() / (len(given) + len(true)) if given or true else 1.0
