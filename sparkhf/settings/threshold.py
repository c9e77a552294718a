"""The values of the training setting "threshold": a number, or a goal from which the number is chosen.

The tasks import this file, so it must not import pydantic: the engine runs with only torch and transformers.
"""

from typing import Any

import yaml

BEST_F1 = "best_f1"
# A number, BEST_F1, or a mapping of "precision" or "recall" to its wanted value.
ThresholdGoal = float | str | dict[str, float]

FORMS = f'Give a number between 0 and 1, "{BEST_F1}", or a wanted precision or recall, as in "{{recall: 0.9}}"'


def parse_threshold_goal(value: Any) -> ThresholdGoal | None:
    """Returns the goal that a keyword, a flag or a YAML key gives. Raises ValueError if it gives none."""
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
