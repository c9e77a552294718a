"""Says whether two results for one row are the same answer, and how far apart they are. The tasks may differ."""

import json
from collections.abc import Mapping
from difflib import SequenceMatcher
from typing import Any

from sparkhf.tasks.base import Result

# These fields say how an answer came about, and are no part of it.
INCIDENTAL_FIELDS = ("truncated", "error", "input_tokens", "output_tokens", "finish_reason", "scores", "box")
# Matching two texts takes quadratic time, so only this many of their words count for the distance.
COMPARED_WORDS = 500


def label_field(is_choice: bool) -> str:
    """Returns the field with a result's one label. `is_choice` says that the model was held to "choices"."""
    return "text" if is_choice else "label"


def compare_labels(first: Result, second: Result, are_choices: tuple[bool, bool]) -> tuple[bool, float]:
    """Compares two classifiers' labels, in any letter case. The distance is that of their scores, if any."""
    results = (first, second)
    is_multi_label = all("labels" in result for result in results)
    first_labels, second_labels = (
        {label.casefold() for label in (result["labels"] if is_multi_label else [result[label_field(is_choice)]])}
        for result, is_choice in zip(results, are_choices, strict=True)
    )
    agrees = first_labels == second_labels
    first_scores, second_scores = (
        {label.casefold(): score for label, score in (result.get("scores") or {}).items()} for result in results
    )
    if not (first_scores and second_scores):
        return agrees, float(not agrees)
    gaps = (abs(first_scores.get(label, 0) - second_scores.get(label, 0)) for label in first_scores | second_scores)
    return agrees, max(gaps)


def compare_answers(first: Result, second: Result) -> tuple[bool, float]:
    """Compares the fields that both results have, without their scores. The distance is the share that differs."""
    names = [name for name in first if name in second]
    first_answer, second_answer = (
        _without_scores({name: result[name] for name in names}) for result in (first, second)
    )
    if first_answer == second_answer:
        return True, 0.0
    matcher = SequenceMatcher(None, _to_parts(first_answer), _to_parts(second_answer), autojunk=False)
    return False, 1 - matcher.ratio()


def _without_scores(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {
            name: _without_scores(entry)
            for name, entry in value.items()
            if name not in INCIDENTAL_FIELDS and not isinstance(entry, float)
        }
    return list(map(_without_scores, value)) if isinstance(value, list) else value


def _to_parts(answer: Mapping[str, Any]) -> list[str]:
    """Returns the words of an answer's text or, if it has none, its entities, objects or other items."""
    text = answer.get("text", answer.get("answer"))
    if isinstance(text, str):
        return text.split()[:COMPARED_WORDS]
    items = [item for value in answer.values() for item in (value if isinstance(value, list) else [value])]
    return [json.dumps(item, sort_keys=True, default=str) for item in items[:COMPARED_WORDS]]
