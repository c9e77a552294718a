"""Finds where words start among a text's tokens, for the tasks whose results are spans of whole words.

A tokenizer's own words do not always serve. SentencePiece splits only at spaces, so "Paris," is one word to it. And in
a script without spaces, a whole clause is one word to most tokenizers. There, each token counts as a word.
"""

import re
import unicodedata
from typing import Any

from sparkhf.tasks.inputs.windows import MAX_WORD_TOKENS, Windows

# The Han ideographs.
HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
# Thai, Lao, Tibetan, Burmese, Khmer, kana, Bopomofo and Yi, which put no spaces between words. Korean is among them
# because it writes a word and its particles as one.
OTHER_UNSPACED = (
    "\u0e00-\u109f\u1100-\u11ff\u1780-\u17ff\u3005-\u3007\u3040-\u31ff\ua000-\ua4cf\uac00-\ud7ff\uff66-\uffdc"
)
UNSPACED_CHARACTER = re.compile(f"[{HAN}{OTHER_UNSPACED}]")


class WordRule:
    """Says which tokens start a word.

    Args:
        trusts_tokenizer: Whether to go by the tokenizer's words where a script has spaces. If not, a word is a run of
            letters, marks and digits.

    Attributes:
        corrected_inputs: A pattern for the texts whose words differ from the tokenizer's, for `Task.corrected_inputs`.
    """

    def __init__(self, tokenizer: Any, trusts_tokenizer: bool) -> None:
        self.trusts_tokenizer = trusts_tokenizer
        splits_han = count_words(tokenizer, "東京") > 1
        self.corrected_inputs = f"[{OTHER_UNSPACED}{'' if splits_han else HAN}]"

    def starts_word(self, windows: Windows, index: int) -> bool:
        """Returns whether the token at `index` starts a word."""
        if index == 0 or (self.trusts_tokenizer and windows.words[index] != windows.words[index - 1]):
            return True
        start = int(windows.offsets[index, 0])
        previous_end = int(windows.offsets[index - 1, 1])
        # Tokens overlap where they are bytes of one character.
        if start < previous_end:
            return False
        around = windows.text[max(start - 1, 0) : start + 1]
        if around and unicodedata.category(around[-1])[0] == "M":
            return False  # A vowel sign or an accent belongs to the letter before it.
        if UNSPACED_CHARACTER.search(around):
            return True
        return not self.trusts_tokenizer and not all(map(_is_word_character, around))

    def widen(self, windows: Windows, first: int, last: int) -> tuple[int, int]:
        """Returns the first and last token of a span, after widening it to whole words.

        An end stays put if its word runs on for MAX_WORD_TOKENS or more, as a URL may.
        """
        token_count = len(windows.ids)
        earlier_tokens = range(first, max(first - MAX_WORD_TOKENS, -1), -1)
        later_tokens = range(last, min(last + MAX_WORD_TOKENS, token_count))
        word_starts = (index for index in earlier_tokens if self.starts_word(windows, index))
        word_ends = (
            index for index in later_tokens if index + 1 == token_count or self.starts_word(windows, index + 1)
        )
        return next(word_starts, first), next(word_ends, last)


def count_words(tokenizer: Any, text: str) -> int:
    """Returns into how many words a fast tokenizer splits the text."""
    return len(set(tokenizer(text, add_special_tokens=False).word_ids()))


def splits_at_punctuation(tokenizer: Any) -> bool:
    return count_words(tokenizer, "a,b") > 1


def _is_word_character(character: str) -> bool:
    # The soft hyphen stands inside words, and so do the two joiners of Persian and of Indic scripts.
    return unicodedata.category(character)[0] in "LMN" or character in "\u00ad\u200c\u200d"
