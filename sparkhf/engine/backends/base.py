"""The protocol that every backend follows.

`Backend` is all that the scorer needs, and assumes neither weights nor tokens. `PlannedBackend` adds what the planner
needs to choose among the backends that run a transformers model's own weights.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

import numpy as np

from sparkhf.engine.model import LocalModel
from sparkhf.engine.plan import BackendChoice
from sparkhf.errors import UsageError
from sparkhf.tasks.base import Task
from sparkhf.tasks.parts import ModelParts

if TYPE_CHECKING:
    from sparkhf.engine.forward.linear import LinearFactory
    from sparkhf.settings.model import ModelSettings

# The value of the setting "backend" that leaves the choice to the planner.
AUTO = "auto"


def asks_for_a_backend(settings: ModelSettings) -> bool:
    """Returns whether the user named a backend, or gave a setting that needs a certain one."""
    return settings.backend != AUTO or bool(settings.kernel_inject) or settings.ranks_per_model > 1


class Runner(Protocol):
    """A model that a backend has opened."""

    def start(self, model_inputs: Sequence[Any]) -> Callable[[], list[np.ndarray]]:
        """Starts work on the model inputs. The function that it returns waits for the outputs of each, in order."""


class Backend(ABC):
    """One way to run a model. It holds no state, so one instance serves all models.

    The model inputs that its runner gets are whatever its task's `prepare` makes, and its outputs go to that task's
    `decode`. So a backend that takes text, and not tokens, brings a task of its own through `open_task`.
    """

    # Its key in the registry, which the job's summary shows.
    name: ClassVar[str]
    # Whether users can ask for it with the setting "backend".
    is_selectable: ClassVar[bool] = False
    # What the summary shows as its precision, if the planner does not choose one.
    precision: ClassVar[str] = "own"
    # The packages that executors need for it, which a launcher checks before it starts any rank.
    packages: ClassVar[tuple[str, ...]] = ()
    # Whether the driver should have one executor load it before a query runs, because only there can it fail.
    needs_trial_load: ClassVar[bool] = False

    def is_requested(self, settings: ModelSettings) -> bool:
        """Returns whether the user's settings ask for this backend."""
        return settings.backend == self.name

    def is_only_backend_for(self, task_class: type[Task], parts: ModelParts) -> bool:
        """Returns whether the task, with this model, runs on this backend and on no other."""
        return False

    def check_settings(self, settings: ModelSettings) -> None:  # noqa: B027 - Most backends take any settings.
        """Raises UsageError if the settings do not go with this backend, whatever the model."""

    def why_unsupported(self, task: Task, parts: ModelParts) -> str | None:
        """Returns why it cannot run this task or model, as far as the driver can tell without weights; else None."""
        return None

    def needs_fp32_weights(self, task: Task) -> bool:
        """Returns whether it makes a copy of its own from fp32 weights, and cannot share a large model's."""
        return False

    def open_task(self, task_class: type[Task], parts: ModelParts, options: Any, max_length: int | None) -> Task:
        """Returns the task that prepares this backend's inputs and decodes its outputs."""
        return task_class(parts, options, max_length)

    @abstractmethod
    def open(self, model: LocalModel, choice: BackendChoice, make_linear: LinearFactory | None = None) -> Runner:
        """Returns the model, ready to run. On a CPU, `make_linear` makes its linear layers at the chosen precision."""


class PlannedBackend(Backend):
    """A backend that the planner takes only if it gives the same values as the plain transformers model.

    The planner takes the first *candidate* that passes this check in fp32. Then it lets each backend that *accelerates*
    the present choice replace it, if that one passes too. A planned backend's runner can also be called with model
    inputs, and then returns the values that are compared.
    """

    # How a warning calls it.
    title: ClassVar[str]
    # The side on which it pads a batch, as a candidate. None means that it batches only rows of equal length.
    side: ClassVar[Literal["right", "left"] | None] = "right"
    # Whether it needs checking at all.
    is_checked: ClassVar[bool] = True
    # Whether its rounding error is held to that of the backend which it replaces, and not to a fixed tolerance.
    rounds_like_replaced: ClassVar[bool] = False
    # Whether it computes a prefix that all prompts share only once.
    shares_prefixes: ClassVar[bool] = False

    def is_candidate(self, model: LocalModel) -> bool:
        """Returns whether the planner should try it as the model's first backend."""
        return False

    def accelerates(self, model: LocalModel, current: PlannedBackend, precision: str) -> bool:
        """Returns whether the planner should try it in place of the `current` backend."""
        return False

    def convert_weights(self, model: LocalModel) -> None:
        """Writes what `open` needs into the node's cache, if anything. It may only read `model.plain`.

        The planner calls it while another thread runs the plain model.
        """

    def why_unavailable(self, model: LocalModel) -> str | None:
        """Returns why it cannot run the model on this node, if that can be told without trying."""
        return None

    def why_results_differ(self, model: LocalModel, model_inputs: Sequence[Any], reference: Any) -> str | None:
        """Returns a difference from the `reference` runner that the comparison of their values would miss, if any."""
        return None

    def filter_precisions(self, model: LocalModel, precisions: list[str]) -> list[str]:
        """Returns those of the node's lower precisions that it can run. Only a requested backend is asked."""
        return precisions

    def environment(self, model: LocalModel) -> list[Any]:
        """Returns what it depends on outside sparkhf, such as versions. The node plans again when one changes."""
        return []

    def report_failure(self, model: LocalModel, choice: BackendChoice, problem: str) -> str | None:
        """Raises UsageError if the user demanded this backend. Otherwise it returns a warning, or None for none."""
        if model.spec.backend == self.name:
            raise refusal(self, problem)
        return f"{self.title} is not used: {problem}."


def refusal(backend: Backend, reason: str) -> UsageError:
    """Returns the error for a backend that the user asked for, and that cannot run the model."""
    return UsageError(f'The backend "{backend.name}" cannot be used: {reason}. Leave "backend" at "auto".')
