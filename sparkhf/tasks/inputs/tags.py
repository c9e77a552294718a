"""Reads entity tags in the BIO, BIOES and BILOU schemes, and joins tagged tokens into entities."""

from collections.abc import Sequence

OUTSIDE = "O"


def parse_tag(tag: str) -> tuple[str, str]:
    """Its place in an entity, as one of BIES or O, and the entity's label. A bare label counts as inside."""
    if tag[1:2] == "-" and tag[0] in "BIESLU":
        return {"L": "E", "U": "S"}.get(tag[0], tag[0]), tag[2:]
    return (OUTSIDE, "") if tag == OUTSIDE else ("I", tag)


def entity_spans(tags: Sequence[str]) -> list[tuple[int, int, str]]:
    """The first and last place of each entity, and its label."""
    found: list[tuple[int, int, str]] = []
    open_label = None
    for place, (position, label) in enumerate(map(parse_tag, tags)):
        if position in "IE" and label == open_label:
            found[-1] = (found[-1][0], place, label)
        elif position != OUTSIDE:
            found.append((place, place, label))
        open_label = label if position in "BI" else None
    return found
