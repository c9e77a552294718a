"""The sentence-transformers modules that follow a transformer, such as Pooling and Dense, and their forward pass.

As in that library, each module reads one named *feature* of a batch and writes one. torch is imported only to run them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sparkhf.errors import UsageError, quote_names
from sparkhf.tasks.parts import ModelParts

if TYPE_CHECKING:
    from torch import Tensor

TOKENS = "token_embeddings"
EMBEDDING = "sentence_embedding"
SCORES = "scores"
CAUSAL_LOGITS = "causal_logits"

# The old layout has a flag for each pooling mode. sentence-transformers concatenates the modes in this order.
POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
FEATURE_ENTRIES = ("module_input_name", "module_output_name")
# The modules that sparkhf runs, with the entries that their config.json may have.
ENTRIES_BY_KIND = {
    "Pooling": {"pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension", *POOLING_FLAGS},
    "Dense": {"in_features", "out_features", "bias", "activation_function", "use_residual", *FEATURE_ENTRIES},
    "Normalize": set(FEATURE_ENTRIES),
    "LayerNorm": {"dimension"},
    "Dropout": {"dropout"},
    "LogitScore": {"true_token_id", "false_token_id", "module_input_name"},
}
# The features that a module reads and writes unless its config names others. Any other kind keeps to the embedding.
FEATURES_BY_KIND = {"Pooling": (TOKENS, EMBEDDING), "LogitScore": (CAUSAL_LOGITS, SCORES)}


@dataclass(frozen=True)
class Module:
    """One module.

    Attributes:
        kind: Its class name, such as "Dense".
        config: The entries of its config.json. A Pooling module's "pooling_mode" is always a list.
        weights: Its safetensors file, if it has weights.
    """

    kind: str
    config: dict[str, Any]
    weights: Path | None = None

    @property
    def input_name(self) -> str:
        default = FEATURES_BY_KIND[self.kind][0] if self.kind in FEATURES_BY_KIND else EMBEDDING
        return self.config.get("module_input_name") or default

    @property
    def output_name(self) -> str:
        default = FEATURES_BY_KIND[self.kind][1] if self.kind in FEATURES_BY_KIND else self.input_name
        return self.config.get("module_output_name") or default


def pooling_module(mode: str) -> Module:
    return Module("Pooling", {"pooling_mode": [mode]})


def read_module(parts: ModelParts, class_path: str, subfolder: str) -> Module:
    """Returns the module of an entry in modules.json. Raises UsageError if sparkhf cannot run it as it was saved."""
    kind = class_path.rpartition(".")[2]
    if kind not in ENTRIES_BY_KIND or not class_path.startswith("sentence_transformers."):
        raise UsageError(
            f"The model's modules.json has a {class_path} step that sparkhf cannot run. After the transformer, it runs "
            f"{', '.join(ENTRIES_BY_KIND)}."
        )
    config = parts.read_json(f"{subfolder}/config.json") if subfolder else {}
    weights = parts.folder / subfolder / "model.safetensors" if kind in ("Dense", "LayerNorm") else None
    lacks_config = not config and kind not in ("Normalize", "Dropout")
    if lacks_config or (weights and not weights.exists()):
        raise UsageError(f"The model's modules.json has a {kind} step whose files are missing from {subfolder}.")
    if unknown_entries := sorted(config.keys() - ENTRIES_BY_KIND[kind]):
        raise UsageError(f"{subfolder}/config.json has {quote_names(unknown_entries)}, which sparkhf cannot follow.")
    if kind == "Pooling":
        config["pooling_mode"] = _read_pooling_modes(config)
    if "activation_function" in config:
        check_activation(config["activation_function"])
    return Module(kind, config, weights)


def _read_pooling_modes(config: dict[str, Any]) -> list[str]:
    """Returns the modes of a Pooling module, whose config has one name, a list of names, or the old layout's flags."""
    modes = config.get("pooling_mode") or [mode for flag, mode in POOLING_FLAGS.items() if config.get(flag)] or "mean"
    modes = [modes] if isinstance(modes, str) else modes
    if unknown_modes := sorted(set(modes) - set(POOLING_FLAGS.values())):
        raise UsageError(f"The model pools by {quote_names(unknown_modes)}, which sparkhf cannot do.")
    return modes


def read_score_activation(parts: ModelParts) -> str | None:
    """Returns the class path of the activation that a CrossEncoder was saved with, if there is one.

    Each version of sentence-transformers has saved it in another place.
    """
    return (
        parts.read_json("config_sentence_transformers.json").get("activation_fn")
        or getattr(parts.config, "sentence_transformers", {}).get("activation_fn")
        or getattr(parts.config, "sbert_ce_default_activation_function", None)
    )


def check_activation(class_path: str) -> None:
    """Raises UsageError unless the activation is one of torch's. Any other is code that the model does not bring."""
    if not class_path.startswith("torch.nn.") or ".functional." in class_path:
        raise UsageError(f"The model has the activation {class_path}. sparkhf runs only the modules of torch.nn.")


def load_activation(class_path: str) -> Callable[[Tensor], Tensor]:
    import torch

    return getattr(torch.nn, class_path.rpartition(".")[2])()


class ModuleChain:
    """Runs modules in order, from the transformer's feature to the one that the task wants.

    The constructor raises UsageError if no module gives that feature, or if a module reads one that is not there.

    Attributes:
        unpooled_tokens: How many tokens at the start of a sequence a Pooling module leaves out if it excludes prompts.
            In training, it is a tensor with a number for each sequence.
    """

    def __init__(self, modules: Sequence[Module], first_feature: str, last_feature: str) -> None:
        self.first_feature = first_feature
        self.last_feature = last_feature
        self.unpooled_tokens: Any = 0
        self.modules: list[Module] = []
        features = {first_feature}
        for module in modules:
            if module.input_name in features:
                self.modules.append(module)
                features.add(module.output_name)
            elif module.kind != "Normalize":  # sentence-transformers passes over such a module too.
                raise UsageError(f'The model\'s {module.kind} step reads "{module.input_name}", which no step gives.')
        if last_feature not in features:
            raise UsageError(f'None of the steps in the model\'s modules.json gives "{last_feature}".')
        self._weights: dict[tuple[Path, Any], dict[str, Tensor]] = {}

    def width(self, first_width: int | None) -> int | None:
        """Returns how many numbers the last feature has, given how many the first has. None stands for unknown."""
        widths = {self.first_feature: first_width}
        for module in self.modules:
            width = widths[module.input_name]
            if module.kind == "Pooling":
                width = width and width * len(module.config["pooling_mode"])
            widths[module.output_name] = 1 if module.kind == "LogitScore" else module.config.get("out_features", width)
        return widths[self.last_feature]

    def __call__(self, outputs: Tensor, lengths: Tensor) -> Tensor:
        """Returns the last feature of each sequence. `lengths` says how many of the `outputs` each one has."""
        features = {self.first_feature: outputs}
        for module in self.modules:
            features[module.output_name] = self._run(module, features[module.input_name], lengths)
        return features[self.last_feature]

    def _run(self, module: Module, x: Tensor, lengths: Tensor) -> Tensor:
        import torch
        from torch.nn import functional

        from sparkhf.tasks.sentence.pooling import pool

        config = module.config
        if module.kind == "Pooling":
            skipped_tokens = 0 if config.get("include_prompt", True) else self.unpooled_tokens
            return torch.cat([pool(x, lengths, mode, skipped_tokens) for mode in config["pooling_mode"]], dim=1)
        if module.kind == "LogitScore":
            false_token_id = config.get("false_token_id")
            true_logits = x[:, config["true_token_id"], None]
            return true_logits if false_token_id is None else true_logits - x[:, false_token_id, None]
        if module.kind == "Dense":
            return _run_dense(x, config, self._load_weights(module, x.device))
        if module.kind == "LayerNorm":
            weights = self._load_weights(module, x.device)
            return functional.layer_norm(x, x.shape[1:], weights["norm.weight"], weights["norm.bias"])
        return functional.normalize(x) if module.kind == "Normalize" else x

    def _load_weights(self, module: Module, device: Any) -> dict[str, Tensor]:
        """Returns a module's weights in fp32. They are copied to each device once."""
        from safetensors.torch import load_file

        assert module.weights
        key = (module.weights, device)
        if key not in self._weights:
            self._weights[key] = {name: weight.float().to(device) for name, weight in load_file(module.weights).items()}
        return self._weights[key]


def _run_dense(x: Tensor, config: dict[str, Any], weights: dict[str, Tensor]) -> Tensor:
    from torch.nn.functional import linear

    activation = load_activation(config.get("activation_function", "torch.nn.Tanh"))
    output = activation(linear(x, weights["linear.weight"], weights.get("linear.bias")))
    if not config.get("use_residual"):
        return output
    return output + (linear(x, weights["residual.weight"]) if "residual.weight" in weights else x)
