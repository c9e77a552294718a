"""Finds which predictions read the results of others, and the order that follows from that."""

import re
from collections.abc import Collection, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from sparkhf.errors import UsageError, quote_names
from sparkhf.spark.io.columns import PATH_PART, column_or_none
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.infer.predictions import Prediction

# In a SQL condition, this matches a string or a name. Only a name that starts a path, as a does in a.b, is captured.
SQL_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\.\s*(?:`[^`]*`|\w+)|\w+\s*\(|(`(?:[^`]|``)*`|\w+)""")


def find_dependencies(prediction: Prediction, source: Input, columns: Mapping[str, Collection[str]]) -> list[str]:
    """Returns the predictions whose results this one reads. `columns` has each one's columns in the output.

    A name that the input has means the input's column.
    """
    read_names = []
    for name in prediction.settings.column:
        if column_or_none(source, name) is None:
            read_names += [name, *re.findall(PATH_PART, name)[:1]]
    read_names += filter(None, SQL_TOKEN.findall(prediction.request.where or ""))
    input_names = {name.lower() for name in source.rows.columns}
    wanted = {_without_backticks(name).lower() for name in read_names} - input_names
    return [name for name, column_names in columns.items() if wanted & {each.lower() for each in column_names}]


def _without_backticks(name: str) -> str:
    return name[1:-1].replace("``", "`") if re.fullmatch("`.*`", name) else name


def in_order_of_dependencies(depends_on: Mapping[str, Sequence[str]]) -> list[str]:
    """Returns the names, each after those that it depends on. Raises UsageError if there is no such order."""
    known = {name.lower(): name for name in depends_on}
    for name, others in depends_on.items():
        if gone := [other for other in others if other.lower() not in known]:
            raise UsageError(
                f'The prediction "{name}" reads {quote_names(gone)}, which this run would drop or rename. Drop '
                f'"{name}" too, or first have its job read another column.'
            )
    graph = {name: [known[other.lower()] for other in others] for name, others in depends_on.items()}
    try:
        return list(TopologicalSorter(graph).static_order())
    except CycleError as error:
        raise UsageError(f"A prediction cannot read its own result: {' feeds '.join(error.args[1])}.") from None
