"""A text that is longer than the model reads, as windows of its tokens."""

from dataclasses import dataclass

import numpy as np

from sparkhf.tasks.base import Encoded

LONGEST_WORD = 12  # in tokens


@dataclass(frozen=True)
class Windows:
    """Each piece holds the row's marks and its other text, if any, and from `lead` on a span of this text's tokens."""

    text: str
    ids: list[int]
    offsets: np.ndarray  # each token's start and end, in characters
    words: list[int | None]  # each token's word, as the tokenizer splits them
    model_inputs: list[Encoded]
    spans: list[tuple[int, int]]
    lead: int

    @property
    def pieces(self) -> list[Encoded]:
        """The same as `model_inputs`, under its name in sparkhf 0.1.0."""
        return self.model_inputs

    def split(self, lines: np.ndarray) -> list[np.ndarray]:
        """From a line for each token of each piece."""
        return (
            [lines]
            if len(self.model_inputs) == 1
            else np.split(lines, np.cumsum([p.size for p in self.model_inputs[:-1]]))
        )

    def stitch(self, lines: np.ndarray) -> np.ndarray:
        """A line for each of the text's tokens. Where windows overlap, each gives the half that lies deeper in it."""
        middles = [(start + stop) // 2 for (_, stop), (start, _) in zip(self.spans, self.spans[1:], strict=False)]
        borders = [0, *middles, self.spans[-1][1]]
        parts = zip(self.split(lines), self.spans, borders, borders[1:], strict=False)
        return np.concatenate([own[self.lead :][low - start : high - start] for own, (start, _), low, high in parts])

    def trimmed(self, first: int, last: int) -> tuple[int, int]:
        """The characters of these tokens, without the space that some tokenizers count to a word."""
        start = int(self.offsets[first, 0])
        end = int(self.offsets[last, 1])
        covered = self.text[start:end]
        start += len(covered) - len(covered.lstrip())
        return start, start + len(covered.strip())

    def whole_words(self, first: int, last: int) -> tuple[int, int]:
        """Widens a span of tokens to its words, unless they run on as they do in scripts without spaces."""
        near = range(max(first - LONGEST_WORD, 0), min(last + LONGEST_WORD + 1, len(self.words)))
        own = [at for at in near if self.words[at] in (self.words[first], self.words[last])]
        return (own[0] if first - own[0] < LONGEST_WORD else first), (
            own[-1] if own[-1] - last < LONGEST_WORD else last
        )

    def covering(self, start: int, end: int) -> range:
        """The tokens that hold any of these characters."""
        first = np.searchsorted(self.offsets[:, 1], start, side="right")
        return range(int(first), int(np.searchsorted(self.offsets[:, 0], end)))


def window_spans(count: int, room: int, overlap: int) -> list[tuple[int, int]]:
    """Covers `count` tokens with spans of at most `room`. Those that do not overlap are equally long."""
    if count <= room:
        return [(0, count)]
    if overlap:
        return [(start, min(start + room, count)) for start in range(0, count - overlap, room - overlap)]
    number = -(-count // room)
    return [(count * place // number, count * (place + 1) // number) for place in range(number)]
