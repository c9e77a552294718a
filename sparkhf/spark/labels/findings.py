"""What measuring gives, and the form of the rows that it is computed from.

A *unit* is what a metric averages over: a row or, in retrieval, a query. A DataFrame of units has the fields of the
model's results, the label as `true`, and the two columns below.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sparkhf.tasks.objectives.curves import CurveSummary
from sparkhf.tasks.objectives.metrics import Counts, Metrics

# The text that names a row's slice. Each slice is measured by itself, and all of them in one pass.
SLICE = "_slice"
# The slice of rows that are measured as a whole.
WHOLE = ""
# A number by which units are put in a fixed order, and by which two models' units are paired.
UNIT = "_unit"


@dataclass(frozen=True)
class Findings:
    """The metrics of one slice, with its confusion matrix and its labels' curves if it has those."""

    metrics: Metrics
    confusion: Counts = field(default_factory=dict)
    curves: Mapping[str | None, CurveSummary] = field(default_factory=dict)
