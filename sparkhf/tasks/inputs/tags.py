"""Reads entity tags in the BIO, BIOES and BILOU schemes, and joins tagged tokens into entities."""

from collections.abc import Sequence

OUTSIDE = "O"
# BILOU's "last" and "unit" are BIOES's "end" and "single".
BILOU_TO_BIOES = {"L": "E", "U": "S"}


def parse_tag(tag: str) -> tuple[str, str]:
    """Returns a tag's prefix, as one of B, I, O, E and S, and its entity label. "U-PER" gives ("S", "PER").

    A label without a prefix counts as inside an entity. The label of "O" is empty.
    """
    if tag[1:2] == "-" and tag[0] in "BIESLU":
        return BILOU_TO_BIOES.get(tag[0], tag[0]), tag[2:]
    if tag == OUTSIDE:
        return OUTSIDE, ""
    return "I", tag


def entity_spans(tags: Sequence[str]) -> list[tuple[int, int, str]]:
    """Returns, for each entity, the indices of its first and its last tag, and its label.

    An I or E tag that does not continue an entity with the same label starts a new one.
    """
    entities: list[tuple[int, int, str]] = []
    open_label = None  # This is the label of the entity that the next tag may continue.
    for index, (prefix, label) in enumerate(map(parse_tag, tags)):
        if prefix in "IE" and label == open_label:
            first_index = entities[-1][0]
            entities[-1] = (first_index, index, label)
        elif prefix != OUTSIDE:
            entities.append((index, index, label))
        open_label = label if prefix in "BI" else None
    return entities
