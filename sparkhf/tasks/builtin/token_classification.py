"""The task token-classification, which finds named entities and their character offsets in a text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from sparkhf.errors import UsageError, quote_names
from sparkhf.tasks.base import Columns, Prepared, Result, Row, option, softmax
from sparkhf.tasks.classifier import read_label_names
from sparkhf.tasks.inputs.tags import OUTSIDE, entity_spans, parse_tag
from sparkhf.tasks.inputs.windows import Windows
from sparkhf.tasks.inputs.words import WordRule, splits_at_punctuation
from sparkhf.tasks.objectives.entities import Entities
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.text import TextEncoder
from sparkhf.tasks.text_task import OVERLAP, TextOptions, TextTask

DEFAULT_AGGREGATION = "first"


@dataclass(frozen=True)
class EntityOptions(TextOptions):
    """The options of token-classification."""

    aggregation: Literal["first", "average", "max", "simple", "none"] | None = option(
        "for token-classification: how the tokens' tags are merged into entities, like the pipeline's "
        "aggregation_strategy; by default first, which keeps words whole"
    )
    redact: bool | list[str] | None = option(
        'for token-classification: add the field "redacted", the text with [LABEL] in place of each entity, or of '
        "those with these labels"
    )


class TokenClassification(TextTask):
    """Tags each token, and merges the tags into entities. A long text is read in overlapping windows.

    Attributes:
        tags: The name of each output of the model's head, such as "B-PER".
        labels: The entity types in those tags, such as "PER".
        word_rule: Says which tokens start a word. The tokens of a word get one tag.
        redacted_labels: Those of the `labels` whose entities the field "redacted" leaves out.
    """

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
        self.check_head(parts, cure=", such as dslim/bert-base-NER")
        self.use(TextEncoder(parts, max_length), needs_offsets=True)
        self.tags = read_label_names(parts.config)
        self.labels = sorted({parse_tag(tag)[1] for tag in self.tags} - {""})
        self.aggregation = options.aggregation or DEFAULT_AGGREGATION
        self.windowed = options.long_text != "truncate"
        self.tokenizer = parts.tokenizer
        self.trained_columns = getattr(parts.config, "sparkhf_columns", None)
        is_word_piece = bool(getattr(self.tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None))
        self.word_rule = WordRule(self.tokenizer, is_word_piece and splits_at_punctuation(self.tokenizer))
        self.joins_tokens = self.aggregation not in ("simple", "none")
        # Release 0.1.0 ended words only at spaces, unless the tokenizer was WordPiece or sparkhf had trained the model.
        had_right_words = self.word_rule.trusts_tokenizer or (self.trained_columns and not is_word_piece)
        if self.joins_tokens and had_right_words:
            self.corrected_inputs = self.word_rule.corrected_inputs
        elif self.joins_tokens:
            self.corrections = ["word-boundaries"]
        self.fields = {"entities": "array<struct<label:string,text:string,start:int,end:int,score:float>>"}
        self.redacted_labels = self._choose_redacted_labels(options.redact)
        if self.redacted_labels:
            self.fields["redacted"] = "string"

    def _choose_redacted_labels(self, redact: bool | list[str] | None) -> set[str]:
        """Returns the labels to redact. Raises UsageError for a setting that would leave in what is meant to go."""
        if redact is None or redact is False:
            return set()
        if not self.windowed:
            raise UsageError('"redact" reads the whole text, so it does not go with "long_text" set to truncate.')
        if redact is True:
            return set(self.labels)
        wanted = {name.casefold() for name in redact}
        unknown = [name for name in redact if name.casefold() not in map(str.casefold, self.labels)]
        if unknown or not wanted:
            problem = f"names {quote_names(unknown)}, which the model does not find" if unknown else "names no label"
            raise UsageError(f'"redact" {problem}. Its labels are {quote_names(self.labels, most=50)}.')
        return {label for label in self.labels if label.casefold() in wanted}

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        return {"long_text": "window", "aggregation": DEFAULT_AGGREGATION, "redact": False}

    def encode(self, rows: Sequence[Row]) -> list[Prepared]:
        return self.encoder.windows(rows, overlap=OVERLAP, all_of_it=self.windowed)

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        results = []
        for prepared, logits in zip(inputs, values, strict=True):
            entities = list(self._find_entities(prepared.context, logits))
            result: Result = {"entities": entities}
            if self.redacted_labels:
                result["redacted"] = self._redact(prepared.context.text, entities)
            results.append(result)
        return results

    def _redact(self, text: str, entities: Sequence[Result]) -> str:
        """Returns the text with [LABEL] in place of each entity to redact. The entities are in the text's order."""
        parts = []
        copied_to = 0
        for entity in entities:
            # Without aggregation, an entity is a token, and its label a tag such as "B-PER".
            label = parse_tag(entity["label"])[1] if self.aggregation == "none" else entity["label"]
            # The tokens that share the bytes of a character all have its span.
            if label in self.redacted_labels and entity["end"] > copied_to:
                parts += [text[copied_to : entity["start"]], f"[{label}]"]
                copied_to = entity["end"]
        return "".join([*parts, text[copied_to:]])

    def _find_entities(self, windows: Windows, logits: np.ndarray) -> Iterator[Result]:
        """Yields a text's entities, given the logits of each token of each of its windows."""
        if not windows.ids:
            return
        token_scores = softmax(windows.stitch(logits))
        token_count = len(windows.ids)
        # Each word is a range of tokens that gets one tag. Two of the strategies treat every token as a word.
        if self.joins_tokens:
            word_starts = np.flatnonzero([self.word_rule.starts_word(windows, index) for index in range(token_count)])
        else:
            word_starts = np.arange(token_count)
        word_stops = np.append(word_starts[1:], token_count)
        word_scores = self._aggregate_scores(token_scores, word_starts, word_stops)
        tags = [self.tags[tag_id] for tag_id in word_scores.argmax(axis=1).tolist()]
        tag_scores = word_scores.max(axis=1)

        if self.aggregation == "none":
            spans = [(word, word, tag) for word, tag in enumerate(tags) if tag != OUTSIDE]
        else:
            spans = entity_spans(tags)
        for first_word, last_word, label in spans:
            start, end = windows.trimmed(word_starts[first_word], word_stops[last_word] - 1)
            if start < end:
                score = float(tag_scores[first_word : last_word + 1].mean())
                yield {"label": label, "text": windows.text[start:end], "start": start, "end": end, "score": score}

    def _aggregate_scores(
        self, token_scores: np.ndarray, word_starts: np.ndarray, word_stops: np.ndarray
    ) -> np.ndarray:
        """Turns probabilities of the shape (tokens, tags) into those of the shape (words, tags)."""
        if self.aggregation == "average":
            return np.add.reduceat(token_scores, word_starts) / (word_stops - word_starts)[:, None]
        if self.aggregation == "max":
            confidences = token_scores.max(axis=1)
            most_confident_tokens = [
                start + confidences[start:stop].argmax() for start, stop in zip(word_starts, word_stops, strict=True)
            ]
            return token_scores[most_confident_tokens]
        return token_scores[word_starts]
