"""Splits a text that is longer than the model reads into windows of tokens, and maps the outputs back to the text."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from sparkhf.tasks.base import Encoded

# A span is widened by fewer tokens than this at each end.
MAX_WORD_TOKENS = 12


@dataclass(frozen=True)
class Windows:
    """The windows over one text of a row, as `TextEncoder.windows` makes them.

    Each window is a model input. It holds the special tokens, the row's other text if there is one, and from position
    `lead` on a span of this text's tokens. A token index, here and in the methods, is an index into `ids`.

    Attributes:
        text: The text that the windows run over.
        ids: The ids of the text's tokens that the spans cover, without special tokens.
        offsets: Each token's start and end in `text`, in characters, of shape (tokens, 2).
        words: The index of each token's word, as the tokenizer splits words.
        model_inputs: One model input for each window.
        spans: For each window, the index of its first token and the index after its last.
        lead: How many tokens come before the span in each model input.
    """

    text: str
    ids: list[int]
    offsets: np.ndarray
    words: list[int | None]
    model_inputs: list[Encoded]
    spans: list[tuple[int, int]]
    lead: int

    @property
    def pieces(self) -> list[Encoded]:
        """The same as `model_inputs`, under its name in sparkhf 0.1.0."""
        return self.model_inputs

    def split(self, lines: np.ndarray) -> list[np.ndarray]:
        """Returns one array of outputs for each window, with an entry for every token of its model input.

        `lines` holds the per-token outputs of all windows, concatenated along the first axis.
        """
        if len(self.model_inputs) == 1:
            return [lines]
        window_ends = np.cumsum([model_input.size for model_input in self.model_inputs[:-1]])
        return np.split(lines, window_ends)

    def stitch(self, lines: np.ndarray) -> np.ndarray:
        """Returns one output for each token in `ids`, from the concatenated per-token outputs `lines` of all windows.

        Where two windows overlap, each supplies the half that lies deeper inside it, and so has more context.
        """
        overlap_middles = [(next_start + stop) // 2 for (_, stop), (next_start, _) in pairwise(self.spans)]
        borders = [0, *overlap_middles, self.spans[-1][1]]
        segments = []
        for outputs, (span_start, _), (start, stop) in zip(
            self.split(lines), self.spans, pairwise(borders), strict=False
        ):
            span_outputs = outputs[self.lead :]
            segments.append(span_outputs[start - span_start : stop - span_start])
        return np.concatenate(segments)

    def trimmed(self, first: int, last: int) -> tuple[int, int]:
        """Returns the start and end in `text` of the tokens from `first` to `last`, inclusive.

        Whitespace at either end is left out, because some tokenizers count the space before a word as part of it.
        """
        start = int(self.offsets[first, 0])
        end = int(self.offsets[last, 1])
        covered_text = self.text[start:end]
        start += len(covered_text) - len(covered_text.lstrip())
        return start, start + len(covered_text.strip())

    def whole_words(self, first: int, last: int) -> tuple[int, int]:
        """Returns the first and last token of a span, after widening it to the tokenizer's own words.

        An end stays put if its word runs on for MAX_WORD_TOKENS or more. This is here for users' tasks: sparkhf's own
        use `sparkhf.tasks.inputs.words`, which also suits SentencePiece and scripts without spaces.
        """
        nearby_tokens = range(max(first - MAX_WORD_TOKENS, 0), min(last + MAX_WORD_TOKENS + 1, len(self.words)))
        word_tokens = [index for index in nearby_tokens if self.words[index] in (self.words[first], self.words[last])]
        widened_first = word_tokens[0] if first - word_tokens[0] < MAX_WORD_TOKENS else first
        widened_last = word_tokens[-1] if word_tokens[-1] - last < MAX_WORD_TOKENS else last
        return widened_first, widened_last

    def covering(self, start: int, end: int) -> range:
        """Returns the indices of the tokens that hold any character of `text[start:end]`."""
        first = np.searchsorted(self.offsets[:, 1], start, side="right")
        stop = np.searchsorted(self.offsets[:, 0], end)
        return range(int(first), int(stop))


def window_spans(count: int, window_length: int, overlap: int) -> list[tuple[int, int]]:
    """Returns the start and stop of each window over `count` tokens or audio samples.

    A window has at most `window_length` of them, and shares `overlap` with the next. Without overlap, they are
    equally long, give or take one.
    """
    if count <= window_length:
        return [(0, count)]
    if overlap:
        return [
            (start, min(start + window_length, count)) for start in range(0, count - overlap, window_length - overlap)
        ]
    window_count = -(-count // window_length)  # This division rounds up.
    return [(count * index // window_count, count * (index + 1) // window_count) for index in range(window_count)]
