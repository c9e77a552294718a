"""Computes the fingerprint under which a model's results are stored, and the others that mean the same results.

A *spelling* is a set of task options as a user might write it. Spellings that differ only in which defaults they write
out mean the same.

A changed fingerprint makes every user score every row again. The literal values in tests/golden guard against that.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

Options = Mapping[str, Any]
# These two values of the setting "precision" give the same results.
EXACT_PRECISIONS = ("exact", "fp32")


def fingerprints(
    files: str,
    task: str,
    options: Options,
    defaults: Options,
    max_length: int,
    precision: str,
    corrections: Sequence[str] = (),
) -> list[str]:
    """Returns the fingerprint for new results, followed by every other that stored results may have.

    New results are stored under the shortest spelling of the settings: options at their `defaults` are left out, and
    "fp32" is "exact". Tables from sparkhf 0.1.0 have the settings hashed as the user spelled them.

    `files` is the fingerprint of the model's files, and `task` is the name of the task. `corrections` name the fixes
    since 0.1.0 that change this model's results. Most models have none, and so keep their fingerprints.
    """
    shortest = _drop_defaults(options, defaults)
    spellings = [*_list_spellings(shortest, defaults), options]
    precision_names = EXACT_PRECISIONS if precision in EXACT_PRECISIONS else (precision,)
    hashes = [
        _hash_as_json([files, task, spelling, max_length, precision_name, *sorted(corrections)])
        for spelling in spellings
        for precision_name in precision_names
    ]
    return list(dict.fromkeys(hashes))


def _hash_as_json(values: list[Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _drop_defaults(options: Options, defaults: Options) -> Options:
    """Returns the options that differ from their defaults.

    An option that is a mapping, such as "generation", has a mapping of defaults, and is compared key by key.
    """
    shortest = {}
    for name, value in options.items():
        if isinstance(defaults.get(name), Mapping):
            nested_options = _drop_defaults(value, defaults[name])
            if nested_options:
                shortest[name] = nested_options
        elif name not in defaults or value != defaults[name]:
            shortest[name] = value
    return shortest


def _list_spellings(shortest: Options, defaults: Options) -> list[Options]:
    """Returns `shortest`, followed by every spelling that adds a subset of the defaults to it."""
    spellings = [shortest]
    for name, default in defaults.items():
        if isinstance(default, Mapping):
            values = _list_spellings(shortest.get(name, {}), default)
        else:
            values = [] if name in shortest else [default]
        spellings += [{**spelling, name: value} for spelling in spellings for value in values]
    return spellings
