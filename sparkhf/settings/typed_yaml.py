"""Reads YAML whose values go to other libraries, which take no text for a number or for false."""

import re
from typing import Any

import yaml


class _TypedLoader(yaml.SafeLoader):
    """Gives only the types that JSON has. So a date stays text, and `2e-5` is a number, unlike in YAML 1.1."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first_character: [resolver for resolver in resolvers if not resolver[0].endswith(":timestamp")]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


_TypedLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def load_typed(text: str | bytes) -> Any:
    """Returns the value of a YAML or JSON text. Raises yaml.YAMLError if it is neither."""
    return yaml.load(text, _TypedLoader)
