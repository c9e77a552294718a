"""The values of the training setting "threshold": a number, or a goal from which the number is chosen."""

from typing import Annotated, Any

import yaml
from pydantic import BeforeValidator

BEST_F1 = "best_f1"
# A number, BEST_F1, or a mapping of "precision" or "recall" to its wanted value.
ThresholdGoal = float | str | dict[str, float]

FORMS = f'Give a number between 0 and 1, "{BEST_F1}", or a wanted precision or recall, as in "{{recall: 0.9}}"'


def _to_goal(value: Any) -> ThresholdGoal | None:
    if value is None or value == BEST_F1:
        return value
    try:
        # A flag is easier to type as recall=0.9.
        given = yaml.load(value.replace("=", ": "), yaml.BaseLoader) if isinstance(value, str) else value
        if isinstance(given, dict):
            ((name, wanted),) = given.items()
            if name in ("precision", "recall") and 0 < float(wanted) <= 1:
                return {name: float(wanted)}
        elif 0 < float(given) < 1:
            return float(given)
    except (yaml.YAMLError, TypeError, ValueError):
        raise ValueError(FORMS) from None
    raise ValueError(FORMS)


ThresholdSetting = Annotated[Any, BeforeValidator(_to_goal)]
