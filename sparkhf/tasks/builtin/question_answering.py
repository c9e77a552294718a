"""The task question-answering, which finds the span of a context that answers a question."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sparkhf.tasks.base import Columns, Encoded, Prepared, Result, Row, option, softmax
from sparkhf.tasks.inputs.windows import Windows
from sparkhf.tasks.inputs.words import WordRule, splits_at_punctuation
from sparkhf.tasks.objectives.answers import Answers
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.text import TextEncoder
from sparkhf.tasks.text_task import OVERLAP, TextOptions, TextTask

# These are the defaults of transformers' pipeline, and what such models are trained with.
DEFAULT_MAX_LENGTH = 384
DEFAULT_MAX_ANSWER_TOKENS = 15


@dataclass(frozen=True)
class AnswerOptions(TextOptions):
    """The options of question-answering."""

    allow_no_answer: bool | None = option(
        "for question-answering: give an empty answer where the model finds none, as models trained on SQuAD 2 can"
    )
    max_answer_tokens: int | None = option(
        f"for question-answering: the maximum length of an answer, in tokens; by default {DEFAULT_MAX_ANSWER_TOKENS}",
        gt=0,
    )


class _Candidate(NamedTuple):
    """A window's best answer, or its null answer: the prediction that it holds none.

    Candidates sort by `logit`, the sum of the start and end logits. Logits compare between windows. Probabilities,
    such as `score`, do not: a window with no answer has a favourite too.
    """

    logit: float
    score: float
    first_token: int = 0
    last_token: int = -1


class QuestionAnswering(TextTask):
    """Extracts the answer to a question from a context. A long context is read in overlapping windows."""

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
        self.check_head(parts, cure=", such as distilbert/distilbert-base-cased-distilled-squad")
        self.use(TextEncoder(parts, max_length, self.usual_length(parts)), needs_offsets=True)
        self.tokenizer = parts.tokenizer
        self.word_rule = WordRule(self.tokenizer, trusts_tokenizer=splits_at_punctuation(self.tokenizer))
        if self.word_rule.trusts_tokenizer:
            self.corrected_inputs = self.word_rule.corrected_inputs
        else:
            self.corrections = ["word-boundaries"]
        self.windowed = options.long_text != "truncate"
        defaults = self.option_defaults(parts)
        self.allow_no_answer = (
            defaults["allow_no_answer"] if options.allow_no_answer is None else options.allow_no_answer
        )
        self.max_answer_tokens = options.max_answer_tokens or defaults["max_answer_tokens"]
        self.fields = {"answer": "string", "start": "int", "end": "int", "score": "float"}

    @classmethod
    def usual_length(cls, parts: ModelParts) -> int | None:
        trained_by_sparkhf = hasattr(parts.config, "sparkhf_no_answer")
        return None if trained_by_sparkhf else min(DEFAULT_MAX_LENGTH, parts.tokenizer.model_max_length)

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        return {
            "long_text": "window",
            "allow_no_answer": getattr(parts.config, "sparkhf_no_answer", False),
            "max_answer_tokens": getattr(parts.config, "sparkhf_answer_tokens", DEFAULT_MAX_ANSWER_TOKENS),
        }

    def encode(self, rows: Sequence[Row]) -> list[Prepared]:
        # Models that pad on the left, such as XLNet, read the context first.
        if self.tokenizer.padding_side == "left":
            context_first = [row[::-1] for row in rows]
            return self.encoder.windows(context_first, which=0, overlap=OVERLAP, all_of_it=self.windowed)
        return self.encoder.windows(rows, which=1, overlap=OVERLAP, all_of_it=self.windowed)

    def no_answer_position(self, model_input: Encoded) -> int:
        """Returns the position of the token that stands for "no answer": the CLS token, or else the first."""
        cls_token_id = self.tokenizer.cls_token_id
        return model_input.ids.index(cls_token_id) if cls_token_id in model_input.ids else 0

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        return [self._find_answer(prepared.context, logits) for prepared, logits in zip(inputs, values, strict=True)]

    def _find_answer(self, windows: Windows, logits: np.ndarray) -> Result:
        """Returns a row's result, given a start and an end logit for each token of each of its windows."""
        if not windows.ids:
            return {"answer": "", "start": 0, "end": 0, "score": 0.0}
        answers = []
        null_answers = []
        for window, window_logits, span in zip(windows.model_inputs, windows.split(logits), windows.spans, strict=True):
            answer, null_answer = self._score_window(window, window_logits, span, context_start=windows.lead)
            answers.append(answer)
            null_answers.append(null_answer)
        best = max(answers)
        # The context has no answer only if none of its windows has one, so the weakest null answer counts.
        null_answer = min(null_answers)
        if self.allow_no_answer and null_answer.logit > best.logit:
            return {"answer": "", "start": 0, "end": 0, "score": null_answer.score}
        start, end = windows.trimmed(*self.word_rule.widen(windows, best.first_token, best.last_token))
        return {"answer": windows.text[start:end], "start": start, "end": end, "score": best.score}

    def _score_window(
        self, window: Encoded, window_logits: np.ndarray, span: tuple[int, int], context_start: int
    ) -> tuple[_Candidate, _Candidate]:
        """Returns a window's best answer and its null answer.

        The window holds the context's tokens in the range `span`, from its position `context_start` on.
        """
        span_start, span_stop = span
        context_tokens = span_stop - span_start
        context_logits = window_logits[context_start : context_start + context_tokens]
        null_logits = window_logits[[self.no_answer_position(window)]]
        # The shape is (2, context_tokens + 1): start and end logits, with those of the null answer last.
        logits = np.concatenate([context_logits, null_logits]).T
        start_logits, end_logits = logits[:, :-1]
        probabilities = softmax(logits)

        # `span_logits[start, offset]` is for the answer from `start` to `start + offset`. The padding rules out
        # answers that would end past the window.
        max_tokens = min(self.max_answer_tokens, context_tokens)
        padded_end_logits = np.append(end_logits, np.full(max_tokens - 1, -np.inf))
        span_logits = start_logits[:, None] + sliding_window_view(padded_end_logits, max_tokens)
        start, offset = divmod(int(span_logits.argmax()), max_tokens)
        answer = _Candidate(
            logit=float(span_logits[start, offset]),
            score=float(probabilities[0, start] * probabilities[1, start + offset]),
            first_token=span_start + start,
            last_token=span_start + start + offset,
        )
        null_answer = _Candidate(logit=float(logits[:, -1].sum()), score=float(probabilities[:, -1].prod()))
        return answer, null_answer
