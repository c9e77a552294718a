"""Tells whether a classifier was trained on pairs of texts. Its architecture takes a pair either way."""

import re
from collections.abc import Sequence

from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.sentence.config import saved_model_type

# Models for pairs have such words in their labels, in their names, or in the name of the task that they were tuned on.
PAIR_WORDS = re.compile(
    r"entail|contradict|paraphras|equivalent|duplicate|cross.encoder|rerank|marco"
    r"|(?<![a-z])([a-z]?nli|mrpc|qqp|rte|sts.?b?|paws|boolq|fever)(?![a-z])",
    re.IGNORECASE,
)


def shows_training_on_pairs(parts: ModelParts, model_name: str, labels: Sequence[str]) -> bool:
    """Returns whether the model's files, its name or its labels say that it reads pairs."""
    if saved_model_type(parts) == "CrossEncoder":
        return True
    # Of a folder, only the last two names can be the model's own.
    short_name = "/".join(model_name.split("/")[-2:])
    tuned_on = getattr(parts.config, "finetuning_task", None) or ""
    return any(PAIR_WORDS.search(str(text)) for text in (short_name, tuned_on, *labels))
