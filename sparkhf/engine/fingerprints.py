"""The fingerprint under which a model's results are stored, and the other fingerprints that mean the same results.

A changed fingerprint makes every user score every row again. The literal values in tests/golden guard against that.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

Options = Mapping[str, Any]
EXACT_PRECISIONS = ("exact", "fp32")


def fingerprints(
    files: str, task: str, options: Options, defaults: Options, max_length: int, precision: str
) -> list[str]:
    """Returns the fingerprint for new results, followed by every other that stored results may have.

    New results are stored under the shortest spelling of the settings: options at their `defaults` are left out, and
    "fp32" is "exact". Tables from sparkhf 0.1.0 have the settings hashed as the user spelled them.
    """
    spellings = [*_spellings(_without_defaults(options, defaults), defaults), options]
    precisions = EXACT_PRECISIONS if precision in EXACT_PRECISIONS else (precision,)
    facts = ([files, task, spelling, max_length, name] for spelling in spellings for name in precisions)
    hashes = (hashlib.sha256(json.dumps(each, sort_keys=True).encode()).hexdigest() for each in facts)
    return list(dict.fromkeys(hashes))


def _without_defaults(options: Options, defaults: Options) -> Options:
    """An option that is a mapping, such as "generation", has a mapping of defaults for its own keys."""
    shortest = {}
    for name, value in options.items():
        if isinstance(defaults.get(name), Mapping):
            if remaining := _without_defaults(value, defaults[name]):
                shortest[name] = remaining
        elif name not in defaults or value != defaults[name]:
            shortest[name] = value
    return shortest


def _spellings(shortest: Options, defaults: Options) -> list[Options]:
    """Returns `shortest`, followed by every way to add some of the defaults to it."""
    spellings = [shortest]
    for name, default in defaults.items():
        if isinstance(default, Mapping):
            values = _spellings(shortest.get(name, {}), default)
        else:
            values = [] if name in shortest else [default]
        spellings += [{**spelling, name: value} for spelling in spellings for value in values]
    return spellings
