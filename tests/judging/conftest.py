"""Tickets of which few are to be escalated."""

import random

import pytest

from tests.helpers.tiny import WORDS


@pytest.fixture(scope="session")
def tickets():
    """Returns rows of an id, a team, a text and a label. "hated" is a sign of the rare label, and no proof."""
    draw = random.Random(0)
    rows = []
    for number in range(400):
        is_rare = draw.random() < 0.1
        words = draw.choices(WORDS[:12], k=draw.randint(3, 8)) + ["hated"] * (
            draw.random() < (0.9 if is_rare else 0.15)
        )
        draw.shuffle(words)
        rows.append(
            (number, draw.choice(["billing", "it's", None]), " ".join(words), "escalate" if is_rare else "normal")
        )
    return rows


@pytest.fixture(scope="session")
def ticket_table(spark, tickets):
    return spark.createDataFrame(tickets, "id long, team string, text string, label string").coalesce(2)
