"""Reads the setting "deepspeed" as a DeepSpeed config, and reconciles that config with the other training settings.

This module does not import DeepSpeed, so the driver can check a config before any rank starts.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from sparkhf.errors import UsageError, first_line
from sparkhf.settings.training import LoopSettings
from sparkhf.settings.typed_yaml import load_typed

ZERO_STAGES = {"zero1": 1, "zero2": 2, "zero3": 3}
# At DeepSpeed's default bucket sizes, the buffers alone take 4 GB.
BUCKET_SIZE = 25_000_000
# A config has a section for each of these, with the entry "enabled".
HALF_PRECISIONS = ("bf16", "fp16")


def read_config(setting: Any) -> dict[str, Any]:
    """Returns the config for a value of the setting "deepspeed": a mapping, a ZeRO stage's name, or a file's path.

    A mapping may be written as YAML or JSON, as it is by a flag and by a file of settings.
    """
    config = _parse_setting(setting)
    _check_no_text_for_values(config)
    return config


def _check_no_text_for_values(section: Mapping[str, Any]) -> None:
    """Raises UsageError for a switch or a stage that is text. DeepSpeed would take "false" for true."""
    for name, value in section.items():
        if isinstance(value, Mapping):
            _check_no_text_for_values(value)
        elif (
            isinstance(value, str)
            and value != "auto"
            and (name in ("enabled", "stage") or value.lower() in ("true", "false"))
        ):
            raise UsageError(f'The DeepSpeed config has the text "{value}" for "{name}". Write it without quotes.')


def _parse_setting(setting: Any) -> dict[str, Any]:
    if isinstance(setting, Mapping):
        return dict(setting)
    if not isinstance(setting, str):
        raise UsageError('"deepspeed" must be zero1, zero2, zero3, a config file or a mapping.')
    if setting.lstrip().startswith("{"):
        try:
            return load_typed(setting)
        except yaml.YAMLError as error:
            raise UsageError(f'"deepspeed" is no valid YAML or JSON: {first_line(error)}.') from None
    if setting.lower() in ZERO_STAGES:
        return {
            "zero_optimization": {
                "stage": ZERO_STAGES[setting.lower()],
                "reduce_bucket_size": BUCKET_SIZE,
                "allgather_bucket_size": BUCKET_SIZE,
            }
        }
    return _read_config_file(setting)


def _read_config_file(path: str) -> dict[str, Any]:
    try:
        config = json.loads(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise UsageError(
            f'"deepspeed" is zero1, zero2, zero3 or a file. {path} cannot be read: {error.strerror}.'
        ) from None
    except ValueError as error:
        raise UsageError(f"The DeepSpeed config {path} is not valid JSON: {error}.") from None
    if not isinstance(config, dict):
        raise UsageError(f"The DeepSpeed config {path} must hold a JSON object.")
    return config


def is_zero3(config: Mapping[str, Any] | None) -> bool:
    """Returns whether the config asks for ZeRO-3, where each pass through a module gathers weights from all ranks."""
    zero_section = (config or {}).get("zero_optimization")
    return isinstance(zero_section, Mapping) and zero_section.get("stage") == 3


def merge_into_settings(config: Mapping[str, Any], settings: LoopSettings, workers: int) -> LoopSettings:
    """Returns the settings, updated with the values that the config fixes.

    Raises UsageError if a setting that the user gave contradicts the config.
    """
    if settings.gcq:
        raise UsageError('"gcq" does not go with "deepspeed", which exchanges the gradients itself. Leave one out.')
    if settings.qat and is_zero3(config):
        raise UsageError(
            '"qat" quantizes the weights of fused layers together, and ZeRO-3 holds one at a time. Use zero2.'
        )
    fixed_settings = _settings_fixed_by(config, settings, workers)
    for name in fixed_settings.keys() & settings.model_fields_set:
        if getattr(settings, name) not in (fixed_settings[name], "auto"):
            raise UsageError(
                f'"{name}" is {getattr(settings, name)}, and the DeepSpeed config makes it {fixed_settings[name]}. '
                'Leave one out, or write "auto" in the config.'
            )
    if settings.precision in HALF_PRECISIONS and _fixed_value(config, settings.precision, "enabled") is False:
        raise UsageError(f'"precision" is {settings.precision}, which the DeepSpeed config turns off.')
    _check_schedule(config, settings)
    return settings.model_copy(update=fixed_settings)


def _fixed_value(config: Mapping[str, Any], *keys: str) -> Any:
    """Returns the config's entry under these nested keys, or None if it is absent or "auto"."""
    value: Any = config
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return None if value == "auto" else value


def _settings_fixed_by(config: Mapping[str, Any], settings: LoopSettings, workers: int) -> dict[str, Any]:
    """Returns the values that the config states or implies, by the names of sparkhf's settings."""
    # DeepSpeed's rule is that the batch size is the product of micro-batch size, workers and accumulation steps.
    accumulation_steps = _fixed_value(config, "gradient_accumulation_steps")
    micro_batch_size = _fixed_value(config, "train_micro_batch_size_per_gpu")
    rows_per_pass = micro_batch_size and micro_batch_size * workers
    implied_batch_size = rows_per_pass and rows_per_pass * (accumulation_steps or settings.gradient_accumulation)
    batch_size = _fixed_value(config, "train_batch_size") or implied_batch_size
    if not accumulation_steps:
        accumulation_steps = rows_per_pass and math.ceil(batch_size / rows_per_pass)

    enabled_precisions = [name for name in HALF_PRECISIONS if _fixed_value(config, name, "enabled")]
    values = {
        "batch_size": batch_size,
        "gradient_accumulation": accumulation_steps,
        "max_grad_norm": _fixed_value(config, "gradient_clipping"),
        "learning_rate": _fixed_value(config, "optimizer", "params", "lr"),
        "weight_decay": _fixed_value(config, "optimizer", "params", "weight_decay"),
        "precision": enabled_precisions[0] if enabled_precisions else None,
    }
    return {name: value for name, value in values.items() if value is not None}


def _check_schedule(config: Mapping[str, Any], settings: LoopSettings) -> None:
    """Raises UsageError if the config's scheduler would override a setting that the user gave."""
    if "scheduler" in config and "schedule" in settings.model_fields_set:
        raise UsageError('"schedule" does not apply, since the DeepSpeed config has a scheduler. Leave one out.')
    fixes_warmup = _fixed_value(config, "scheduler", "params", "warmup_num_steps") is not None
    if fixes_warmup and "warmup_ratio" in settings.model_fields_set:
        raise UsageError('"warmup_ratio" does not apply unless the DeepSpeed config has "warmup_num_steps": "auto".')


def fill_auto_values(
    config: Mapping[str, Any], settings: LoopSettings, steps: int, workers: int, precision: str
) -> Any:
    """Returns the complete config to give to DeepSpeed, for a run of so many `steps`.

    An entry that is "auto" takes its value from the settings, or else is left to DeepSpeed's default.
    """
    auto_values = {
        "lr": settings.learning_rate,
        "weight_decay": settings.weight_decay,
        "warmup_min_lr": 0,
        "warmup_max_lr": settings.learning_rate,
        "warmup_num_steps": max(1, int(steps * settings.warmup_ratio)),  # DeepSpeed refuses 0.
        "total_num_steps": steps,
    }
    filled = _replace_auto(config, auto_values)
    for name in HALF_PRECISIONS:
        # If the config turns a precision off, it stays off even though the setting "auto" may have chosen it.
        filled.setdefault(name, {}).setdefault("enabled", precision == name)
    # DeepSpeed only checks that these sizes multiply up. The training loop weighs the real rows itself.
    accumulation_steps = settings.gradient_accumulation
    micro_batch_size = math.ceil(settings.batch_size / (workers * accumulation_steps))
    return {
        "zero_force_ds_cpu_optimizer": False,
        **filled,
        "train_batch_size": micro_batch_size * workers * accumulation_steps,
        "train_micro_batch_size_per_gpu": micro_batch_size,
        "gradient_accumulation_steps": accumulation_steps,
        "gradient_clipping": settings.max_grad_norm,
    }


def _replace_auto(section: Mapping[str, Any], auto_values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of a config's section, with each "auto" at any depth taken from `auto_values` or left out."""
    filled: dict[str, Any] = {}
    for name, value in section.items():
        if isinstance(value, Mapping):
            filled[name] = _replace_auto(value, auto_values)
        elif value != "auto":
            filled[name] = value
        elif name in auto_values:
            filled[name] = auto_values[name]
    return filled
