"""How the versions of transformers and torch differ, and every use of their private names.

DeepSpeed's and cloudpickle's private names are here too. PySpark's are in `sparkhf.spark.cluster.compat`.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

from packaging.version import Version

# The method in which a transformers pipeline runs its model, as a traceback names it.
PIPELINE_FORWARD_METHOD = "_forward"
# The files of a pickled pipeline object. They pass only between processes that have the same versions.
PIPELINE_FILE = "pipeline.pickle"
PIPELINE_INFO_FILE = "pipeline.json"
# Quantization-aware training saves its activation statistics beside the weights, in this file of format 1.
INT8_STATISTICS = "sparkhf-int8-1.safetensors"
# Sentence models of these types ship without a decoder.
T5_FAMILY = ("t5", "mt5", "umt5")


class LoadedWeights(NamedTuple):
    """A transformers model, with the names of the weights that did not load as they were saved.

    Attributes:
        missing: The weights that the files lack. transformers has initialized them anew.
        mismatched: The weights that have another shape in the files. They too are initialized anew.
        unexpected: The weights in the files that the model has no place for.
    """

    model: Any
    missing: list[str]
    mismatched: list[str]
    unexpected: list[str]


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


def load_weights(
    auto_class: str, folder: Path, trust_remote_code: bool, dtype: Any = None, **changes: Any
) -> LoadedWeights:
    """Loads a model with the transformers class named `auto_class`, by default in fp32.

    `changes` are first made to its config.
    """
    import torch
    import transformers

    is_version_4 = transformers.__version__.startswith("4.")
    arguments: dict[str, Any] = {"torch_dtype" if is_version_4 else "dtype": dtype or torch.float32}
    config = json.loads((folder / "config.json").read_bytes())
    # FlashAttention runs neither on a CPU nor in fp32. ModernBERT in transformers 4 takes it wherever it is installed,
    # and compiles parts of itself on a GPU, which keeps it from being copied.
    is_modernbert_4 = is_version_4 and config.get("model_type") == "modernbert"
    saved_attention = config.get("_attn_implementation") or config.get("attn_implementation") or ""
    if is_modernbert_4 or "flash" in str(saved_attention):
        arguments["attn_implementation"] = "sdpa"
    if is_modernbert_4:
        changes["reference_compile"] = False
    # Else a detector would download its backbone's pretrained weights, only to replace them.
    if config.get("use_pretrained_backbone", config.get("backbone")):
        changes["use_pretrained_backbone"] = False
    with quiet_transformers():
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
    return LoadedWeights(model, sorted(report["missing_keys"]), mismatched, sorted(report["unexpected_keys"]))


def modules_kept_in_fp32(model: Any) -> list[str]:
    """Returns the last parts of the names of the modules that transformers keeps out of fp16, such as T5's "wo"."""
    return list(getattr(model, "_keep_in_fp32_modules", None) or ())


def cached_hub_listing(repository: str, commit: str) -> list[str] | None:
    """Returns the names of a commit's files, if the hub client is new enough to have kept them in its cache."""
    import huggingface_hub

    with suppress(Exception):  # An older client has neither the function nor its error.
        return [file.path for file in huggingface_hub.get_cached_repo_tree(repository, revision=commit)]
    return None


def pipeline_samples_by_default() -> bool:
    """Returns whether the text-generation pipeline samples unless it is told not to, as it does from version 4.52."""
    from transformers import TextGenerationPipeline

    defaults = getattr(TextGenerationPipeline, "_default_generation_config", None)
    return bool(defaults and defaults.do_sample)


def classifier_stops_at_first_padding() -> bool:
    """Returns whether a decoder's classifier reads the token before the first padding token, as it did before 4.49.

    Later versions read the last token that is not padding.
    """
    import transformers

    return Version(transformers.__version__).release < (4, 49)


def takes_language_pair(tokenizer: Any) -> bool:
    """Returns whether the tokenizer is that of a multilingual translator, and so has `src_lang` and `tgt_lang`."""
    return hasattr(tokenizer, "_build_translation_inputs")


def variable_length_attention() -> Any:
    """Returns torch's variable-length FlashAttention function, or None before torch 2.10."""
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        return None
    return varlen_attn


@contextmanager
def true_fp32() -> Iterator[None]:
    """Keeps torch from running fp32 products and convolutions in TF32 or bf16, and then restores the user's choice.

    Other code in the process may have allowed that, and cuDNN does by default. torch 2.9 added a second set of
    switches, and refuses to read the first once the two disagree.
    """
    import torch

    backends = torch.backends
    operators: list[Any] = []
    if torch.__version__ >= "2.9":
        cudnn, mkldnn = cast(Any, backends.cudnn), cast(Any, backends.mkldnn)
        operators = [backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    with ExitStack() as restore:
        for operator in operators:
            restore.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
        with suppress(RuntimeError):
            restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            restore.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        for operator in operators:
            operator.fp32_precision = "ieee"
        yield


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
