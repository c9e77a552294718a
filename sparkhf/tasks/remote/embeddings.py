"""The task feature-extraction, through a server's embeddings."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparkhf.errors import UsageError
from sparkhf.tasks.base import Result, Row
from sparkhf.tasks.builtin.feature_extraction import EmbeddingOptions, FeatureExtraction
from sparkhf.tasks.remote.base import RemoteTask, Request, Send
from sparkhf.tasks.text import as_text


class RemoteEmbeddings(RemoteTask):
    """Embeds several texts in a request. It applies "dimensions" and "normalize" itself, as servers may ignore them."""

    name = "feature-extraction"
    Options = EmbeddingOptions
    label_reader = FeatureExtraction.label_reader
    # Text Embeddings Inference, the strictest of the common servers, takes this many texts at once.
    max_rows = 32
    max_bytes = 24_000

    def __init__(self, options: EmbeddingOptions) -> None:
        self.refuse_options(options, "pooling", "prompt_name", "chat", "long_text")
        self.options = options
        self.fields = {"embedding": "array<float>"}

    def option_defaults(self, parts: Any) -> dict[str, Any]:
        return {"prefix": "", "normalize": False}

    def answer(self, rows: Sequence[Row], send: Send) -> list[Result]:
        texts = [(self.options.prefix or "") + as_text(cell) for (cell,) in rows]
        reply = send(Request("embeddings", {"input": texts}))
        vector_by_index = {entry.get("index", index): entry["embedding"] for index, entry in enumerate(reply["data"])}
        return [self._to_result(vector_by_index[index]) for index in range(len(texts))]

    def _to_result(self, values: list[float]) -> Result:
        vector = np.array(values, np.float32)
        if vector.ndim != 1 or not vector.size:
            raise ValueError("The embedding is no list of numbers.")
        if not np.isfinite(vector).all():
            return {"error": "The server's embedding holds NaN or infinity."}
        dimensions = self.options.dimensions
        if dimensions and dimensions > len(vector):
            raise UsageError(f'"dimensions" is {dimensions}, and the model\'s embeddings have {len(vector)}.')
        vector = vector[:dimensions]
        if self.options.normalize:
            vector = vector / max(float(np.linalg.norm(vector)), 1e-12)
        return {"embedding": vector.astype(np.float32), "truncated": False}
