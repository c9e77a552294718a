"""Redaction replaces just the spans that transformers' pipeline finds, and never passes a text on unread."""

import re

import pytest
from transformers import pipeline

from sparkhf import UsageError, cli
from tests.helpers.reference import open_scorer, singles, spec_of
from tests.helpers.text_tasks import tagger

TEXTS = ["the film was good", "i hated it , but this plot is great", "a dull film !", "", "x"]


def replace_spans(text, entities):
    for entity in reversed(entities):
        text = f"{text[: entity['start']]}[{entity['entity_group']}]{text[entity['end'] :]}"
    return text


@pytest.mark.parametrize(("redact", "labels"), [(True, {"PER", "LOC"}), (["per"], {"PER"}), ("LOC", {"LOC"})])
def test_spans_of_the_pipeline_are_replaced(tiny, redact, labels):
    plain = pipeline("ner", str(tagger(tiny)), aggregation_strategy="first", device="cpu")
    expected = [replace_spans(text, [e for e in plain(text) if e["entity_group"] in labels]) for text in TEXTS]
    assert expected != TEXTS
    assert [row["redacted"] for row in open_scorer(tagger(tiny), redact=redact).score(singles(TEXTS))] == expected


@pytest.mark.parametrize("aggregation", ["first", "simple", "none"])
def test_long_text_is_redacted_to_its_end_and_a_failed_row_has_no_text(tiny, aggregation):
    text = "the film was good , but i hated it . " * 200
    scorer = open_scorer(tagger(tiny), redact=True, aggregation=aggregation)
    long, failed, null = scorer.score([(text,), (b"\xff the film",), (None,)])
    covered = {index for entity in long["entities"] for index in range(entity["start"], entity["end"])}
    uncovered = "".join(character for index, character in enumerate(text) if index not in covered)
    assert max(covered) > len(text) - 40 and not long["truncated"]
    assert re.sub(r"\[(PER|LOC)\]", "", long["redacted"]) == uncovered
    assert (set(failed), null) == ({"error"}, {})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"redact": ["PERSON"]}, 'names "PERSON", which the model does not find. Its labels are "LOC", "PER"'),
        ({"redact": []}, "names no label"),
        ({"redact": True, "long_text": "truncate"}, "reads the whole text"),
    ],
)
def test_setting_that_would_leave_entities_in_is_refused(tiny, settings, message):
    with pytest.raises(UsageError, match=message):
        spec_of(tagger(tiny), **settings)


@pytest.mark.parametrize(
    ("flags", "meant"), [([], True), (["true"], True), (["False"], None), (["PER", "--redact", "LOC"], ["PER", "LOC"])]
)
def test_flag_takes_labels_or_nothing(tiny, flags, meant):
    _, given = cli._parse(["infer", "--redact", *flags])
    assert spec_of(tagger(tiny), **given).fingerprint == spec_of(tagger(tiny), redact=meant).fingerprint
