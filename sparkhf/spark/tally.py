"""What a job's tasks report back to the driver."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pyspark import AccumulatorParam

if TYPE_CHECKING:
    from sparkhf.engine.plan import Plan


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    # Sets, because nodes with different hardware may choose differently.
    backends: set[str] = field(default_factory=set)
    precisions: set[str] = field(default_factory=set)
    quicker: set[str] = field(default_factory=set)
    warnings: set[str] = field(default_factory=set)

    def note(self, plan: Plan) -> None:
        self.backends.add(plan.backend)
        self.precisions.add(plan.precision)
        self.quicker.update([plan.quicker] if plan.quicker else [])
        self.warnings.update(plan.warnings)


class TallyParam(AccumulatorParam[Tally]):
    def zero(self, value: Tally) -> Tally:
        return Tally()

    def addInPlace(self, value1: Tally, value2: Tally) -> Tally:
        return Tally(
            value1.counts + value2.counts,
            value1.backends | value2.backends,
            value1.precisions | value2.precisions,
            value1.quicker | value2.quicker,
            value1.warnings | value2.warnings,
        )
