"""What a job's workers report back to the driver."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from sparkhf.errors import UsageError
from sparkhf.tasks.base import Result


@dataclass
class WorkerMetrics:
    counts: Counter[str] = field(default_factory=Counter)
    # Sets, because nodes with different hardware may choose differently.
    backends: set[str] = field(default_factory=set)
    precisions: set[str] = field(default_factory=set)
    devices: set[str] = field(default_factory=set)
    faster_precision: set[str] = field(default_factory=set)
    warnings: set[str] = field(default_factory=set)

    def __add__(self, other: WorkerMetrics) -> WorkerMetrics:
        sets = {one.name: getattr(self, one.name) | getattr(other, one.name) for one in fields(self)[1:]}
        return WorkerMetrics(self.counts + other.counts, **sets)

    def as_json(self) -> list[Any]:
        return [self.counts, *(sorted(getattr(self, one.name)) for one in fields(self)[1:])]

    @staticmethod
    def from_json(stored: list[Any]) -> WorkerMetrics:
        return WorkerMetrics(Counter(stored[0]), *map(set, stored[1:]))


def count_results(results: Sequence[Result], counts: Counter[str], fail_on_error: bool) -> None:
    errors = [result["error"] for result in results if "error" in result]
    if errors and fail_on_error:
        raise UsageError(f'A row cannot be scored, and "on_error" is "fail". {errors[0]}')
    truncated = sum(result.get("truncated", False) for result in results)
    counts.update(Counter(rows=len(results), errors=len(errors), truncated=truncated))
