"""The task zero-shot-classification, by asking a language model in a server for the label."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparkhf.errors import RowError, UsageError
from sparkhf.tasks.base import Result, Row
from sparkhf.tasks.classifier import LABEL_FIELDS
from sparkhf.tasks.label_prompt import check_options_for_prompt, texts_around
from sparkhf.tasks.remote.arguments import RequestArguments
from sparkhf.tasks.remote.base import Fallbacks, Json, Refusal, RemoteTask, Request, Send
from sparkhf.tasks.remote.constraints import ChoiceFormat
from sparkhf.tasks.remote.label_probabilities import label_probabilities
from sparkhf.tasks.remote.replies import read_text
from sparkhf.tasks.text import as_text
from sparkhf.tasks.zero_shot_options import ZeroShotOptions

# OpenAI, vLLM and Databricks list at most the first number of tokens for each place, and some servers the second.
TOP_LOGPROBS = (20, 5)
# A reply has room for this many tokens besides the label's, such as quotes or a blank line.
SPARE_TOKENS = 4
NO_SCORES_WARNING = 'The server gave no log-probabilities of the labels for some rows, whose "scores" are null.'


class RemoteZeroShot(RemoteTask):
    """Reads the labels' probabilities off the model's free answer.

    That is not held to the labels, since a server's grammar would force tokens on the model that distort them. Only a
    row whose answer shows no label is asked again, with a schema.
    """

    name = "zero-shot-classification"
    Options = ZeroShotOptions

    def __init__(self, options: ZeroShotOptions) -> None:
        self.labels = check_options_for_prompt(options)
        self.options = options
        self.texts_around = texts_around(self.labels, options.label_descriptions)
        self.format = ChoiceFormat(self.labels)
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
        places = (choice.get("logprobs") or {}).get("content") or []
        probabilities = label_probabilities(self.labels, _without_reasoning(places, answer))
        if probabilities is not None:
            return [self._to_result(probabilities)]
        label = self.format.find(answer.strip().partition("\n")[0]) or self._ask_with_schema(text, send)
        self.warnings = [NO_SCORES_WARNING]
        return [{"label": label, "truncated": False}]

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
        ranking = np.argsort(-probabilities, kind="stable")[: self.options.top_k]
        scores = {self.labels[index]: float(probabilities[index]) for index in ranking}
        label = self.labels[ranking[0]]
        return {"label": label, "score": scores[label], "scores": scores, "truncated": False}


def _without_reasoning(places: list[Json], answer: str) -> list[Json]:
    """Returns the places from the answer's start on. Some servers also list the tokens of the model's reasoning."""
    tokens = [place["token"] for place in places]
    start = "".join(tokens).rfind(answer.strip())
    ends = np.cumsum([len(token) for token in tokens])
    return places[int(np.searchsorted(ends, start, side="right")) :] if start > 0 and answer.strip() else places
