"""Tells the writes that end a run from those after which it only starts again, with all that it has scored."""

import re

from sparkhf.errors import RunStopped
from sparkhf.spark.io.commits import Commit
from sparkhf.spark.jobs.infer.layout import OutputLayout

DELTA_WRITE_CONFLICT = re.compile(
    r"(Concurrent(Append|Delete\w+|Transaction|Write)|ProtocolChanged|MetadataChanged)Exception"
)


class Overtaken(RunStopped):
    """Someone else has written the output since the run began.

    Attributes:
        by_neighbour: Whether that was someone who shares the table, and not a second run of the same job.
    """

    def __init__(self, message: str, by_neighbour: bool = False) -> None:
        super().__init__(message)
        self.by_neighbour = by_neighbour


def is_shared(layout: OutputLayout) -> bool:
    """Returns whether other jobs or the table's users keep columns in it."""
    return bool(layout.others or layout.users_fields)


def is_by_neighbour(commit: Commit, layout: OutputLayout) -> bool:
    """Returns whether the commit is of a job with other predictions, or of a user on a table that is shared."""
    if commit.record is None:
        return is_shared(layout)
    if "counts" not in commit.record or not layout.keys:
        return False
    own_names = {prediction.name.lower() for prediction in layout.own}
    return own_names.isdisjoint(map(str.lower, commit.record["counts"]))
