"""How the versions of transformers and torch differ, and every use of their private names.

DeepSpeed's and cloudpickle's private names are here too. PySpark's are in `sparkhf.spark.cluster.compat`.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sparkhf.errors import UsageError

# The method in which a transformers pipeline runs its model, as a traceback names it.
PIPELINE_FORWARD_METHOD = "_forward"
# The files of a pickled pipeline object. They pass only between processes that have the same versions.
PIPELINE_FILE = "pipeline.pickle"
PIPELINE_INFO_FILE = "pipeline.json"
# Quantization-aware training saves its activation statistics beside the weights, in this file of format 1.
INT8_STATISTICS = "sparkhf-int8-1.safetensors"


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Holds back progress bars and load reports, which sparkhf reads itself, and restores the user's choice."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def load_model(auto_class: str, folder: Path, trust_remote_code: bool) -> tuple[Any, list[str]]:
    """Returns the transformers model in fp32, ready for inference, and the names of the weights that its files lack."""
    model, missing, mismatched = load_weights(auto_class, folder, trust_remote_code)
    if mismatched:
        raise UsageError(f"The model's weights do not fit its config.json: {mismatched[0]} has another shape.")
    return model.eval().requires_grad_(False), missing


def load_weights(
    auto_class: str, folder: Path, trust_remote_code: bool, **changes: Any
) -> tuple[Any, list[str], list[str]]:
    """Returns the model in fp32, the names of the weights that its files lack, and those that have another shape.

    transformers initializes both kinds anew. `changes` are made to the config before the model is built.
    """
    import torch
    import transformers

    dtype_keyword = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"
    config = json.loads((folder / "config.json").read_bytes())
    # Else a detector would download its backbone's pretrained weights, only to replace them.
    if config.get("use_pretrained_backbone", config.get("backbone")):
        changes["use_pretrained_backbone"] = False
    with quiet_transformers():
        arguments: dict[str, Any] = {dtype_keyword: torch.float32}
        if changes:
            arguments["config"] = transformers.AutoConfig.from_pretrained(
                folder, trust_remote_code=trust_remote_code, **changes
            )
        model, report = getattr(transformers, auto_class).from_pretrained(
            folder,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **arguments,
        )
    mismatched = sorted(entry if isinstance(entry, str) else entry[0] for entry in report["mismatched_keys"])
    return model, sorted(report["missing_keys"]), mismatched


def variable_length_attention() -> Any:
    """Returns torch's variable-length FlashAttention function, or None before torch 2.10."""
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        return None
    return varlen_attn


def has_fused_adamw(device_type: str) -> bool:
    """Returns whether torch has a fused AdamW for this type of device. For CPUs it came with torch 2.4."""
    import torch

    return device_type == "cuda" or torch.__version__ >= "2.4"


def scale_in_place(tensors: list[Any], factor: float) -> None:
    """Multiplies all tensors by a number, in one kernel launch on a GPU."""
    import torch

    torch._foreach_mul_(tensors, factor)


def onednn_supports_bf16() -> bool:
    """Returns whether oneDNN has bf16 kernels for this CPU."""
    import torch

    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def onednn_prepack(weight: Any, expected_rows: int) -> Any:
    """Returns a copy of a linear layer's weight, in the layout in which oneDNN multiplies that many rows fastest."""
    import torch

    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), expected_rows)


def onednn_linear() -> Any:
    """Returns oneDNN's linear operator. It takes the input, weight, bias, and a fused activation with its options."""
    import torch

    return torch.ops.mkldnn._linear_pointwise


def disable_deepspeed_op(deepspeed: Any, name: str) -> None:
    """Keeps the imported DeepSpeed module from compiling one of its optional operators."""
    deepspeed.ops.__compatible_ops__[name] = False


def is_cloudpickle_class_id(text: str) -> bool:
    """Returns whether the text is one of the random ids that cloudpickle gives the classes that it pickles by value."""
    import cloudpickle

    return text in cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID


def pipeline_preprocess_arguments(pipeline: Any) -> dict[str, Any]:
    """Returns the arguments that a transformers pipeline was built with, for its `preprocess`."""
    return pipeline._preprocess_params


def pipeline_postprocess_arguments(pipeline: Any) -> dict[str, Any]:
    """Returns the arguments that a transformers pipeline was built with, for its `postprocess`."""
    return pipeline._postprocess_params


def pipeline_generate_arguments(pipeline: Any) -> dict[str, Any]:
    """Returns the arguments of `generate` that a pipeline was built with. Each version keeps them in another place."""
    given = {**getattr(pipeline, "_generate_kwargs", {}), **pipeline._forward_params}
    config = given.pop("generation_config", None)
    from_config = config.to_diff_dict() if config else {}
    nested = given.pop("generate_kwargs", {})
    return {**from_config, **nested, **given}


def pipeline_generation_defaults(pipeline: Any) -> dict[str, Any]:
    """Returns the defaults, such as sampling, that a pipeline's class puts over those of its model."""
    return getattr(pipeline, "_generation_defaults", {})
