"""How a node runs a model: on which backend and at which precision. The planner stores this in the node's cache."""

from dataclasses import dataclass, field
from typing import Literal

from sparkhf.engine.runtime.devices import CPU, Device


@dataclass(frozen=True)
class BackendChoice:
    """A backend, by its name in the registry, and how it is to run.

    Attributes:
        side: The side on which a batch may be padded. None means that only rows of equal length may share a batch.
        on_cpu: Whether to run on the CPU although the process has a GPU.
    """

    backend: str
    precision: str = "fp32"
    side: Literal["right", "left"] | None = "right"
    on_cpu: bool = False

    def device(self, process_device: Device) -> Device:
        """Returns the device that this choice runs on, in a process that was given `process_device`."""
        return CPU if self.on_cpu else process_device


@dataclass
class Plan:
    """All that a node has decided about a model.

    Attributes:
        choice: What scores the rows.
        exact: What scores close calls and overflows again in fp32, if `choice` has a lower precision.
        close_margin: A row is a close call if it is nearer than this to another decision.
        tip_precisions: The lower precisions that "fast" would try if they are quick here, as a tip for "exact".
        warnings: Why a faster backend or precision is not used.
        timed_int8_as_slow: Whether "fast" is fp32 only because no lower precision was faster when it was timed.
    """

    choice: BackendChoice
    exact: BackendChoice
    close_margin: float = 0.0
    tip_precisions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    timed_int8_as_slow: bool = False

    @property
    def backend(self) -> str:
        return self.choice.backend

    @property
    def precision(self) -> str:
        return self.choice.precision
