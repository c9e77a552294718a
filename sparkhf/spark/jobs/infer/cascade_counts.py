"""What a run has measured of a cascade, and the warning if that is below the cascade's promise."""

from dataclasses import astuple, dataclass
from typing import Any

# A run warns if a cascade that just keeps its promise would do as badly in fewer than this share of audits.
SIGNIFICANCE = 0.01


@dataclass(frozen=True)
class CascadeCounts:
    """The rows to which a cascade has given a new result. A model that is no cascade has none.

    Attributes:
        rows: Their number.
        student_rows: Those that the student has answered.
        audited: Those of the student's that the teacher has labelled too.
        disagreeing: Those of the audited to which the teacher gives another label.
    """

    rows: int = 0
    student_rows: int = 0
    audited: int = 0
    disagreeing: int = 0

    def __add__(self, other: "CascadeCounts") -> "CascadeCounts":
        return CascadeCounts(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def agreement(self) -> float | None:
        """The estimated share of all rows that have the teacher's label. The teacher's own rows all have it."""
        return 1 - self.student_rows / self.rows * self.disagreeing / self.audited if self.audited else None

    def as_fields(self) -> dict[str, Any]:
        """Returns the fields that a summary and the history have for it."""
        student_share = self.student_rows / self.rows if self.rows else None
        return {"student_share": student_share, "audited": self.audited, "audit_agreement": self.agreement}

    def drift_warnings(self, name: str, promised: float) -> list[str]:
        """Returns a warning if an exact binomial test finds the agreement to be below the `promised` one."""
        from scipy.stats import binom

        if self.agreement is None or self.agreement >= promised:
            return []
        allowed_rate = (1 - promised) * self.rows / self.student_rows
        if binom.sf(self.disagreeing - 1, self.audited, allowed_rate) >= SIGNIFICANCE:
            return []
        return [
            f'In "{name}", the cascade agrees with its teacher on about {self.agreement:.1%} of the new rows, and '
            f"promises {100 * promised:g}%: {self.disagreeing:,} of {self.audited:,} audited rows differ. These rows "
            "are unlike those that it was calibrated on. Run distill on recent rows."
        ]


def describe_cascade(student_share: float, audited: int, audit_agreement: float | None) -> str:
    """Returns a sentence or two on the fields of `CascadeCounts.as_fields`."""
    share = f"The student has answered {student_share:.1%} of the new rows."
    if audit_agreement is None:
        return share
    return f"{share} By {audited:,} audited row(s), the cascade agrees with its teacher on {audit_agreement:.1%}."
