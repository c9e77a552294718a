"""What a generating model is trained towards and measured by: the text that should follow a prompt."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from sparkhf.errors import RowError, UsageError, require
from sparkhf.tasks.base import MESSAGES, Encoded, Prepared, Result, Row, Task
from sparkhf.tasks.builtin.text_generation import TextGeneration
from sparkhf.tasks.generation.prompts import read_messages
from sparkhf.tasks.objectives.classification import Example, Objective, ValidationTotals
from sparkhf.tasks.objectives.metrics import ROUGES, Metrics
from sparkhf.tasks.text import CHARACTERS_PER_TOKEN, as_text

if TYPE_CHECKING:
    from torch import Tensor

# Stands for the label of a text that is learned whole.
WHOLE = ""
ORDERS = 4  # of BLEU's n-grams


def taught(task: TextGeneration, cells: Row, target: str) -> Prepared:
    """Pieces of a prompt and its target, whose type ids are 1 at the tokens to be predicted."""
    chats = isinstance(cells[0], bytes) and cells[0].startswith(MESSAGES)
    if target == WHOLE and not chats:
        if not task.is_decoder_only or len(cells) > 1:
            raise UsageError('Only a decoder learns from one column of text alone. Name the target with "label".')
        ids = task.tokenizer(as_text(cells[0]), verbose=False)["input_ids"] + _end(task)
        windows = (ids[start : start + task.window] for start in range(0, len(ids) - 1, task.window - 1))
        return _checked(task, [Encoded(window, [0] + [1] * (len(window) - 1)) for window in windows], False)
    if target == WHOLE:
        *turns, (role, target) = read_messages(cells[0])
        if role != "assistant" or not turns:
            raise RowError("The conversation does not end with the assistant's answer.")
        prompt, cut = task.prompt_builder.encode_turns(turns)
    else:
        prompt, cut = task.prompt_builder.encode(cells)
    room = min(task.context - len(prompt), task.window) if task.is_decoder_only else task.window
    near = target[: 4 * CHARACTERS_PER_TOKEN * room]
    ids = (
        task.tokenize(near) + _end(task)
        if task.is_decoder_only
        else task.tokenizer(text_target=near, verbose=False)["input_ids"]
    )
    model_input = Encoded(prompt + ids[:room], [0] * len(prompt) + [1] * len(ids[:room]))
    return _checked(task, [model_input], cut or len(ids) > room or near != target)


def _end(task: TextGeneration) -> list[int]:
    ends = task.decoding.eos_token_ids
    return [task.tokenizer.eos_token_id] if task.tokenizer.eos_token_id in ends else ends[:1]


def _checked(task: TextGeneration, model_inputs: list[Encoded], truncated: bool) -> Prepared:
    if not model_inputs or any(
        max(model_input.ids) >= task.vocabulary or 1 not in (model_input.type_ids or ()) for model_input in model_inputs
    ):
        raise RowError("The text has no token to predict, or one that the model lacks.")
    return Prepared(model_inputs, truncated)


def require_metrics(problem: str | None) -> None:
    if package := {"summarization": "rouge_score", "translation": "sacrebleu"}.get(problem or ""):
        require(package, f"Measuring a {problem}", extra="generation")


class Texts(Objective):
    """The model's lines are each piece's summed loss, and a piece's target is the number of tokens that it predicts."""

    trains_on_windows = True

    def __init__(self, problem: str, config: Mapping[str, Any] | None = None) -> None:
        super().__init__([])
        self.problem = problem
        self.own_config = dict(config or {})

    def config(self) -> dict[str, Any]:
        return self.own_config

    def set_class_weights(self, asked: str | Mapping[str, float], counts: Mapping[str, int], rows: int) -> None:
        raise UsageError('"class_weights" does not apply to generated text.')

    def examples(self, task: Any, rows: Sequence[Row], labels: Sequence[Any]) -> Iterator[Example | None]:
        for row, label in zip(rows, labels, strict=True):
            try:
                one = taught(task, row, label)
                yield one, [[sum(model_input.type_ids)] for model_input in one.model_inputs]
            except RowError:
                yield None

    def loss_weight(self, label: list[int]) -> float:
        return label[0]

    def loss(self, logits: Tensor, labels: Sequence[Any], weighted: bool) -> Tensor:
        return logits.sum()

    def validate(
        self, task: Any, inputs: Sequence[Prepared], logits: Tensor, labels: Sequence[Any]
    ) -> ValidationTotals:
        sums: Any = {"loss": float(logits.sum()), "tokens": sum(map(self.loss_weight, labels))}
        return ValidationTotals(sums["loss"], sums["tokens"], Counter(sums))

    def compute_metrics(self, outcomes: Counter[Any], rows: int) -> Metrics:
        loss = outcomes["loss"] / outcomes["tokens"]
        metrics: Metrics = {"loss": loss, "perplexity": math.exp(min(loss, 700))}
        if outcomes["compared"] and self.problem == "summarization":
            metrics |= {name: outcomes[name] / outcomes["compared"] for name in ROUGES}
        elif outcomes["compared"]:
            from sacrebleu import BLEU

            counts, totals = ([outcomes[f"{name}{n}"] for n in range(ORDERS)] for name in ("right", "given"))
            metrics["bleu"] = BLEU.compute_bleu(counts, totals, outcomes["length"], outcomes["true"], "exp").score
        return metrics

    def row_outcomes(self, result: Result, label: str) -> Counter[Any]:
        """The outcomes of one row, which add up over a table."""
        outcomes: dict[str, Any] = {"loss": result["loss"], "tokens": result["tokens"]}
        if self.problem == "summarization":
            outcomes |= {
                name: score.fmeasure for name, score in self._scorer.score(label, result["text"] or "").items()
            }
        elif self.problem == "translation":
            score = self._scorer.corpus_score([result["text"] or ""], [[label]])
            outcomes |= {"length": score.sys_len, "true": score.ref_len}
            for n in range(ORDERS):
                outcomes |= {f"right{n}": score.counts[n], f"given{n}": score.totals[n]}
        return Counter({**outcomes, "compared": int("text" in result)})

    @cached_property
    def _scorer(self) -> Any:
        if self.problem == "translation":
            from sacrebleu import BLEU

            return BLEU()
        from rouge_score.rouge_scorer import RougeScorer

        return RougeScorer(ROUGES, use_stemmer=True)


class Likelihood(Task):
    """How surprised a generating model is by each row's last cell, after the others."""

    name = "likelihood"
    reads = "logits"

    def __init__(self, task: TextGeneration) -> None:
        self.task = task
        self.auto_class = task.auto_class

    def prepare(self, rows: Sequence[Row]) -> Iterator[Prepared | RowError]:
        for *cells, target in rows:
            try:
                yield taught(self.task, tuple(cells), as_text(target))
            except RowError as error:
                yield error

    def probe(self, number: int, text: str, other: str) -> Row:
        return (*self.task.probe(number, text, other), other)

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        return [
            {"loss": float(lines.sum()), "tokens": sum(sum(model_input.type_ids) for model_input in one.model_inputs)}
            for one, lines in zip(inputs, values, strict=True)
        ]
