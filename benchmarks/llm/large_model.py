"""A random model of the shape of Llama 3.2 1B, stored in bf16, and a way to open it without Spark."""

from sparkhf.engine.scorer import Scorer
from sparkhf.engine.specify import build_spec
from sparkhf.models import resolve_model
from sparkhf.settings.model import ModelSettings
from sparkhf.tasks.options import split_settings

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}


def make_large_model(scratch):
    """Returns the model's folder. It has SmolLM2's tokenizer, whose tokens are a part of its vocabulary."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    folder = scratch / "large-model"
    if not folder.exists():
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(LlamaConfig(**SHAPE), dtype=torch.bfloat16).save_pretrained(folder)
        AutoTokenizer.from_pretrained(SMALL_MODEL).save_pretrained(folder)
    return folder


def open_scorer(model, cleanup, **values):
    """Returns the scorer that a worker would have. Its files last until the ExitStack `cleanup` closes."""
    settings, options = split_settings(ModelSettings, {"model": str(model), **values})
    resolved = cleanup.enter_context(resolve_model(settings))
    return Scorer(resolved.folder, build_spec(resolved, settings, options)[0])
