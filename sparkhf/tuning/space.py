"""Parses the setting "search" into a search space: the values that each searched setting may take."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from pydantic import ValidationError

from sparkhf.errors import UsageError, did_you_mean, quote_names
from sparkhf.settings.base import Settings, parse_settings
from sparkhf.settings.training import LoopSettings, TuneSettings

# No other setting can vary, because trials are compared by one metric, and share the tokenized rows and the starting
# model.
SEARCHABLE_SETTINGS = [name for name in LoopSettings.model_fields if name != "metric"]
INTEGER_SETTINGS = [
    name for name in SEARCHABLE_SETTINGS if LoopSettings.model_fields[name].annotation in (int, int | None)
]
# This default applies to a search with a range. A grid is run whole by default.
DEFAULT_TRIALS = 10
MAX_TRIALS = 1000


class Range(Settings):
    """An interval to sample a setting from. With `log`, it is sampled on a logarithmic scale."""

    low: float
    high: float
    log: bool = False


class SearchSpace:
    """The settings that a hyperparameter search varies, and the values that each may take.

    A *point* of the space has an entry for each of those settings: a number from its range, or an index into its list.

    Attributes:
        axes: The list of values, or the Range, of each searched setting.
        is_grid: Whether every axis is a list.
        size: The number of points in the space, which is infinite unless it is a grid.
        trial_count: The number of trials to run.
    """

    def __init__(self, settings: TuneSettings) -> None:
        self.seed = settings.seed
        given_axes = {name.replace("-", "_"): values for name, values in settings.search.items()}
        if not given_axes:
            raise UsageError('"search" names no setting. Give one, as in "{learning_rate: [2e-5, 5e-5]}".')
        self.axes = {name: _parse_axis(name, values) for name, values in given_axes.items()}
        self.is_grid = all(isinstance(axis, list) for axis in self.axes.values())
        self.size = math.prod(map(len, self.axes.values())) if self.is_grid else math.inf
        default_trials = self.size if self.is_grid else DEFAULT_TRIALS
        self.trial_count = int(min(settings.trials or default_trials, self.size))
        if self.trial_count > MAX_TRIALS:
            raise UsageError(
                f'The search has {self.trial_count:,} trials, and at most {MAX_TRIALS:,} run. Set "trials".'
            )

    def settings_to_check(self) -> Iterator[dict[str, Any]]:
        """Yields settings to validate before any trial runs. They cover every listed value and both ends of each range.

        All combinations of those values are yielded, unless they are too many.
        """
        values_by_name = {
            name: axis if isinstance(axis, list) else [axis.low, axis.high] for name, axis in self.axes.items()
        }
        value_counts = [len(values) for values in values_by_name.values()]
        if math.prod(value_counts) <= MAX_TRIALS:
            for combination in product(*values_by_name.values()):
                yield dict(zip(values_by_name, combination, strict=True))
        else:
            for index in range(max(value_counts)):
                yield {name: values[index % len(values)] for name, values in values_by_name.items()}

    def grid(self) -> list[dict[str, int]]:
        """Returns the points of a grid to try: all in the order given, or a random sample if trials are fewer."""
        indices: Sequence[int] = range(int(self.size))
        if self.trial_count != self.size:
            indices = random.Random(self.seed).sample(indices, self.trial_count)
        return [self._grid_point(index) for index in indices]

    def _grid_point(self, index: int) -> dict[str, int]:
        """Returns the point at an index of the whole grid, in which the last setting varies fastest."""
        point = {}
        for name, axis in reversed(self.axes.items()):
            point[name] = index % len(axis)
            index //= len(axis)
        return point

    def distributions(self) -> dict[str, Any]:
        """Returns the Optuna distribution that each entry of a point is sampled from."""
        return {name: _build_distribution(name, axis) for name, axis in self.axes.items()}

    def settings_at(self, point: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the value of each searched setting at a point."""
        return {name: axis[point[name]] if isinstance(axis, list) else point[name] for name, axis in self.axes.items()}

    def run_key_facts(self) -> Any:
        """Returns what the space adds to the run key. A search resumes an earlier search that has the same key.

        The number of trials counts only for a grid, whose sample depends on it. Otherwise, more trials just carry the
        same search further.
        """
        axes = {name: axis if isinstance(axis, list) else axis.model_dump() for name, axis in self.axes.items()}
        grid_trials = self.trial_count if self.is_grid else False
        return [list(axes.items()), grid_trials]


def _build_distribution(name: str, axis: list[Any] | Range) -> Any:
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    if isinstance(axis, list):
        return CategoricalDistribution(range(len(axis)))
    if name in INTEGER_SETTINGS:
        return IntDistribution(int(axis.low), int(axis.high), log=axis.log)
    return FloatDistribution(axis.low, axis.high, log=axis.log)


def _parse_axis(name: str, values: Any) -> Any:
    """Returns one entry of "search" as a list of distinct valid values, or as a Range."""
    _check_searchable(name)
    if isinstance(values, list) and values:
        parsed = [_parse_value(name, value) for value in values]
        # A value may be a dict, so a set cannot remove the duplicates.
        return [value for index, value in enumerate(parsed) if value not in parsed[:index]]
    return _parse_range(name, values)


def _check_searchable(name: str) -> None:
    """Raises UsageError unless a search can vary the setting."""
    if name in SEARCHABLE_SETTINGS:
        return
    hint = ""
    if name not in TuneSettings.model_fields:
        full_name = "learning_rate" if name == "lr" else name
        hint = did_you_mean(full_name, SEARCHABLE_SETTINGS)
    raise UsageError(f'"search" cannot vary "{name}".{hint} It can vary {quote_names(SEARCHABLE_SETTINGS, 30)}.')


def _parse_value(name: str, value: Any) -> Any:
    """Returns the value in the setting's type. Raises UsageError if the setting cannot take it."""
    return getattr(parse_settings(LoopSettings, {name: value}), name)


def _parse_range(name: str, given: Any) -> Range:
    """Returns the range that the user gave for a setting. Raises UsageError unless it can be sampled from."""
    try:
        value_range = Range.model_validate(given)
    except ValidationError:
        raise UsageError(
            f'In "search", "{name}" needs a list of values, or a range such as {{low: 1e-5, high: 1e-3, log: true}}.'
        ) from None
    if any(isinstance(_parse_value(name, end), bool) for end in (value_range.low, value_range.high)):
        raise UsageError(f'In "search", "{name}" needs a list of values: [false, true].')
    if value_range.low >= value_range.high:
        raise UsageError(f'In "search", the range of "{name}" needs low below high.')
    if value_range.log and value_range.low <= 0:
        raise UsageError(f'In "search", the range of "{name}" must start, with log, above 0.')
    return value_range
