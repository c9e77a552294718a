"""Matches the classes of a table with the labels of a model, which may spell or number them differently."""

from collections.abc import Mapping, Sequence

from sparkhf.errors import UsageError, quote_names
from sparkhf.spark.labels.readers.base import Labels

# For each class of the table, the model's label, or None if it has no such label.
Matches = Mapping[str, str | None]


def match_labels(
    labels: Labels, present: Sequence[str], model_labels: Sequence[str], positive_label: str | None = None
) -> dict[str, str]:
    """Returns the model's label for each class that is `present`: by name, in any letter case, or else by number.

    A class that the model lacks keeps its own name. If only the order can decide, true stands for `positive_label`.
    """
    if labels.names == ["false", "true"] and len(model_labels) == 2:
        model_labels = sorted(model_labels, key=lambda label: label == positive_label)
    by_folded_name = {name.casefold(): name for name in model_labels}
    by_name = {name: name if name in model_labels else by_folded_name.get(name.casefold()) for name in present}
    candidates: list[Matches] = [by_name]
    if all(name in labels.numbers for name in present):
        numbers = {name: labels.numbers[name] for name in present}
        candidates.append({name: by_folded_name.get(str(number)) for name, number in numbers.items()})
        # Names that match in part show that the order of the model's labels is not to be trusted.
        if not any(map(_count_matches, candidates)):
            candidates.append(_match_by_position(numbers, model_labels))
    best = max(candidates, key=_count_matches)
    if present and not _count_matches(best):
        raise UsageError(
            f"The table's labels ({quote_names(present)}) are not the model's ({quote_names(model_labels)}). Rename "
            'them or, where they are numbers, give the model\'s name for each with "label_names".'
        )
    return {name: match or name for name, match in best.items()}


def describe_guess(labels: Labels, matches: Mapping[str, str]) -> str | None:
    """Returns a clause about the matches that rest on nothing but the order of the model's labels, if there are any."""
    guesses = [
        f"{name} as {match}"
        for name, match in sorted(matches.items())
        if match.casefold() != name.casefold() and match.removeprefix("LABEL_") != str(labels.numbers[name])
    ]
    return f"they are read by their order, {quote_names(guesses, 4)}" if guesses else None


def _match_by_position(numbers: Mapping[str, int], model_labels: Sequence[str]) -> Matches:
    """Takes each number for an index into the model's labels. Nothing matches unless every number is in range."""
    if all(0 <= number < len(model_labels) for number in numbers.values()):
        return {name: model_labels[number] for name, number in numbers.items()}
    return dict.fromkeys(numbers)


def _count_matches(matches: Matches) -> int:
    return sum(match is not None for match in matches.values())
