"""The task text-ranking, which gives the reranking scores that sentence-transformers' CrossEncoder would give."""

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
    """Scores how well a text answers a query. A text that is read in windows gets the score of its best window."""

    name = "text-ranking"
    Options = TextOptions
    head = "SequenceClassification"
    auto_class = "AutoModelForSequenceClassification"
    reads = "logits"
    columns = Columns(least=2, most=2, usual=(("query", "text"),))

    def __init__(self, parts: ModelParts, options: TextOptions, max_length: int | None) -> None:
        self.check_head(parts, cure=", such as cross-encoder/ms-marco-MiniLM-L6-v2")
        num_labels = parts.config.num_labels
        if num_labels != 1:
            raise UsageError(f'{self.name} needs a model with one output, not {num_labels}. Try "text-classification".')
        activation_path = _read_activation(parts) or "Sigmoid"
        activation = activation_path.rpartition(".")[2]
        if activation not in ACTIVATIONS:
            raise UsageError(f"The model's scores go through {activation}. sparkhf has {', '.join(ACTIVATIONS)}.")
        self.activation = ACTIVATIONS[activation]
        self.windowed = options.long_text == "window"
        saved_max_length = read_optional_json(parts.folder / "sentence_bert_config.json").get("max_seq_length")
        self.use(TextEncoder(parts, max_length, saved_max_length), needs_offsets=self.windowed)
        self.fields = {"score": "float"}

    @classmethod
    def recognizes(cls, parts: ModelParts) -> bool:
        return super().recognizes(parts) and parts.config.num_labels == 1 and bool(_read_activation(parts))

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        return {"long_text": "truncate"}

    def encode(self, rows: Sequence[Row]) -> list[Prepared]:
        return self.encoder.windows(rows, which=1) if self.windowed else self.encoder.cut(rows)

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        best_logits = np.array([window_logits.max() for window_logits in values])
        return [{"score": score} for score in self.activation(best_logits).tolist()]


def _read_activation(parts: ModelParts) -> str | None:
    """Returns the class path of the activation that sentence-transformers saved with the model, if there is one.

    Each of that library's versions has saved it in another place.
    """
    return (
        read_optional_json(parts.folder / "config_sentence_transformers.json").get("activation_fn")
        or getattr(parts.config, "sentence_transformers", {}).get("activation_fn")
        or getattr(parts.config, "sbert_ce_default_activation_function", None)
    )
