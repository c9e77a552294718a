"""Labels' probabilities from a server's top tokens, against values worked out by hand."""

import math

import pytest

from sparkhf.tasks.remote.label_probabilities import label_probabilities
from tests.helpers.remote import ask
from tests.helpers.scripted_server import completion, scripted


def places(*tables):
    """Returns log-probabilities for a table of tokens and probabilities at each place. The first is the reply's."""
    listed = [[{"token": token, "logprob": math.log(share)} for token, share in table.items()] for table in tables]
    return [{**entries[0], "top_logprobs": entries} for entries in listed]


@pytest.mark.parametrize(
    ("labels", "tables", "expected"),
    [
        (["sports", "billing", "art"], [{"Sports": 0.3, " sports": 0.1, "Bill": 0.1, "A": 0.4}], [0.8, 0.2, 0]),
        (["yes", "no"], [{"**": 0.5, "no": 0.5}, {"Yes": 0.6, "No": 0.2}], [0.375, 0.625]),
        (["very good", "very bad", "ok"], [{"very": 0.8, "ok": 0.2}, {" bad": 0.3, " good": 0.1}], [0.2, 0.6, 0.2]),
        (["good", "good service"], [{"good": 1.0}, {".": 0.7, " service": 0.3}], [0.7, 0.3]),
        (["good", "good service", "bad"], [{"good": 0.9, "bad": 0.1}], [0.9, 0, 0.1]),
        (["theater", "film"], [{"The": 0.9, "film": 0.1}, {" text": 1.0}], [0, 1]),
        (["theater", "film"], [{"The": 0.9, "film": 0.1}, {"ater": 1.0}], [0.9, 0.1]),
        (["no", "yes"], [{"Not": 0.9, "yes": 0.05}], [0, 1]),
        (["A", "B"], [{"A": 0.6, "B": 0.2}, {"": 1.0}], [0.75, 0.25]),
        (["yes", "no"], [{"Well": 1.0}], None),
        (["very good", "very bad"], [{"Well": 0.6, "very": 0.4}], None),
        (["yes", "no"], [], None),
    ],
)
def test_tokens_count_for_the_labels_that_they_begin(labels, tables, expected):
    probabilities = label_probabilities(labels, places(*tables))
    assert probabilities is None if expected is None else list(probabilities) == pytest.approx(expected)


def test_scores_are_read_where_a_sentence_names_the_label_and_not_in_the_reasoning():
    content = places({"Bad": 1.0}, {"?": 1.0}, {"It": 0.9, "Bad": 0.001}, {" is": 1.0}, {" good": 0.6, " bad": 0.2})
    with scripted(lambda body: completion("It is good", logprobs={"content": content})) as server:
        (result,) = ask(server.url, ["a"], labels=["bad", "good"])
    assert result["scores"] == pytest.approx({"good": 0.75, "bad": 0.25}) and len(server.requests) == 1
