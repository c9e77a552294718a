"""The counts, choices and warnings that a job's workers report back to the driver."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from sparkhf.errors import UsageError
from sparkhf.tasks.base import Result


@dataclass
class WorkerMetrics:
    """What a worker has scored, and how it ran the model. The metrics of several workers add up with `+`.

    All fields but the first are sets, because nodes with different hardware may choose differently.

    Attributes:
        counts: The numbers of "rows", of "errors" among them, of inputs that were "scored" and
            that were "rescored" in fp32, the "input_tokens" and generated "output_tokens", and the "microseconds".
        backends: The backends that ran the model.
        precisions: The precisions that it ran in.
        devices: The names of the GPUs that it ran on, or "cpu".
        faster_precision: The lower precisions that would be faster on those devices, as a tip for the user.
        warnings: Messages for the user.
        failures: The errors for which tasks have stopped sending rows to a server, each as "ErrorClass: message".
    """

    counts: Counter[str] = field(default_factory=Counter)
    backends: set[str] = field(default_factory=set)
    precisions: set[str] = field(default_factory=set)
    devices: set[str] = field(default_factory=set)
    faster_precision: set[str] = field(default_factory=set)
    warnings: set[str] = field(default_factory=set)
    failures: set[str] = field(default_factory=set)

    def __add__(self, other: WorkerMetrics) -> WorkerMetrics:
        unions = {name: getattr(self, name) | getattr(other, name) for name in self._names_of_sets()}
        return WorkerMetrics(self.counts + other.counts, **unions)

    def as_json(self) -> list[Any]:
        """Returns the fields in order, in a form that `json.dumps` can write and `from_json` can read."""
        sorted_sets = [sorted(getattr(self, name)) for name in self._names_of_sets()]
        return [self.counts, *sorted_sets]

    @staticmethod
    def from_json(stored: list[Any]) -> WorkerMetrics:
        """Returns the metrics for which `as_json` gave this list."""
        counts, *sorted_sets = stored
        return WorkerMetrics(Counter(counts), *map(set, sorted_sets))

    def _names_of_sets(self) -> list[str]:
        return [each.name for each in fields(self) if each.name != "counts"]


def count_results(results: Sequence[Result], counts: Counter[str], fail_on_error: bool) -> None:
    """Adds the numbers of "rows" and "errors" among the results, and their "output_tokens", to `counts`.

    Raises UsageError instead if `fail_on_error` is true and a result has an error.
    """
    errors = [result["error"] for result in results if "error" in result]
    if errors and fail_on_error:
        raise UsageError(f'A row cannot be scored, and "on_error" is "fail". {errors[0]}')
    output_tokens = sum(result.get("output_tokens") or 0 for result in results if "finish_reason" in result)
    counts.update(Counter(rows=len(results), errors=len(errors), output_tokens=output_tokens))
