"""The decorator that joins a public function's declaration to its code, and the types in the declarations."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar, cast

from pyspark.sql import DataFrame
from pyspark.sql.types import DataType


class Pipeline(Protocol):
    """A `transformers.Pipeline`. It is described here so that importing the API does not import transformers."""

    model: Any
    task: Any


PathLike = str | os.PathLike[str]
ModelLike = PathLike | Pipeline
TableLike = PathLike | DataFrame
# One name, or several.
Names = str | Sequence[str]
# Labels, or a mapping of them to their descriptions.
Labels = Names | Mapping[str, str | None]
# A mapping, or one written as YAML or JSON.
Arguments = Mapping[str, Any] | str
# A list of JSON Schemas, or one written as YAML or JSON.
Tools = Sequence[Mapping[str, Any]] | str
SchemaLike = str | DataType | Mapping[str, Any]

Declaration = TypeVar("Declaration", bound=Callable[..., Any])


def implemented_by(run: Callable[..., Any]) -> Callable[[Declaration], Declaration]:
    """Gives a function that is only a signature and a docstring its code, which is `run`.

    `run` gets, by keyword, just the arguments that the caller gave. So it can tell a setting that was left out from one
    that was given at its default, and it can answer a misspelt name with a hint.
    """

    def decorate(declaration: Declaration) -> Declaration:
        signature = inspect.signature(declaration)
        first_parameter = next(iter(signature.parameters))

        @functools.wraps(declaration)
        def call(*positional: Any, **keywords: Any) -> Any:
            given = dict(**signature.bind_partial(*positional).arguments, **keywords)
            if given.get(first_parameter) is None:
                given.pop(first_parameter, None)  # The settings then report that it is required.
            return run(**given)

        return cast(Declaration, call)

    return decorate
