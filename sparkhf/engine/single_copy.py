"""Decides whether a model is large enough to be held only once, in a 16-bit type. It reads no weights.

A smaller model is loaded in fp32, and each backend converts it into whatever form is fastest. For a large one those
copies do not fit. `forward/widened.py` computes in fp32 from its 16-bit weights instead.
"""

import math
from collections import Counter
from importlib.metadata import version

from packaging.version import Version
from safetensors import safe_open

from sparkhf.engine.backends import BACKENDS
from sparkhf.engine.fingerprints import EXACT_PRECISIONS
from sparkhf.engine.model import LocalModel

MIN_PARAMETERS = 750_000_000
# The precisions' names for the types of safetensors, and for those that a config names.
PRECISION_BY_TYPE = {"BF16": "bf16", "F16": "fp16", "F32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
# These families never cast an activation to the type of a weight, so they compute just as they would in fp32.
EXACT_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
# Earlier versions of transformers round some of their rotary embeddings to the type that the model is loaded in.
MIN_EXACT_TRANSFORMERS = Version("4.45")


def choose_half_type(model: LocalModel) -> str | None:
    """Returns "bf16" or "fp16" for a model that is to be held once in that type, or None to load it in fp32."""
    spec = model.spec
    requested = BACKENDS.get(spec.backend)
    if (requested and requested.needs_fp32_weights(model.task)) or model.task.columns.medium != "text":
        return None
    config = model.parts.config
    if getattr(config, "quantization_config", None):
        return None
    counts = _count_parameters(model)
    if counts.total() < MIN_PARAMETERS:
        return None
    ((stored_type, _),) = counts.most_common(1)
    if spec.precision in ("bf16", "fp16"):
        return spec.precision
    if stored_type not in ("bf16", "fp16"):
        return None
    if spec.precision in EXACT_PRECISIONS:
        is_exact = config.model_type in EXACT_MODEL_TYPES and Version(version("transformers")) >= MIN_EXACT_TRANSFORMERS
        return stored_type if is_exact and len(counts) == 1 else None
    if spec.precision != "fast":
        return None
    lacks_bf16 = model.device.gpu is not None and "bf16" not in model.device.half_precisions
    return "fp16" if lacks_bf16 else stored_type


def _count_parameters(model: LocalModel) -> Counter[str]:
    """Returns the number of stored values of each type. Only safetensors files tell that, so others count as mixed."""
    counts = Counter[str]()
    for file in model.parts.folder.glob("*.safetensors"):
        with safe_open(file, "numpy") as weights:
            for name in weights.keys():  # noqa: SIM118
                header = weights.get_slice(name)
                counts[PRECISION_BY_TYPE.get(header.get_dtype(), "other")] += math.prod(header.get_shape())
    if counts:
        return counts
    saved_config = model.parts.read_json("config.json")
    stored_type = PRECISION_BY_TYPE.get(saved_config.get("dtype") or saved_config.get("torch_dtype"), "fp32")
    size = sum(file.stat().st_size for file in model.parts.folder.glob("*.bin"))
    return Counter({stored_type: size // (4 if stored_type == "fp32" else 2), "other": 0})
