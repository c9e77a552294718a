"""Tokenizes for a static embedder, which has a vector for each token and no transformer, as model2vec's models do."""

from collections.abc import Sequence

from sparkhf.errors import UsageError, first_line
from sparkhf.tasks.base import Encoded, Prepared, Row
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.sentence.encoders import PromptedEncoder

# The name of the table of vectors, as sentence-transformers saves it and as model2vec does.
TABLE_NAMES = ("embedding.weight", "embeddings")


class StaticEncoder(PromptedEncoder):
    """Tokenizes with the model's bare tokenizer.json, without special tokens.

    Attributes:
        max_length: The user's limit, or else the one that was saved with the tokenizer. It is 0 if there is neither.
        width: The number of dimensions of a token's vector.
    """

    def __init__(self, parts: ModelParts, prompt: str, max_length: int | None) -> None:
        from safetensors import safe_open
        from tokenizers import Tokenizer

        try:
            self.tokenizer = Tokenizer.from_file(str(parts.folder / "tokenizer.json"))
        except Exception as error:
            raise UsageError(f"The static embedder's tokenizer.json cannot be read: {first_line(error)}") from error
        truncation = self.tokenizer.truncation or {}
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.max_length = max_length or truncation.get("max_length", 0)
        self.keeps_end = truncation.get("direction") == "left"
        self.prompt = prompt

        with safe_open(parts.folder / "model.safetensors", "numpy") as weights:
            shapes = {name: weights.get_slice(name).get_shape() for name in weights.keys()}  # noqa: SIM118
        table_shape = next((shapes[name] for name in TABLE_NAMES if name in shapes), None)
        if table_shape is None:
            raise UsageError(f"The static embedder's weights have no {' and no '.join(TABLE_NAMES)}.")
        self.vocabulary = shapes.get("mapping", table_shape)[0]
        self.width = table_shape[1]

    def encode(self, rows: Sequence[Row], windowed: bool, which: int | None = 0) -> list[Prepared]:
        """Returns one model input for each row. The model has no positions, so a single window holds a whole text."""
        encodings = self.tokenizer.encode_batch([self.prompt + text for (text,) in rows], add_special_tokens=False)
        prepared_rows = []
        for encoding in encodings:
            ids = encoding.ids
            truncated = not windowed and 0 < self.max_length < len(ids)
            if truncated:
                ids = ids[-self.max_length :] if self.keeps_end else ids[: self.max_length]
            prepared_rows.append(Prepared([Encoded(ids, None)], truncated))
        return prepared_rows

    def count_prompt_tokens(self) -> int:
        return 0
