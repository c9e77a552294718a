"""The task zero-shot-classification, by asking a language model in a server for the label."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from sparkhf.errors import RowError, UsageError
from sparkhf.tasks.base import Result, Row
from sparkhf.tasks.classifier import LABEL_FIELDS
from sparkhf.tasks.label_prompt import check_options_for_prompt, texts_around
from sparkhf.tasks.positive_label import read_threshold
from sparkhf.tasks.remote.arguments import RequestArguments
from sparkhf.tasks.remote.base import Fallbacks, Json, Refusal, RemoteTask, Request, Send
from sparkhf.tasks.remote.constraints import ChoiceFormat
from sparkhf.tasks.remote.label_probabilities import label_probabilities, places_from
from sparkhf.tasks.remote.replies import read_text
from sparkhf.tasks.text import as_text
from sparkhf.tasks.zero_shot_options import ZeroShotOptions

# OpenAI, vLLM and Databricks list at most the first number of tokens for each place, and some servers the second.
TOP_LOGPROBS = (20, 5)
# A reply has room for this many tokens besides the label's, for a model that answers in a sentence.
SPARE_TOKENS = 16
NEGATION = re.compile(r"\b(not?|none|neither|cannot)\b|n['\u2019]t\b", re.IGNORECASE)
NO_SCORES_WARNING = 'The server gave no log-probabilities of the labels for some rows, whose "scores" are null.'


class RemoteZeroShot(RemoteTask):
    """Reads the labels' probabilities off the model's free answer, at the place where that names a label.

    That is not held to the labels, since a server's grammar would force tokens on the model that distort them. Only a
    row whose answer shows no label is asked again, with a schema.
    """

    name = "zero-shot-classification"
    Options = ZeroShotOptions
    multi_label = False

    def __init__(self, options: ZeroShotOptions) -> None:
        self.labels = check_options_for_prompt(options)
        self.options = options
        self.two_label_threshold = read_threshold(self.labels, options.threshold, options.positive_label)
        self.texts_around = texts_around(self.labels, options.label_descriptions)
        self.format = ChoiceFormat(self.labels)
        self.longest_first = sorted(self.labels, key=len, reverse=True)
        groups = "|".join(f"({re.escape(label.strip())})" for label in self.longest_first)
        self.label_pattern = re.compile(rf"(?<!\w)(?:{groups})(?!\w)", re.IGNORECASE)
        longest_label = max(len(label.encode()) for label in self.labels)
        self.arguments = RequestArguments(options.generation or {}, longest_label + SPARE_TOKENS)
        self.schema_arguments = RequestArguments(options.generation or {}, self.format.max_tokens)
        if self.arguments.samples:
            raise UsageError(f'{self.name} does not sample. Leave "do_sample" and "temperature" out of "generation".')
        self.fallbacks = Fallbacks(*({"logprobs": True, "top_logprobs": count} for count in TOP_LOGPROBS), {})
        self.fields = dict(LABEL_FIELDS)

    def option_defaults(self, parts: Any) -> dict[str, Any]:
        return {"top_k": len(self.labels), "long_text": "truncate", "multi_label": False}

    def answer(self, rows: Sequence[Row], send: Send) -> list[Result]:
        ((cell,),) = rows
        text = as_text(cell)
        reply = self.fallbacks.send(send, lambda fields: self._make_request(text, self.arguments, fields))
        choice = reply["choices"][0]
        answer = read_text(choice)
        mention = self._find_mention(answer)
        places = (choice.get("logprobs") or {}).get("content") or []
        if mention:
            probabilities = label_probabilities(self.labels, places_from(places, answer, mention.start()))
            if probabilities is not None:
                return [self._to_result(probabilities)]
        if self.two_label_threshold:
            raise RowError('The server gave no log-probabilities of the labels, which "threshold" needs.')
        label = self._label_of(mention) if mention else self._ask_with_schema(text, send)
        self.warnings = [NO_SCORES_WARNING]
        return [{"label": label, "truncated": False}]

    def _find_mention(self, answer: str) -> re.Match[str] | None:
        """Returns where the answer names its label: at its start, or in a sentence that names one and denies none."""
        mentions = list(self.label_pattern.finditer(answer))
        if not mentions:
            return None
        first = mentions[0]
        first_line = answer.strip().partition("\n")[0]
        if self.format.find(first_line) == self._label_of(first):
            return first
        names_one = len(set(map(self._label_of, mentions))) == 1
        return first if names_one and not NEGATION.search(answer[: first.start()]) else None

    def _label_of(self, mention: re.Match[str]) -> str:
        return self.longest_first[(mention.lastindex or 1) - 1]

    def _make_request(self, text: str, arguments: RequestArguments, fields: Json) -> Request:
        messages = [{"role": "user", "content": text.join(self.texts_around)}]
        if self.options.system is not None:
            messages.insert(0, {"role": "system", "content": self.options.system})
        body = {"messages": messages, **fields, **arguments.fields}
        if self.options.chat_template_kwargs:
            body["chat_template_kwargs"] = self.options.chat_template_kwargs
        return Request("chat/completions", body, arguments.max_new_tokens)

    def _ask_with_schema(self, text: str, send: Send) -> str:
        request = self._make_request(text, self.schema_arguments, {"response_format": self.format.response_format})
        try:
            label = self.format.find(read_text(send(request)["choices"][0]))
        except Refusal as refusal:
            if not refusal.is_about_body:
                raise
            label = None
        if label is None:
            raise RowError("The model's answer is none of the labels, and the server does not hold it to them.")
        return label

    def _to_result(self, probabilities: np.ndarray) -> Result:
        by_label = dict(zip(self.labels, probabilities.tolist(), strict=True))
        if threshold := self.two_label_threshold:
            ranking = threshold.rank(by_label[threshold.positive])
        else:
            ranking = sorted(by_label, key=by_label.__getitem__, reverse=True)
        scores = {label: by_label[label] for label in ranking[: self.options.top_k]}
        return {"label": ranking[0], "score": scores[ranking[0]], "scores": scores, "truncated": False}
