"""What the compare job returns."""

from dataclasses import dataclass, field

from pyspark.sql import DataFrame

from sparkhf.tasks.objectives.metrics import Metrics
from sparkhf.tasks.objectives.uncertainty import Interval


@dataclass(frozen=True)
class CompareSummary:
    """The result of `sparkhf.compare`. A dict with a value for each model has the keys "model" and "candidate".

    Attributes:
        agreement: How far the two agree, up to 1: the share of rows with the same answer; for embedders, the share of a
            row's 10 nearest neighbours that both find; for scores alone, Spearman's correlation.
        interval: The 95% confidence interval of `agreement`, or None if the rows are too few to give one.
        agreement_of: Which of those three it is: "answers", "neighbours" or "scores".
        transitions: For each label that "model" gives, how many of those rows get each label from the candidate.
        differences: The rows that differ, those that differ most first. It is None on the command line.
        rows: The rows that both have scored, which `agreement` is of.
        models: The name of each model.
        errors: The rows that each could not score.
        rows_per_second: The speed of each, without the time to load it.
        precisions: The precision that each ran in, such as "int8" for "fast", or "own" for a server's.
        speedup: The candidate's speed over that of "model".
        seconds: The time of the whole job.
        warnings: The warnings that were logged.
        metrics: With labels, all metrics of each.
        metric: With labels, the metric that is tested.
        positive_label: The class that "f1" and the like are about, if there is one.
        difference: That metric for the candidate, minus that for "model".
        difference_interval: The 95% confidence interval of `difference`.
        p_value: How often chance alone would give so large a difference, in either direction.
        is_significant: Whether `p_value` is below 0.05, so that the difference is more than chance.
    """

    agreement: float | None
    interval: Interval | None
    agreement_of: str
    transitions: dict[str, dict[str, int]]
    differences: DataFrame | None = field(repr=False)
    rows: int
    models: dict[str, str]
    errors: dict[str, int]
    rows_per_second: dict[str, float]
    precisions: dict[str, str]
    speedup: float
    seconds: float
    warnings: list[str]
    metrics: dict[str, Metrics] = field(default_factory=dict)
    metric: str | None = None
    positive_label: str | None = None
    difference: float | None = None
    difference_interval: Interval | None = None
    p_value: float | None = None
    is_significant: bool | None = None
