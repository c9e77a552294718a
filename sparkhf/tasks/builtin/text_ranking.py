"""How well a text answers a query, equal to sentence-transformers' CrossEncoder."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparkhf.errors import UsageError
from sparkhf.tasks.base import Columns, Prepared, Result, Row, sigmoid
from sparkhf.tasks.embedding_config import read_optional_json
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.text import TextEncoder
from sparkhf.tasks.text_task import TextOptions, TextTask

ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": np.asarray,
    "Sigmoid": sigmoid,
    "Tanh": np.tanh,
}


class TextRanking(TextTask):
    name = "text-ranking"
    Options = TextOptions
    head = "SequenceClassification"
    auto_class = "AutoModelForSequenceClassification"
    reads = "logits"
    columns = Columns(least=2, most=2, usual=(("query", "text"),))

    def __init__(self, parts: ModelParts, options: TextOptions, max_length: int | None) -> None:
        self.check_head(parts, ", such as cross-encoder/ms-marco-MiniLM-L6-v2")
        if (outputs := parts.config.num_labels) != 1:
            raise UsageError(f'{self.name} needs a model with one output, not {outputs}. Try "text-classification".')
        if (activation := (_activation(parts) or "Sigmoid").rpartition(".")[2]) not in ACTIVATIONS:
            raise UsageError(f"The model's scores go through {activation}. sparkhf has {', '.join(ACTIVATIONS)}.")
        self.activation = ACTIVATIONS[activation]
        self.windowed = options.long_text == "window"
        own_length = read_optional_json(parts.folder / "sentence_bert_config.json").get("max_seq_length")
        self.use(TextEncoder(parts, max_length, own_length), self.windowed)
        self.fields = {"score": "float"}

    @classmethod
    def recognizes(cls, parts: ModelParts) -> bool:
        return super().recognizes(parts) and parts.config.num_labels == 1 and bool(_activation(parts))

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        return {"long_text": "truncate"}

    def encode(self, rows: Sequence[Row]) -> list[Prepared]:
        return self.encoder.windows(rows, which=1) if self.windowed else self.encoder.cut(rows)

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        return [{"score": score} for score in self.activation(np.array([lines.max() for lines in values])).tolist()]


def _activation(parts: ModelParts) -> str | None:
    """Each of sentence-transformers' versions has saved it in another place."""
    return (
        read_optional_json(parts.folder / "config_sentence_transformers.json").get("activation_fn")
        or getattr(parts.config, "sentence_transformers", {}).get("activation_fn")
        or getattr(parts.config, "sbert_ce_default_activation_function", None)
    )
