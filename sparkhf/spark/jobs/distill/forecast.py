"""Works out what a cascade will cost beside its teacher, from the times that this job and earlier ones measured."""

import math
from dataclasses import dataclass

from sparkhf.spark.io.output import Output

# Costs are given for this many distinct inputs.
FORECAST_ROWS = 1_000_000
# The job warns of a cascade that is expected to be less than this many times as fast as its teacher.
MIN_USEFUL_SPEEDUP = 1.2


@dataclass(frozen=True)
class RowCost:
    """What one input costs: the models' time with all task slots busy, and the teacher's tokens, in and out."""

    seconds: float
    tokens: float

    def for_forecast(self) -> dict[str, int]:
        return {"seconds": round(self.seconds * FORECAST_ROWS), "tokens": round(self.tokens * FORECAST_ROWS)}


@dataclass(frozen=True)
class Forecast:
    """The cost of an input with the teacher alone and with the cascade, and the seconds that making it takes once."""

    teacher: RowCost
    cascade: RowCost
    student_share: float
    setup_seconds: float

    @property
    def speedup(self) -> float:
        return self.teacher.seconds / self.cascade.seconds

    @property
    def costs(self) -> dict[str, dict[str, int]]:
        return {"teacher": self.teacher.for_forecast(), "cascade": self.cascade.for_forecast()}

    @property
    def break_even_rows(self) -> int | None:
        """The number of inputs from which the cascade has saved the time that it took to make, if it ever does."""
        saved_seconds = self.teacher.seconds - self.cascade.seconds
        return math.ceil(self.setup_seconds / saved_seconds) if saved_seconds > 0 else None

    @property
    def warnings(self) -> list[str]:
        if self.speedup >= MIN_USEFUL_SPEEDUP:
            return []
        is_student_slow = (1 - self.student_share) * self.teacher.seconds < self.cascade.seconds / 2
        cure = 'Most of the time is the student\'s: try a smaller "student", or more task slots.'
        if not is_student_slow:
            cure = 'Try more "rows", a lower "agreement", or a larger "student".'
        return [
            f"The cascade spares its teacher {self.student_share:.0%} of the rows, but is expected to be only "
            f"{self.speedup:.2f} times as fast. {cure}"
        ]


def measure_teacher(labels: Output) -> RowCost | None:
    """Returns the mean cost of the labels in the table, or None if its history no longer tells."""
    runs = [counts for commit in labels.commits() for counts in (commit.record or {}).get("counts", {}).values()]
    timed_runs = [counts for counts in runs if counts.get("model_seconds")]
    scored = sum(counts["scored"] for counts in timed_runs)
    if not scored:
        return None
    seconds, tokens = (sum(counts[name] for counts in timed_runs) for name in ("model_seconds", "tokens"))
    return RowCost(seconds / scored, tokens / scored)


def make_forecast(
    teacher: RowCost, student_seconds: float, student_share: float, labelled_rows: int, other_seconds: float
) -> Forecast:
    """Returns the forecast. Making the cascade takes the teacher's time for `labelled_rows`, and `other_seconds`."""
    deferred_share = 1 - student_share
    cascade = RowCost(student_seconds + deferred_share * teacher.seconds, deferred_share * teacher.tokens)
    return Forecast(teacher, cascade, student_share, setup_seconds=labelled_rows * teacher.seconds + other_seconds)
