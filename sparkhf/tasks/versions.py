"""Refuses a model that the installed packages would load without a word, and then run wrongly.

transformers keeps an entry of config.json that it does not know, and ignores it. That is harmless for most entries.
This module lists those that change what a model computes, and that some supported version does not read.
"""

import platform
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from sparkhf.errors import UsageError

Entries = Mapping[str, Any]
NEWER = "a newer transformers"
# For each entry: whether a saved config makes use of it, and what to install if the config's class lacks it.
ENTRIES_THAT_MATTER: dict[str, tuple[Callable[[Entries], Any], str]] = {
    "use_bidirectional_attention": (
        lambda saved: saved["use_bidirectional_attention"],
        "transformers 4.56.2 or later for Gemma 3, and 5 for other Gemmas",
    ),
    "pooler_act": (lambda saved: saved["pooler_act"] != "tanh", NEWER),
    "scale_decoder_outputs": (
        lambda saved: saved["scale_decoder_outputs"] != saved.get("tie_word_embeddings", True),
        "transformers 5",
    ),
    "position_embedding_type": (
        lambda saved: str(saved["position_embedding_type"]).startswith("relative_key"),
        "transformers 4",
    ),
}
# Before version 5, the base of the rotary embeddings was in one of these entries, by the type of layer.
OLD_THETA_NAMES = {
    "full_attention": ("global_rope_theta", "rope_theta", "rotary_emb_base"),
    "sliding_attention": ("local_rope_theta", "rope_local_base_freq", "rope_theta"),
}


def check_config_is_understood(saved: Entries, config: Any) -> None:
    """Raises UsageError if `config`, which transformers built from the `saved` entries, ignores one that matters."""
    if not type(config).__module__.startswith("transformers.") or saved.get("auto_map"):
        return  # The model's own code may read anything.
    for name, cure in _find_ignored_entries(saved, config):
        raise UsageError(
            f'The model\'s config.json has "{name}", which transformers {version("transformers")} ignores for '
            f"{config.model_type} models, so the answers would be wrong. Install {cure}."
        )
    for name, entries in saved.items():
        is_config_of_a_part = isinstance(entries, dict) and hasattr(getattr(config, name, None), "model_type")
        if is_config_of_a_part:
            check_config_is_understood(entries, getattr(config, name))


def _find_ignored_entries(saved: Entries, config: Any) -> Iterator[tuple[str, str]]:
    """Yields the name of each entry that matters and is ignored, with what to install."""
    installed = Version(version("transformers"))
    for name, (is_used, cure) in ENTRIES_THAT_MATTER.items():
        if name in saved and is_used(saved) and not _is_declared(config, name):
            yield name, cure
    if saved.get("is_causal") is False and installed < Version("5.2") and _is_decoder(config):
        yield "is_causal", "transformers 5.2 or later"
    if installed.major >= 5:
        return
    if saved.get("rope_scaling") and not _is_declared(config, "rope_scaling"):
        yield "rope_scaling", NEWER
    if saved.get("rope_parameters") and not _has_same_rope(saved["rope_parameters"], config):
        yield "rope_parameters", "transformers 5, which saved the model"
    if saved.get("layer_types") and not _has_same_layer_types(saved["layer_types"], config):
        yield "layer_types", NEWER


def _is_declared(config: Any, name: str) -> bool:
    """Returns whether the config's class has the entry even when it is not given, and so knows what it means."""
    try:
        return hasattr(type(config)(), name)
    except (ValueError, TypeError):  # A class that only joins other configs cannot be built without them.
        return True


def _is_decoder(config: Any) -> bool:
    from transformers.models.auto import modeling_auto

    is_encoder = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not is_encoder


def _has_same_rope(saved: Entries, config: Any) -> bool:
    """Returns whether transformers 4 ends up with the rotary embeddings that version 5 saved as "rope_parameters"."""
    by_layer_type = saved if saved.keys() <= OLD_THETA_NAMES.keys() else {"full_attention": saved}
    for layer_type, parameters in by_layer_type.items():
        theta = next((getattr(config, name) for name in OLD_THETA_NAMES[layer_type] if hasattr(config, name)), None)
        share = getattr(config, "partial_rotary_factor", None) or getattr(config, "rotary_pct", 1)
        is_scaling_lost = parameters.get("rope_type", "default") != "default" and not getattr(
            config, "rope_scaling", None
        )
        if is_scaling_lost or parameters.get("rope_theta", theta) != theta:
            return False
        if parameters.get("partial_rotary_factor", share) != share:
            return False
    return True


def _has_same_layer_types(saved: list[str], config: Any) -> bool:
    """Returns whether a version that derives which layers have a sliding window picks those that were saved."""
    if _is_declared(config, "layer_types"):
        return True
    full_layers = [index for index, layer_type in enumerate(saved) if layer_type == "full_attention"]
    if period := getattr(config, "global_attn_every_n_layers", None):
        return full_layers == list(range(0, len(saved), period))
    if period := getattr(config, "sliding_window_pattern", None):
        return full_layers == list(range(period - 1, len(saved), period))
    return True


def check_requirements(requirements: Any) -> None:
    """Raises UsageError if a package lacks the version that a sentence-transformers model says it needs.

    Only the packages that compute the model's outputs here are checked.
    """
    for name, requirement in (requirements if isinstance(requirements, dict) else {}).items():
        package = "torch" if name == "pytorch" else name
        if package not in ("python", "transformers", "tokenizers", "torch", "peft"):
            continue
        specifier = requirement.get("specifier", "") if isinstance(requirement, dict) else requirement
        try:
            installed = platform.python_version() if package == "python" else version(package)
            is_met = SpecifierSet(str(specifier)).contains(installed, prereleases=True)
        except PackageNotFoundError:
            continue  # Only peft can be absent, and an adapter asks for it by itself.
        except InvalidSpecifier:
            raise UsageError(f'The model needs {package} "{specifier}", which is no version specifier.') from None
        if not is_met:
            raise UsageError(f"The model says that it needs {package}{specifier}, and {installed} is installed.")
