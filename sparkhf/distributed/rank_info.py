"""What a launcher tells a rank about its position among the ranks of a run."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class RankInfo:
    """The facts that differ from rank to rank, as the launcher gives them.

    Attributes:
        launcher: The name of the launcher, which decides the class of the process group.
        rank: The rank's number among all ranks, from 0.
        local_rank: The rank's number among the ranks on its node, from 0.
        gpu: The address of the GPU that Spark assigned to the rank's task, if it assigned any.
        local_size: The number of ranks on the rank's node.
    """

    launcher: str
    rank: int = 0
    local_rank: int = 0
    gpu: str | None = None
    local_size: int = 1
