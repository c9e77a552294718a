"""Cuts a text into chunks that fit its models: at headings, then paragraphs, then sentences, then words.

A *span* is the start and the end of a part of the text, as offsets in characters.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise

from sparkhf.documents.boundaries import SENTENCE_END, WORD_END, between, find_anchors, find_headings_and_paragraphs
from sparkhf.documents.token_budget import TokenBudget

# The package of the extra "documents" that chunking imports.
SPLITTER_PACKAGE = "semantic_text_splitter"
# An anchor is the best boundary within this many bytes for each token of a chunk, which is a little over one chunk.
REACH_BYTES_PER_TOKEN = 6
# An overlap is looked for among this many characters for each of its tokens.
OVERLAP_CHARACTERS_PER_TOKEN = 12
# This matches a line break that only wraps a sentence, as most in a PDF do.
WRAPPING_BREAK = re.compile("(?<![.!?:\u3002\r\n])[\r\n]+")

Span = tuple[int, int]


class Chunker:
    """Cuts texts into chunks. The chunks of a text cover all of it, whitespace included."""

    def __init__(self, budget: TokenBudget) -> None:
        from semantic_text_splitter import TextSplitter

        self.budget = budget
        # The spans are first cut with no overlap, and then extended backwards.
        self.capacity = budget.capacity - budget.overlap
        # The splitter does not count the whitespace that ends a chunk, for which some tokenizers have tokens.
        whitespace_tokens = budget.count("a\n\n") - budget.count("a")
        self.splitter = TextSplitter.from_callback(budget.count, self.capacity - whitespace_tokens)

    def split(self, text: str) -> list[Span]:
        """Returns the span of each chunk, in order. A blank text has none."""
        if not text.strip():
            return []
        structure = find_headings_and_paragraphs(text)
        anchors = find_anchors(text, structure, REACH_BYTES_PER_TOKEN * self.budget.capacity)
        if not anchors and self.budget.fits(text):
            return [(0, len(text))]
        chunks: list[Span] = []
        for segment in pairwise([0, *anchors, len(text)]):
            for span in self._pack(text, segment, structure):
                self._add_chunks(text, span, chunks)
        return chunks

    def _pack(self, text: str, span: Span, structure: Sequence[Sequence[int]]) -> Iterator[Span]:
        """Fills chunks with the parts between the boundaries of the first kind. A longer part is cut at the next."""
        if not structure:
            yield from self._split_paragraph(text, span)
            return
        boundaries = between(structure[0], *span)
        if not boundaries:
            yield from self._pack(text, span, structure[1:])
            return
        chunk_start, span_end = span
        chunk_tokens = 0
        for start, end in pairwise([chunk_start, *boundaries, span_end]):
            tokens = self.budget.count(text[start:end])
            if chunk_tokens + tokens > self.capacity and chunk_start < start:
                yield chunk_start, start
                chunk_start = start
                chunk_tokens = 0
            if tokens > self.capacity:
                yield from self._pack(text, (start, end), structure[1:])
                chunk_start = end
            else:
                chunk_tokens += tokens
        if chunk_start < span_end:
            yield chunk_start, span_end

    def _split_paragraph(self, text: str, span: Span) -> Iterator[Span]:
        """Has the splitter cut at Unicode's boundaries of sentences, words and graphemes."""
        start, end = span
        paragraph = text[start:end]
        if self.budget.count(paragraph) <= self.capacity:
            return iter([span])
        # The splitter prefers any line break to a sentence's end. That is right only for a list or a table.
        if SENTENCE_END.search(paragraph):
            paragraph = WRAPPING_BREAK.sub(lambda match: " " * len(match[0]), paragraph)
        later_starts = [start + offset for offset, _ in self.splitter.chunk_indices(paragraph)[1:]]
        return pairwise([start, *later_starts, end])

    def _add_chunks(self, text: str, span: Span, chunks: list[Span]) -> None:
        """Appends the span with its overlap, which nearly always fits. If not, it loses that, and then is halved."""
        start, end = span
        overlap_start = self._find_overlap(text, chunks[-1][0], start) if chunks else start
        if overlap_start < start and self.budget.fits(text[overlap_start:end]):
            chunks.append((overlap_start, end))
        elif end - start == 1 or self.budget.fits(text[start:end]):
            chunks.append(span)
        else:
            middle = (start + end) // 2
            cuts = [match.end() for pattern in (SENTENCE_END, WORD_END) if (match := pattern.search(text, middle, end))]
            cut = next((each for each in cuts if each < end), middle)
            self._add_chunks(text, (start, cut), chunks)
            self._add_chunks(text, (cut, end), chunks)

    def _find_overlap(self, text: str, previous_start: int, start: int) -> int:
        """Returns where a chunk starts once it repeats the last words of the previous chunk, but never all of them."""
        overlap = self.budget.overlap
        if not overlap:
            return start

        def is_short_enough(offset: int) -> bool:
            return self.budget.count(text[offset:start]) <= overlap

        earliest = max(previous_start + 1, start - OVERLAP_CHARACTERS_PER_TOKEN * overlap)
        word_starts = [match.end() for match in WORD_END.finditer(text, earliest, start) if match.end() < start]
        # In a script without spaces, any character may start it.
        has_spaces = text[earliest:start].isascii()
        for offsets in (word_starts, () if has_spaces else range(earliest, start)):
            index = bisect_left(offsets, True, key=is_short_enough)
            if index < len(offsets):
                return offsets[index]
        return start
