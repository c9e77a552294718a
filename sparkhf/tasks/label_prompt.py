"""The prompt that asks an instruction-tuned model for a text's label, wherever that model runs.

Stored results do not record the prompt. A change to its words needs an entry in the tasks' `corrections`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from sparkhf.errors import UsageError, did_you_mean

# These options of zero-shot-classification mean something only to one of the two kinds of model.
ENTAILMENT_OPTIONS = ("hypothesis_template", "multi_label")
PROMPT_OPTIONS = ("system", "chat_template_kwargs", "generation")


def check_labels(labels: Sequence[str] | None, descriptions: Mapping[str, Any] | None) -> list[str]:
    """Returns the labels. Raises UsageError if there are none, two are equal, or a description belongs to none."""
    if not labels:
        raise UsageError('zero-shot-classification needs "labels" to choose from.')
    if len(set(labels)) < len(labels) or not all(map(str.strip, labels)):
        raise UsageError('"labels" must all differ, and none may be blank.')
    for label, description in (descriptions or {}).items():
        if label not in labels:
            raise UsageError(f'"label_descriptions" has "{label}", which is no label.{did_you_mean(label, labels)}')
        if not (isinstance(description, str) and description.strip()):
            raise UsageError(f'The description of the label "{label}" must be text.')
    return list(labels)


def check_options_for_prompt(options: Any) -> list[str]:
    """Returns the labels in the options of zero-shot-classification, if a language model can be asked for them."""
    labels = check_labels(options.labels, options.label_descriptions)
    if len({label.strip().lower() for label in labels}) < max(len(labels), 2):
        raise UsageError('A language model needs two or more "labels", which differ in more than their letter case.')
    names = [name for name in ENTAILMENT_OPTIONS if getattr(options, name)]
    if names or options.long_text == "window":
        raise UsageError(
            f'"{names[0] if names else "long_text"}" is for a model that was trained on entailment, such as '
            "facebook/bart-large-mnli. A language model reads a text once, and chooses one label."
        )
    return labels


def texts_around(labels: Sequence[str], descriptions: Mapping[str, str] | None) -> tuple[str, str]:
    """Returns what goes before and after a row's text. The labels come first, so that all rows share that prefix."""
    described = descriptions or {}
    lines = [f"- {label}: {described[label]}" if label in described else f"- {label}" for label in labels]
    before = "\n".join(["Classify the text with one of these labels:", *lines, "", "Text: "])
    return before, "\n\nWhich label fits the text best? Answer with the label only."


def arguments_without_thinking(chat_template: Any) -> dict[str, Any]:
    """Returns the arguments that make a chat template such as Qwen 3's start the answer at once."""
    return {"enable_thinking": False} if "enable_thinking" in str(chat_template) else {}
