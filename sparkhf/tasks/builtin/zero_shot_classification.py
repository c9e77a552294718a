"""The task zero-shot-classification, which scores the user's labels with a natural language inference model.

With an instruction-tuned language model, `prompted_classification.py` performs the task instead.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparkhf.errors import UsageError, quote_names
from sparkhf.tasks.base import Prepared, Row, Task
from sparkhf.tasks.builtin.prompted_classification import PromptedClassification
from sparkhf.tasks.classifier import Classifier, read_label_names
from sparkhf.tasks.label_prompt import PROMPT_OPTIONS, check_labels
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.text import TextEncoder
from sparkhf.tasks.text_task import TextTask
from sparkhf.tasks.zero_shot_options import DEFAULT_TEMPLATE, ZeroShotOptions


class ZeroShotClassification(Classifier, TextTask):
    """Pairs a text with a hypothesis for each label, and scores the label by whether the text entails it."""

    name = "zero-shot-classification"
    Options = ZeroShotOptions
    head = "SequenceClassification"
    auto_class = "AutoModelForSequenceClassification"

    def __init__(self, parts: ModelParts, options: ZeroShotOptions, max_length: int | None) -> None:
        self.check_head(parts, cure=", such as facebook/bart-large-mnli, or an instruction-tuned language model")
        for name in PROMPT_OPTIONS:
            if getattr(options, name) is not None:
                raise UsageError(f'"{name}" is for a language model, and this model was trained on entailment.')
        labels = check_labels(options.labels, options.label_descriptions)
        descriptions = options.label_descriptions or {}
        template = options.hypothesis_template or DEFAULT_TEMPLATE
        if "{}" not in template:
            raise UsageError('"hypothesis_template" must have {} where the label goes.')
        self.set_labels(labels, multi_label=bool(options.multi_label), options=options)
        self.hypotheses = [template.replace("{}", descriptions.get(label, label)) for label in labels]
        self.copies = len(labels)
        self.windowed = options.long_text == "window"
        self.entailment_id = _find_entailment_id(read_label_names(parts.config))
        self.contradiction_id = -1 if self.entailment_id == 0 else 0
        self.use(TextEncoder(parts, max_length), needs_offsets=True)

    @classmethod
    def class_for(cls, parts: ModelParts) -> type[Task]:
        return PromptedClassification if PromptedClassification.can_prompt(parts) else cls

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        return {
            **super().option_defaults(parts),
            "long_text": "truncate",
            "multi_label": False,
            "hypothesis_template": DEFAULT_TEMPLATE,
        }

    def encode(self, rows: Sequence[Row]) -> list[Prepared]:
        """Returns each row's model inputs, label by label. Its `context` is the number of windows for each label."""
        pairs = [(text, hypothesis) for (text,) in rows for hypothesis in self.hypotheses]
        encoded_pairs = iter(self.encoder.windows(pairs, all_of_it=self.windowed))
        prepared = []
        for _ in rows:
            row_pairs = [next(encoded_pairs) for _ in self.hypotheses]
            model_inputs = [model_input for pair in row_pairs for model_input in pair.model_inputs]
            window_counts = [len(pair.model_inputs) for pair in row_pairs]
            truncated = any(pair.truncated for pair in row_pairs)
            prepared.append(Prepared(model_inputs, truncated, context=window_counts))
        return prepared

    def row_logits(self, prepared: Prepared, outputs: np.ndarray) -> np.ndarray:
        """Returns each label's entailment logit, as the mean over its windows.

        A label that is scored independently gets entailment minus contradiction instead, in its best window.
        """
        window_counts = np.array(prepared.context, np.int32)
        label_starts = window_counts.cumsum() - window_counts
        entailment = outputs[:, self.entailment_id]
        if self.function_to_apply == "sigmoid":
            return np.maximum.reduceat(entailment - outputs[:, self.contradiction_id], label_starts)
        return np.add.reduceat(entailment, label_starts) / window_counts.astype(np.float32)

    def deciding_inputs(self, prepared: Prepared, outputs: np.ndarray, close_margin: float) -> list[int] | None:
        """Returns the model inputs of the labels that are near the best one, or near the threshold."""
        if self.two_label_threshold:
            return None
        logits = self.row_logits(prepared, outputs)
        is_contender = logits > logits.max() - close_margin
        is_deciding = is_contender if is_contender.sum() > 1 else np.zeros_like(is_contender)
        if self.multi_label:
            is_deciding |= np.abs(logits - self.threshold_logit) < close_margin
        return np.flatnonzero(is_deciding.repeat(prepared.context)).tolist()

    def margin_errors(self, exact: np.ndarray, rough: np.ndarray) -> np.ndarray:
        errors = rough - exact
        contradiction_weight = 1 if self.function_to_apply == "sigmoid" else 0
        return np.abs(errors[:, self.entailment_id] - errors[:, self.contradiction_id] * contradiction_weight)


def _find_entailment_id(names: list[str]) -> int:
    """Returns which of the model's labels means entailment. If they are unnamed it is the last, as in transformers."""
    entailment_ids = [label_id for label_id, name in enumerate(names) if name.lower().startswith("entail")]
    if len(names) >= 2:
        if entailment_ids:
            return entailment_ids[0]
        if names[-1].startswith("LABEL_"):
            return len(names) - 1
    raise UsageError(
        f'zero-shot-classification needs a model with the label "entailment", and this one has {quote_names(names)}.'
    )
