"""An embedder as training and evaluation see it: a row's first text is a query, and the others are documents."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sparkhf.tasks.base import Encoded, Prepared, Result, Row
from sparkhf.tasks.builtin.feature_extraction import EmbeddingOptions, FeatureExtraction
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.sentence.config import SentenceConfig
from sparkhf.tasks.text_task import TextTask

# sentence-transformers' `encode_document` takes the first of these prompts that a model has.
DOCUMENT_PROMPT_NAMES = ("document", "passage", "corpus")


class RolePrompts(NamedTuple):
    """The text that goes before each query, and the one that goes before each document."""

    query: str
    document: str


def choose_role_prompts(
    saved: SentenceConfig, query_prefix: str | None = None, prefix: str | None = None
) -> RolePrompts:
    """Returns the user's prefixes, or else the model's prompts. Without a prompt of its own, a query has a document's.

    sentence-transformers saves empty prompts for both roles with every model, so an empty one says little.
    """
    named_prompt = next((saved.prompts[name] for name in DOCUMENT_PROMPT_NAMES if saved.prompts.get(name)), None)
    document = (named_prompt or saved.choose_prompt()) if prefix is None else prefix
    if query_prefix is not None:
        return RolePrompts(query_prefix, document)
    if named_prompt and "query" in saved.prompts:
        return RolePrompts(saved.prompts["query"], document)
    return RolePrompts(saved.prompts.get("query") or document, document)


@dataclass(frozen=True)
class PromptedSequence(Encoded):
    """A model input that knows how many of its first tokens are its prompt, which pooling may leave out."""

    prompt_tokens: int = 0


class PairEmbedding(TextTask):
    """Takes the place of feature-extraction in training. A row has a model input for each of its texts.

    Attributes:
        roles: The task with the prompt for queries, and the task with the prompt for documents.
        chain: The sentence-transformers modules.
        dimensions: How many of an embedding's first dimensions the model keeps, or None for all.
    """

    name = FeatureExtraction.name
    Options = EmbeddingOptions

    def __init__(self, parts: ModelParts, options: EmbeddingOptions, max_length: int | None) -> None:
        prompts = choose_role_prompts(FeatureExtraction(parts, options, max_length).saved)
        self.roles = [FeatureExtraction(parts, EmbeddingOptions(prefix=prompt), max_length) for prompt in prompts]
        query_task, document_task = self.roles
        self.use(document_task.encoder, needs_offsets=False)
        self.auto_class = document_task.auto_class
        self.reads = document_task.reads if query_task.reads == document_task.reads else "tokens"
        self.fields = document_task.fields
        self.chain = document_task.steps.chain
        self.dimensions = document_task.steps.dimensions

    def encode(self, rows: Sequence[Row]) -> list[Prepared]:
        columns = [self.encode_texts(texts, is_query=index == 0) for index, texts in enumerate(zip(*rows, strict=True))]
        return [
            Prepared([text.model_inputs[0] for text in texts], truncated=any(text.truncated for text in texts))
            for texts in zip(*columns, strict=True)
        ]

    def encode_texts(self, texts: Sequence[str], is_query: bool) -> list[Prepared]:
        """Returns one `PromptedSequence` for each text."""
        task = self.roles[0 if is_query else 1]
        prompt_tokens = task.steps.chain.unpooled_tokens
        encoded_texts = []
        for prepared in task.encode([(text,) for text in texts]):
            (sequence,) = prepared.model_inputs
            prompted = PromptedSequence(sequence.ids, sequence.type_ids, prompt_tokens=prompt_tokens)
            encoded_texts.append(Prepared([prompted], prepared.truncated))
        return encoded_texts

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        raise TypeError("A pair has no result. Score its texts with feature-extraction.")
