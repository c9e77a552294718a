"""Tiny models for the text tasks, and comparisons of their results with those of transformers' pipelines."""

import pytest

TAGS = dict(enumerate(["B-PER", "I-PER", "B-LOC", "I-LOC", "O"]))


NLI = dict(enumerate(["contradiction", "neutral", "entailment"]))


def tagger(tiny, architecture="bert"):
    """Returns the folder of a tiny token classification model."""
    return tiny.make(architecture, "AutoModelForTokenClassification", num_labels=5, id2label=TAGS)


def reader(tiny, architecture="bert"):
    """Returns the folder of a tiny question answering model."""
    return tiny.make(architecture, "AutoModelForQuestionAnswering", num_labels=2)


def assert_same_entities(results, expected):
    assert any(expected)
    for result, theirs in zip(results, expected, strict=True):
        found = result["entities"]
        assert [(e["label"], e["start"], e["end"]) for e in found] == [
            (e.get("entity_group") or e["entity"], e["start"], e["end"]) for e in theirs
        ]
        assert [e["score"] for e in found] == pytest.approx([e["score"] for e in theirs], abs=1e-4)


def assert_same_candidates(results, expected):
    for result, theirs in zip(results, expected, strict=True):
        assert [one["token"] for one in result["candidates"]] == [one["token_str"] for one in theirs]
        assert [one["score"] for one in result["candidates"]] == pytest.approx([t["score"] for t in theirs], abs=1e-4)
