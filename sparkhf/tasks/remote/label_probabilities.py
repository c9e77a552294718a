"""Works out each label's probability from the log-probabilities that a server gives with its reply.

A server lists only the likeliest few tokens at each place of the reply that it wrote. Each of them that begins a label
counts for that label. Where the reply's own token begins several, the next place tells them apart. Texts are compared
as bytes in lower case, since a token may hold part of a character.
"""

import math
from collections.abc import Sequence

import numpy as np

from sparkhf.tasks.remote.base import Json

# A reply may put these before the label.
DECORATION = b" \t\r\n\"'`*"
# These words start a sentence far more often than they start a label such as "Art", "Invoice" or "Theater".
SENTENCE_STARTS = {b"a", b"an", b"as", b"i", b"in", b"it", b"the", b"to"}


def places_from(places: Sequence[Json], answer: str, position: int) -> Sequence[Json]:
    """Returns the places from that of the token which holds a character of the answer, or none if they lack it."""
    tokens = list(map(_to_bytes, places))
    # Some servers list the tokens of the model's reasoning first.
    start = b"".join(tokens).rfind(answer[position:].strip().encode())
    ends = np.cumsum(list(map(len, tokens)))
    return places[int(np.searchsorted(ends, start, side="right")) :] if start >= 0 else []


def label_probabilities(labels: Sequence[str], places: Sequence[Json]) -> np.ndarray | None:
    """Returns a probability for each label, which sum to 1; or None if the tokens do not tell which is the likeliest.

    `places` are entries of the "content" of a reply's "logprobs", from where the label starts.
    """
    spellings = [label.encode().lower().strip(DECORATION) for label in labels]
    weights = _weigh(spellings, list(places), written=b"")
    if not weights.any() or (weights == weights.max()).sum() > 1:
        return None
    return weights / weights.sum()


def _weigh(spellings: list[bytes], places: list[Json], written: bytes) -> np.ndarray:
    """Returns how probability is shared among the labels once the reply has `written` that. It sums to 1 or to 0."""
    weights = np.zeros(len(spellings))
    if not places:
        return weights
    place, *later_places = places
    own_token = _to_bytes(place)
    # The reply's own token may be missing among the likeliest, or stand there beside another with the same bytes.
    entries = place.get("top_logprobs") or []
    if own_token not in map(_to_bytes, entries):
        entries = [*entries, place]
    for entry in entries:
        token = _to_bytes(entry)
        text = (written + token).lower().lstrip(DECORATION)
        # An end token has no bytes, and shows that what was written is whole.
        matches = _find_matches(spellings, text if token else text + b"\n")
        is_decided = matches.sum() == 1 and text not in SENTENCE_STARTS
        if token and token == own_token and not is_decided and (matches.any() or not text):
            shares = _weigh(spellings, later_places, written + token)
            if not later_places:
                shares = _find_matches(spellings, text + b"\n")
        elif text in SENTENCE_STARTS and text not in spellings:
            continue
        else:
            shares = matches / max(matches.sum(), 1)
        weights += math.exp(entry["logprob"]) * shares
    return weights / weights.sum() if weights.any() else weights


def _find_matches(spellings: list[bytes], text: bytes) -> np.ndarray:
    """Returns 1 for each label that the text begins or, if there is none, for the longest that it holds whole."""
    matches = np.array([bool(text) and spelling.startswith(text) for spelling in spellings], float)
    whole = [each for each in spellings if text.startswith(each) and not text[len(each) :][:1].isalnum()]
    if whole and not matches.any():
        matches[spellings.index(max(whole, key=len))] = 1
    return matches


def _to_bytes(entry: Json) -> bytes:
    return entry["token"].encode() if entry.get("bytes") is None else bytes(entry["bytes"])
