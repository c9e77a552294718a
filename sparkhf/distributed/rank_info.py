"""Where one rank stands among the ranks of a run."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class RankInfo:
    """A rank's place, as its launcher gives it."""

    launcher: str
    rank: int = 0
    local_rank: int = 0
    gpu: str | None = None  # the address that Spark assigned
    local_size: int = 1
