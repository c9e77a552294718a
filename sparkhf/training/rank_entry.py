"""The function that a launcher calls on each rank of a training run."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sparkhf.training.spec import Recipe

if TYPE_CHECKING:
    from sparkhf.distributed.process_groups import Gang


def train_on_rank(spec: Recipe, gang: Gang) -> None:
    """Runs this rank's training loop to its end."""
    # The driver and the supervisors pickle and unpickle this function, and have no use for torch's models.
    from sparkhf.training.loop import Loop

    Loop(spec, gang).run()
