"""Chooses, once on each node, the backend and precision that run a model, by trying them against the plain model."""

import hashlib
import json
import platform
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from sparkhf.engine import node_cache, probes
from sparkhf.engine.backends import BACKENDS, CACHE_VERSION, Model, Runner
from sparkhf.engine.linear import WORTHWHILE_GAIN, Observer, Statistics, linear_maker, measure_gains
from sparkhf.engine.packed import why_not_packed
from sparkhf.errors import UsageError, first_line

# How far a backend may be from the plain model, for each unit of the largest value.
TOLERANCE = 5e-5
# A call is close if its margin is under this many times the worst error seen on the probes.
CLOSE_CALL_FACTOR = 3.0


@dataclass
class Plan:
    backend: str = ""
    precision: str = "fp32"
    close_margin: float = 0.0
    quicker: str | None = None  # a precision that would pay on this node
    warnings: list[str] = field(default_factory=list)


def plan_for(model: Model) -> tuple[Plan, Statistics]:
    setting = [model.spec, platform.machine(), torch.backends.cpu.get_cpu_capability(), torch.__version__]
    key = hashlib.sha256(repr([*setting, version("transformers")]).encode()).hexdigest()
    folder = node_cache.ensure(f"plan{CACHE_VERSION}-{key}", lambda target: _write_plan(model, target))
    return Plan(**json.loads((folder / "plan.json").read_bytes())), load_file(folder / "statistics.safetensors")


def _write_plan(model: Model, folder: Path) -> None:
    plan = Plan()
    _choose_backend(model, plan)
    statistics = _choose_precision(model, plan)
    (folder / "plan.json").write_text(json.dumps(asdict(plan)))
    save_file(statistics, folder / "statistics.safetensors")


def _choose_backend(model: Model, plan: Plan) -> None:
    rows = probes.check_rows(model.task)
    expected = Runner(model.task, BACKENDS["equal-lengths"](model, None), token_budget=1)(rows)
    if not np.isfinite(expected).all():
        raise UsageError("The model gives NaN or infinity for ordinary text: its weights are broken.")
    for name, build in BACKENDS.items():
        if name == "packed" and (model.spec.backend == "padded" or why_not_packed(model.parts.config)):
            continue
        try:
            difference = np.abs(Runner(model.task, build(model, None))(rows) - expected).max()
            if difference <= TOLERANCE * max(1.0, np.abs(expected).max()):
                plan.backend = name
                return
            problem = f"it differs from the plain model by {difference:.2g}"
        except (AttributeError, IndexError, RuntimeError, ValueError) as error:
            problem = f"it fails on this model ({first_line(error)})"
        if name == "packed":
            if model.spec.backend == "packed":
                raise UsageError(f'The backend "packed" cannot be used: {problem}. Leave "backend" at "auto".')
            plan.warnings.append(f"The packed encoder is not used: {problem}.")
    raise UsageError(f"The model cannot be run in batches, even of equally long rows: {problem}.")


def _choose_precision(model: Model, plan: Plan) -> Statistics:
    asked, gains = model.spec.precision, measure_gains()
    worthwhile = [precision for precision, gain in gains.items() if gain >= WORTHWHILE_GAIN]
    if asked in ("exact", "fp32"):
        plan.quicker = next(iter(worthwhile), None)
        return {}
    if asked != "fast" and asked not in gains:
        raise UsageError(f'This CPU and version of torch cannot run {asked}. The precision "fast" picks one they can.')

    task, build = model.task, BACKENDS[plan.backend]
    observer, typical = Observer(), probes.typical_rows(task)
    typical_values = Runner(task, build(model, observer))(typical)
    statistics = observer.statistics()
    if asked != "fast":
        plan.precision = asked
        return statistics

    muddled = probes.muddled_rows(task)
    exact = np.concatenate([typical_values, Runner(task, build(model, None))(muddled)])
    for precision in worthwhile:
        rough = Runner(task, build(model, linear_maker(precision, statistics)))(typical + muddled)
        if task.tolerates(exact, rough):
            plan.precision = precision
            plan.close_margin = CLOSE_CALL_FACTOR * float(task.margin_errors(exact, rough).max())
            break
        plan.warnings.append(f'"fast" does not use {precision}: it moves this model\'s answers too far.')
    return statistics
