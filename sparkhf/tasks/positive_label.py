"""The positive label of a classifier, and the threshold on its probability by which a two-label model may decide."""

from collections.abc import Sequence
from dataclasses import dataclass

from sparkhf.errors import UsageError, did_you_mean, quote_names

# Training writes these entries into the model's config.
POSITIVE_LABEL_ENTRY = "sparkhf_positive_label"
THRESHOLD_ENTRY = "sparkhf_threshold"


def find_positive_label(labels: Sequence[str], asked: str | None) -> str | None:
    """Returns the label that was asked for, in the model's letter case. By default it is the second of two labels."""
    if asked is None:
        return labels[1] if len(labels) == 2 else None
    if asked in labels:
        return asked
    for label in labels:
        if label.casefold() == asked.casefold():
            return label
    raise UsageError(
        f'"positive_label" is "{asked}", which is not a label.{did_you_mean(asked, labels)} The labels are '
        f"{quote_names(labels)}."
    )


@dataclass(frozen=True)
class Threshold:
    """A row gets the `positive` label if that label's probability is at least `value`, and else the `negative` one."""

    value: float
    positive: str
    negative: str

    @classmethod
    def between(cls, labels: Sequence[str], value: float, positive_label: str | None) -> "Threshold":
        """Returns the threshold for a model with these labels. Raises UsageError unless they are two."""
        if len(set(labels)) != 2 or len(labels) != 2:
            raise UsageError(
                f'"threshold" applies only to two-label and multi-label models, and this one has {len(labels)} '
                f"label(s) and gives one a row."
            )
        positive = str(find_positive_label(labels, positive_label))
        (negative,) = set(labels) - {positive}
        return cls(value, positive, negative)

    def rank(self, positive_probability: float) -> list[str]:
        """Returns both labels, with the one that the row gets first."""
        if positive_probability >= self.value:
            return [self.positive, self.negative]
        return [self.negative, self.positive]


def read_threshold(labels: Sequence[str], value: float | None, positive_label: str | None) -> Threshold | None:
    """Returns what the options "threshold" and "positive_label" mean for a model that gives one label a row."""
    if value is not None:
        return Threshold.between(labels, value, positive_label)
    if positive_label is not None:
        raise UsageError('In scoring, "positive_label" applies only with "threshold".')
    return None
