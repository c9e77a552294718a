"""The span of a context that answers a question."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sparkhf.tasks.base import Columns, Encoded, Prepared, Result, Row, option, softmax
from sparkhf.tasks.inputs.windows import Windows
from sparkhf.tasks.objectives.answers import Answers
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.text import TextEncoder
from sparkhf.tasks.text_task import OVERLAP, TextOptions, TextTask

# What such models are trained with, and the pipeline's defaults.
USUAL_LENGTH = 384
ANSWER_TOKENS = 15


@dataclass(frozen=True)
class AnswerOptions(TextOptions):
    allow_no_answer: bool | None = option('give "" where the model finds no answer, as SQuAD 2 models can')
    max_answer_tokens: int | None = option(f"the longest answer; by default {ANSWER_TOKENS}", gt=0)


class _Span(NamedTuple):
    # Logits compare between windows. Probabilities do not: a window with no answer has a favourite too.
    logit: float
    score: float
    first: int = 0
    last: int = -1


class QuestionAnswering(TextTask):
    name = "question-answering"
    Options = AnswerOptions
    head = "QuestionAnswering"
    auto_class = "AutoModelForQuestionAnswering"
    reads = "token_logits"
    columns = Columns(least=2, most=2, usual=(("question", "context"),))
    trainable = True
    problem = "answers"
    objective = Answers
    label_reader = "sparkhf.spark.labels.readers.answers:AnswerReader"
    usual_labels = ("label", "answers", "answer")

    def __init__(self, parts: ModelParts, options: AnswerOptions, max_length: int | None) -> None:
        self.check_head(parts, ", such as distilbert/distilbert-base-cased-distilled-squad")
        self.use(TextEncoder(parts, max_length, self.usual_length(parts)), needs_offsets=True)
        self.tokenizer = parts.tokenizer
        self.all_of_it = options.long_text != "truncate"
        defaults = self.option_defaults(parts)
        self.may_decline = defaults["allow_no_answer"] if options.allow_no_answer is None else options.allow_no_answer
        self.longest = options.max_answer_tokens or defaults["max_answer_tokens"]
        self.fields = {"answer": "string", "start": "int", "end": "int", "score": "float"}

    @classmethod
    def usual_length(cls, parts: ModelParts) -> int | None:
        trained_here = hasattr(parts.config, "sparkhf_no_answer")
        return None if trained_here else min(USUAL_LENGTH, parts.tokenizer.model_max_length)

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        return {
            "long_text": "window",
            "allow_no_answer": getattr(parts.config, "sparkhf_no_answer", False),
            "max_answer_tokens": getattr(parts.config, "sparkhf_answer_tokens", ANSWER_TOKENS),
        }

    def encode(self, rows: Sequence[Row]) -> list[Prepared]:
        # Models that pad on the left, such as XLNet, read the context first.
        if self.tokenizer.padding_side == "left":
            return self.encoder.windows([row[::-1] for row in rows], 0, OVERLAP, self.all_of_it)
        return self.encoder.windows(rows, 1, OVERLAP, self.all_of_it)

    def no_answer_place(self, model_input: Encoded) -> int:
        mark = self.tokenizer.cls_token_id
        return model_input.ids.index(mark) if mark in model_input.ids else 0

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        return [self._answer(one.context, lines) for one, lines in zip(inputs, values, strict=True)]

    def _answer(self, windows: Windows, lines: np.ndarray) -> Result:
        if not windows.ids:
            return {"answer": "", "start": 0, "end": 0, "score": 0.0}
        parts = zip(windows.model_inputs, windows.split(lines), windows.spans, strict=True)
        answers, refusals = zip(*(self._best(*part, windows.lead) for part in parts), strict=True)
        best = max(answers)
        refusal = min(refusals)
        if self.may_decline and refusal.logit > best.logit:
            return {"answer": "", "start": 0, "end": 0, "score": refusal.score}
        start, end = windows.trimmed(*windows.whole_words(best.first, best.last))
        return {"answer": windows.text[start:end], "start": start, "end": end, "score": best.score}

    def _best(self, model_input: Encoded, lines: np.ndarray, span: tuple[int, int], lead: int) -> tuple[_Span, _Span]:
        """A window's best answer, and its claim to have none."""
        first, stop = span
        logits = np.concatenate([lines[lead : lead + stop - first], lines[[self.no_answer_place(model_input)]]]).T
        (starts, ends) = logits[:, :-1]
        chances = softmax(logits)
        longest = min(self.longest, stop - first)
        sums = starts[:, None] + sliding_window_view(np.append(ends, np.full(longest - 1, -np.inf)), longest)
        start, length = divmod(int(sums.argmax()), longest)
        score = float(chances[0, start] * chances[1, start + length])
        answer = _Span(float(sums[start, length]), score, first + start, first + start + length)
        return answer, _Span(float(logits[:, -1].sum()), float(chances[:, -1].prod()))
