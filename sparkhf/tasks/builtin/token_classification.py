"""Named entities, as places in the text."""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from sparkhf.tasks.base import Columns, Prepared, Result, Row, option, softmax
from sparkhf.tasks.inputs.tags import OUTSIDE, entity_spans, parse_tag
from sparkhf.tasks.inputs.windows import Windows
from sparkhf.tasks.objectives.entities import Entities
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.text import TextEncoder
from sparkhf.tasks.text_task import OVERLAP, TextOptions, TextTask

DEFAULT_AGGREGATION = "first"
# From here on, Unicode has the scripts that are written without spaces.
FIRST_CJK = "\u2e80"


@dataclass(frozen=True)
class EntityOptions(TextOptions):
    aggregation: Literal["first", "average", "max", "simple", "none"] | None = option(
        "how tokens' tags become entities; by default first, which keeps words whole"
    )


class TokenClassification(TextTask):
    name = "token-classification"
    aliases = ("ner",)
    Options = EntityOptions
    head = "TokenClassification"
    auto_class = "AutoModelForTokenClassification"
    reads = "token_logits"
    columns = Columns(usual=(("text",), ("tokens",)), takes_words=True)
    trainable = True
    problem = "entities"
    objective = Entities
    label_reader = "sparkhf.spark.labels.readers.entities:EntityReader"
    usual_labels = ("label", "ner_tags", "tags", "entities")

    def __init__(self, parts: ModelParts, options: EntityOptions, max_length: int | None) -> None:
        self.check_head(parts, ", such as dslim/bert-base-NER")
        self.use(TextEncoder(parts, max_length), needs_offsets=True)
        self.tags = [str(parts.config.id2label[index]) for index in range(parts.config.num_labels)]
        self.labels = sorted({parse_tag(tag)[1] for tag in self.tags} - {""})
        self.aggregation = options.aggregation or DEFAULT_AGGREGATION
        self.all_of_it = options.long_text != "truncate"
        self.tokenizer = parts.tokenizer
        self.trained_columns = getattr(parts.config, "sparkhf_columns", None)
        self.subword_mark = getattr(self.tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None)
        self.fields = {"entities": "array<struct<label:string,text:string,start:int,end:int,score:float>>"}

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        return {"long_text": "window", "aggregation": DEFAULT_AGGREGATION}

    def encode(self, rows: Sequence[Row]) -> list[Prepared]:
        return self.encoder.windows(rows, overlap=OVERLAP, all_of_it=self.all_of_it)

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        pairs = zip(inputs, values, strict=True)
        return [{"entities": list(self._entities(one.context, lines))} for one, lines in pairs]

    def _entities(self, windows: Windows, lines: np.ndarray) -> Iterator[Result]:
        if not windows.ids:
            return
        scores = softmax(windows.stitch(lines))
        count = len(windows.ids)
        whole_words = self.aggregation not in ("simple", "none")
        firsts = np.flatnonzero(self._starts_word(windows)) if whole_words else np.arange(count)
        stops = np.append(firsts[1:], count)
        if self.aggregation == "average":
            scores = np.add.reduceat(scores, firsts) / (stops - firsts)[:, None]
        elif self.aggregation == "max":
            surest = scores.max(axis=1)
            scores = scores[[first + surest[first:stop].argmax() for first, stop in zip(firsts, stops, strict=True)]]
        else:
            scores = scores[firsts]
        tags = [self.tags[index] for index in scores.argmax(axis=1).tolist()]
        best = scores.max(axis=1)
        singly = ((place, place, tag) for place, tag in enumerate(tags) if tag != OUTSIDE)
        for first, last, label in singly if self.aggregation == "none" else entity_spans(tags):
            start, end = windows.trimmed(firsts[first], stops[last] - 1)
            if start < end:
                score = float(best[first : last + 1].mean())
                yield {"label": label, "text": windows.text[start:end], "start": start, "end": end, "score": score}

    def _starts_word(self, windows: Windows) -> list[bool]:
        if self.subword_mark:
            tokens = self.tokenizer.convert_ids_to_tokens(windows.ids[1:])
            return [True, *(not token.startswith(self.subword_mark) for token in tokens)]
        # The pipeline ends words only at spaces. A model of ours has learned that the comma is no part of "Paris,".
        joins = _in_one_word if self.trained_columns else _unspaced
        text = windows.text
        offsets = windows.offsets.tolist()
        pairs = pairwise(offsets)
        return [True, *(start >= end and not joins(text[start - 1 : start + 1]) for (_, end), (start, _) in pairs)]


def _unspaced(neighbours: str) -> bool:
    return not any(map(str.isspace, neighbours))


def _in_one_word(neighbours: str) -> bool:
    return all(unicodedata.category(character)[0] in "LMN" and character < FIRST_CJK for character in neighbours)
