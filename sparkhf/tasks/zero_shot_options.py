"""The options of zero-shot-classification, which are the same for every kind of model."""

from dataclasses import dataclass
from typing import Any

from sparkhf.tasks.base import option
from sparkhf.tasks.classifier import LabelOptions
from sparkhf.tasks.shared_descriptions import GENERATION_DESCRIPTION, SYSTEM_DESCRIPTION, TEMPLATE_ARGUMENTS_DESCRIPTION
from sparkhf.tasks.text_task import TextOptions

MAX_LABELS = 10_000
DEFAULT_TEMPLATE = "This example is {}."


@dataclass(frozen=True)
class ZeroShotOptions(TextOptions, LabelOptions):
    """The options of zero-shot-classification."""

    labels: list[str] | None = option(
        "for zero-shot-classification: the labels to choose from or, in Python and YAML, a mapping of them to "
        "descriptions",
        min_length=1,
        max_length=MAX_LABELS,
    )
    multi_label: bool | None = option(
        "for zero-shot-classification: score each label independently, so that a text can have several or none"
    )
    hypothesis_template: str | None = option(
        f'for zero-shot-classification: a sentence with {{}} where the label goes; by default "{DEFAULT_TEMPLATE}"'
    )
    label_descriptions: dict[str, Any] | None = option(
        'for zero-shot-classification: what some or all of the labels mean, as in "{billing: charges and refunds}"'
    )
    system: str | None = option(SYSTEM_DESCRIPTION)
    chat_template_kwargs: dict[str, Any] | None = option(TEMPLATE_ARGUMENTS_DESCRIPTION)
    generation: dict[str, Any] | None = option(GENERATION_DESCRIPTION)
