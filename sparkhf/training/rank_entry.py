"""The function that a launcher calls on each rank of a training run."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sparkhf.tasks.objectives.embedders import EmbedderObjective
from sparkhf.training.spec import TrainingSpec

if TYPE_CHECKING:
    from sparkhf.distributed.process_groups import ProcessGroup


def train_on_rank(spec: TrainingSpec, group: ProcessGroup) -> None:
    """Runs this rank's training loop to its end."""
    # The driver and the supervisors pickle and unpickle this function, and have no use for torch's models.
    from sparkhf.training.embedder_loop import EmbedderLoop
    from sparkhf.training.loop import TrainingLoop

    loop_class = EmbedderLoop if isinstance(spec.objective, EmbedderObjective) else TrainingLoop
    loop_class(spec, group).run()
