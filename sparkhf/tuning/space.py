"""The setting "search": the values that each setting may take."""

import math
import random
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from pydantic import ValidationError

from sparkhf.errors import UsageError, did_you_mean, quote_names
from sparkhf.settings.base import Settings, parse_settings
from sparkhf.settings.training import LoopSettings, TuneSettings

# Trials are compared by one metric, and share the tokenized rows and the starting model.
SEARCHABLE = [name for name in LoopSettings.model_fields if name != "metric"]
WHOLE_NUMBERS = [name for name in SEARCHABLE if LoopSettings.model_fields[name].annotation in (int, int | None)]
USUAL_TRIALS = 10
MOST_TRIALS = 1000


class Range(Settings):
    low: float
    high: float
    log: bool = False


class SearchSpace:
    """A trial's `point` has, for each setting, a number from its range or a place in its list."""

    def __init__(self, job: TuneSettings) -> None:
        self.seed = job.seed
        self.axes = {name.replace("-", "_"): values for name, values in job.search.items()}
        if not self.axes:
            raise UsageError('"search" names no setting. Give one, as in "{learning_rate: [2e-5, 5e-5]}".')
        self.axes = {name: _axis(name, values) for name, values in self.axes.items()}
        self.is_grid = all(isinstance(axis, list) for axis in self.axes.values())
        self.size = math.prod(map(len, self.axes.values())) if self.is_grid else math.inf
        self.trials = int(min(job.trials or (self.size if self.is_grid else USUAL_TRIALS), self.size))
        if self.trials > MOST_TRIALS:
            raise UsageError(f'The search has {self.trials:,} trials, and at most {MOST_TRIALS:,} run. Set "trials".')

    def corners(self) -> Iterator[dict[str, Any]]:
        """Settings to check before any trial runs: every listed value, and the ends of every range."""
        ends = {name: axis if isinstance(axis, list) else [axis.low, axis.high] for name, axis in self.axes.items()}
        if math.prod(map(len, ends.values())) <= MOST_TRIALS:
            yield from (dict(zip(ends, values, strict=True)) for values in product(*ends.values()))
        else:
            for place in range(max(map(len, ends.values()))):
                yield {name: values[place % len(values)] for name, values in ends.items()}

    def grid(self) -> list[dict[str, int]]:
        """In the order given, unless only a sample of the grid is run."""
        numbers = range(int(self.size))
        points = []
        for number in numbers if self.trials == self.size else random.Random(self.seed).sample(numbers, self.trials):
            point = {}
            for name, axis in reversed(self.axes.items()):
                number, point[name] = divmod(number, len(axis))
            points.append(point)
        return points

    def distributions(self) -> dict[str, Any]:
        from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

        def of(name: str, axis: Any) -> Any:
            if isinstance(axis, list):
                return CategoricalDistribution(range(len(axis)))
            if name in WHOLE_NUMBERS:
                return IntDistribution(int(axis.low), int(axis.high), axis.log)
            return FloatDistribution(axis.low, axis.high, axis.log)

        return {name: of(name, axis) for name, axis in self.axes.items()}

    def settings_at(self, point: Mapping[str, Any]) -> dict[str, Any]:
        return {name: axis[point[name]] if isinstance(axis, list) else point[name] for name, axis in self.axes.items()}

    def facts(self) -> Any:
        """What makes two searches one. More `trials` only carry it further, unless they are a sample of a grid."""
        axes = {name: axis if isinstance(axis, list) else axis.model_dump() for name, axis in self.axes.items()}
        return [list(axes.items()), self.is_grid and self.trials]


def _axis(name: str, values: Any) -> Any:
    if name not in SEARCHABLE:
        hint = (
            ""
            if name in TuneSettings.model_fields
            else did_you_mean({"lr": "learning_rate"}.get(name, name), SEARCHABLE)
        )
        raise UsageError(f'"search" cannot vary "{name}".{hint} It can vary {quote_names(SEARCHABLE, 30)}.')

    def checked(value: Any) -> Any:
        return getattr(parse_settings(LoopSettings, {name: value}), name)

    if isinstance(values, list) and values:
        listed = list(map(checked, values))
        return [value for place, value in enumerate(listed) if value not in listed[:place]]
    try:
        span = Range.model_validate(values)
    except ValidationError:
        raise UsageError(
            f'In "search", "{name}" needs a list of values, or a range such as {{low: 1e-5, high: 1e-3, log: true}}.'
        ) from None
    if any(isinstance(checked(end), bool) for end in (span.low, span.high)):
        raise UsageError(f'In "search", "{name}" needs a list of values: [false, true].')
    if span.low >= span.high:
        raise UsageError(f'In "search", the range of "{name}" needs low below high.')
    if span.log and span.low <= 0:
        raise UsageError(f'In "search", the range of "{name}" must start, with log, above 0.')
    return span
