"""Finds the places at which a text is best cut: its headings and paragraphs, and the anchors among all places.

A *boundary* is the offset of the first character after a run of whitespace, so a chunk ends with its whitespace.
"""

import re
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

LINE_BREAKS = re.compile(r"\n\s*")
# This matches a heading of Markdown, with # before it or with a line under it.
MARKDOWN_HEADING = re.compile(r"#{1,6}[ \t]|[^\n]{1,200}\n(={3,}|-{3,})\r?$", re.MULTILINE)
SHORT_LINE = re.compile(r"[^\n]{1,200}$", re.MULTILINE)
# Chinese, Japanese, Hindi and Arabic have marks of their own, and the first two no space after them.
SENTENCE_END = re.compile("[.!?\u0964\u061f][\"'\u201d\u2019)]?\\s+|[\u3002\uff01\uff1f][\u201d\u300d\uff09]?\\s*")
WORD_END = re.compile("\\s+|[\u3001\uff0c\uff1b]")
# A boundary's rank among its neighbours is the hash of this many characters after it.
RANKED_CHARACTERS = 128


def find_headings_and_paragraphs(text: str) -> tuple[list[int], list[int]]:
    """Returns the boundaries before headings, and those before other paragraphs.

    A heading is one of Markdown, or a short line after two blank lines, as the parsers write it. There is no boundary
    directly after a heading, so that it stays with its text.
    """
    headings = []
    paragraphs = []
    follows_heading = bool(MARKDOWN_HEADING.match(text))
    for line_breaks in LINE_BREAKS.finditer(text):
        start = line_breaks.end()
        blank_lines = line_breaks[0].count("\n") - 1
        is_heading = bool(MARKDOWN_HEADING.match(text, start) or (blank_lines > 1 and SHORT_LINE.match(text, start)))
        if not follows_heading and start < len(text):
            if is_heading:
                headings.append(start)
            elif blank_lines:
                paragraphs.append(start)
        is_underline = text.startswith(("===", "---"), start)
        follows_heading = is_heading or (follows_heading and is_underline)
    return headings, paragraphs


def between(boundaries: Sequence[int], start: int, end: int) -> Sequence[int]:
    """Returns those of the sorted boundaries that lie strictly between the two offsets."""
    return boundaries[bisect_right(boundaries, start) : bisect_left(boundaries, end)]


def find_anchors(text: str, structure: Sequence[Sequence[int]], reach: int) -> list[int]:
    """Returns the *anchors*: boundaries that are always cut, and that depend only on the text around them.

    This is content-defined chunking. If chunks were just filled from the start, an edit would shift all later ones.
    An anchor is the best boundary within `reach` bytes on both sides. The lists in `structure` come first, in their
    order, then sentences and then words. Among boundaries of one kind, a hash decides.
    """

    def search(start: int, end: int, level: int) -> Iterator[int]:
        if len(text[start:end].encode()) <= 2 * reach:
            return
        if level < len(structure):
            boundaries = between(structure[level], start, end)
        elif level < len(structure) + 2:
            pattern = SENTENCE_END if level == len(structure) else WORD_END
            boundaries = [match.end() for match in pattern.finditer(text, start, end) if match.end() < end]
        else:
            yield from range(start + reach, end - reach, reach)
            return
        yield from _find_local_maxima(text, [start, *boundaries, end], reach)
        for gap_start, gap_end in pairwise([start, *boundaries, end]):
            yield from search(gap_start, gap_end, level + 1)

    return sorted(search(0, len(text), level=0))


def _find_local_maxima(text: str, offsets: list[int], reach: int) -> Iterator[int]:
    """Yields each offset that no other outranks within `reach` bytes. The first and the last outrank all."""
    # Bytes follow tokens better than characters do, whatever the script.
    positions = [0, *accumulate(len(text[start:end].encode()) for start, end in pairwise(offsets))]
    ranks = [zlib.crc32(text[offset : offset + RANKED_CHARACTERS].encode()) for offset in offsets]
    # In a text that repeats itself many ranks are equal, and the distance to the last anchor decides.
    last_anchor = 0
    for index, position in enumerate(positions):
        if position - last_anchor < reach or positions[-1] - position < reach:
            continue
        neighbours = slice(bisect_right(positions, position - reach), bisect_left(positions, position + reach))
        later_ranks = map(ranks.__getitem__, range(index + 1, neighbours.stop))
        if all(rank <= ranks[index] for rank in later_ranks) and ranks[index] == max(ranks[neighbours]):
            last_anchor = position
            yield offsets[index]
