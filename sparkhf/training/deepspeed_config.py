"""A DeepSpeed config from the setting "deepspeed". Needs no DeepSpeed, so the driver checks it at once."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sparkhf.errors import UsageError
from sparkhf.settings.training import LoopSettings

STAGES = {"zero1": 1, "zero2": 2, "zero3": 3}


def read_config(asked: Any) -> dict[str, Any]:
    if isinstance(asked, Mapping):
        return dict(asked)
    if not isinstance(asked, str):
        raise UsageError('"deepspeed" must be zero1, zero2, zero3, a config file or, in Python, a mapping.')
    if asked.lower() in STAGES:
        # At the default sizes, the buffers alone take 4 GB.
        return {
            "zero_optimization": {
                "stage": STAGES[asked.lower()],
                "reduce_bucket_size": 25_000_000,
                "allgather_bucket_size": 25_000_000,
            }
        }
    try:
        config = json.loads(Path(asked).expanduser().read_bytes())
    except OSError as error:
        raise UsageError(
            f'"deepspeed" is zero1, zero2, zero3 or a file. {asked} cannot be read: {error.strerror}.'
        ) from None
    except ValueError as error:
        raise UsageError(f"The DeepSpeed config {asked} is not valid JSON: {error}.") from None
    if not isinstance(config, dict):
        raise UsageError(f"The DeepSpeed config {asked} must hold a JSON object.")
    return config


def is_zero3(config: Mapping[str, Any] | None) -> bool:
    """Whether it is ZeRO-3, where every pass through a module gathers its weights from all ranks."""
    zero = (config or {}).get("zero_optimization")
    return isinstance(zero, Mapping) and zero.get("stage") == 3


def merge_into_settings(config: Mapping[str, Any], settings: LoopSettings, workers: int) -> LoopSettings:
    """The settings, with what the config fixes. Where the user gave both, they must agree."""

    def fixed(*path: str) -> Any:
        value: Any = config
        for name in path:
            value = value.get(name) if isinstance(value, Mapping) else None
        return None if value == "auto" else value

    if settings.gcq:
        raise UsageError('"gcq" does not go with "deepspeed", which exchanges the gradients itself. Leave one out.')
    if settings.qat and is_zero3(config):
        raise UsageError('"qat" rounds several layers\' weights together, and ZeRO-3 holds one at a time. Use zero2.')
    passes = fixed("gradient_accumulation_steps")
    rows = fixed("train_micro_batch_size_per_gpu")
    batch_size = fixed("train_batch_size") or (rows and rows * workers * (passes or settings.gradient_accumulation))
    theirs = {
        "batch_size": batch_size,
        "gradient_accumulation": passes or (rows and -(-batch_size // (rows * workers))),
        "max_grad_norm": fixed("gradient_clipping"),
        "learning_rate": fixed("optimizer", "params", "lr"),
        "weight_decay": fixed("optimizer", "params", "weight_decay"),
        "precision": next((half for half in ("bf16", "fp16") if fixed(half, "enabled")), None),
    }
    theirs = {name: value for name, value in theirs.items() if value is not None}
    for name in theirs.keys() & settings.model_fields_set:
        if getattr(settings, name) not in (theirs[name], "auto"):
            raise UsageError(
                f'"{name}" is {getattr(settings, name)}, and the DeepSpeed config makes it {theirs[name]}. '
                'Leave one out, or write "auto" in the config.'
            )
    if settings.precision in ("bf16", "fp16") and fixed(settings.precision, "enabled") is False:
        raise UsageError(f'"precision" is {settings.precision}, which the DeepSpeed config turns off.')
    if "scheduler" in config and "schedule" in settings.model_fields_set:
        raise UsageError('"schedule" does not apply, since the DeepSpeed config has a scheduler. Leave one out.')
    if fixed("scheduler", "params", "warmup_num_steps") is not None and "warmup_ratio" in settings.model_fields_set:
        raise UsageError('"warmup_ratio" does not apply unless the DeepSpeed config has "warmup_num_steps": "auto".')
    return settings.model_copy(update=theirs)


def fill_auto_values(
    config: Mapping[str, Any], settings: LoopSettings, steps: int, workers: int, precision: str
) -> Any:
    """Gives "auto" its value from the settings, or else leaves the entry to DeepSpeed's default."""
    values = {
        "lr": settings.learning_rate,
        "weight_decay": settings.weight_decay,
        "warmup_min_lr": 0,
        "warmup_max_lr": settings.learning_rate,
        "warmup_num_steps": max(1, int(steps * settings.warmup_ratio)),  # DeepSpeed refuses 0
        "total_num_steps": steps,
    }

    def fill(section: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: fill(value) if isinstance(value, Mapping) else values[name] if value == "auto" else value
            for name, value in section.items()
            if value != "auto" or name in values
        }

    filled = fill(config)
    for half in ("bf16", "fp16"):
        # A config that turns one off is not overruled by the precision "auto".
        filled.setdefault(half, {}).setdefault("enabled", precision == half)
    # DeepSpeed checks only that these multiply up. The loop weighs the real rows itself.
    passes = settings.gradient_accumulation
    rows = -(-settings.batch_size // (workers * passes))
    return {
        "zero_force_ds_cpu_optimizer": False,
        **filled,
        "train_batch_size": rows * workers * passes,
        "train_micro_batch_size_per_gpu": rows,
        "gradient_accumulation_steps": passes,
        "gradient_clipping": settings.max_grad_norm,
    }
