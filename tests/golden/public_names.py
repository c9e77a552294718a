"""Lists the names that users' programs and tasks may use. `python -P tests/golden/public_names.py` prints them."""

import dataclasses
import inspect
import json
import re
from importlib import import_module

MODULES = ["errors", "cli", "spark.ml", "engine.pyfunc", "tasks", "tasks.base", "tasks.text", "tasks.text_task"]


def parameters(value):
    """Returns the names of a function's or a constructor's parameters, or None for any other value."""
    is_dataclass = inspect.isclass(value) and dataclasses.is_dataclass(value)
    if inspect.isfunction(value) or inspect.ismethod(value) or is_dataclass:
        return [name for name, each in inspect.signature(value).parameters.items() if each.kind != each.VAR_KEYWORD]
    return None


def public_names():
    """Returns the parameters for each "module:name" and "module:Class.member" that a public module defines."""
    names = {}
    for module in (import_module(f"sparkhf.{name}") for name in MODULES):
        source = inspect.getsource(module)
        for name, value in vars(module).items():
            is_defined_here = re.search(rf"^(def |class |(\w+, )*){name}\b(\(|:|(, \w+)* = )", source, re.MULTILINE)
            is_task = module.__name__ == "sparkhf.tasks" and inspect.isclass(value) and "sparkhf" in value.__module__
            if name.startswith("_") or not (is_defined_here or is_task):
                continue
            names[f"{module.__name__}:{name}"] = parameters(value)
            for member in vars(value) if inspect.isclass(value) and is_defined_here else ():
                if not member.startswith("_") or member == "__init__":
                    names[f"{module.__name__}:{name}.{member}"] = parameters(getattr(value, member))
    return names


if __name__ == "__main__":
    print(json.dumps(public_names(), indent=0, sort_keys=True))
