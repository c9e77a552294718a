"""Adds LoRA adapters to a model through peft. They exist only in training: the saved model has them merged in."""

from typing import Any

import torch
from torch import Tensor


def add_adapters(model: Any, rank: int, trains_head: bool) -> Any:
    """Adds an adapter to each linear layer of the model's body, in place, and returns peft's wrapper of the model.

    All other weights are frozen, except those of the head if `trains_head` is true. The pooler and the output
    embeddings count as part of the head.
    """
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    body_ids = {id(module) for name, module in model.base_model.named_modules() if "pooler" not in name}
    body_ids.discard(id(model.get_output_embeddings()))
    linear_types_by_name = {
        name: type(module)
        for name, module in model.named_modules()
        if id(module) in body_ids and type(module) in (torch.nn.Linear, Conv1D)
    }
    head_modules = [module for module in model.modules() if id(module) not in body_ids]
    head_weights = [weight for module in head_modules for weight in module.parameters(recurse=False)]
    config = LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=list(linear_types_by_name),
        # GPT-2's Conv1D is a linear layer that stores its weight transposed.
        fan_in_fan_out=Conv1D in linear_types_by_name.values(),
    )
    peft_model = get_peft_model(model, config)
    if trains_head:
        for weight in head_weights:
            weight.requires_grad_(True)
    return peft_model


def merge_adapters(fresh_model: Any, rank: int, weights: dict[str, Tensor]) -> Any:
    """Loads trained weights into `fresh_model`, which has no adapters yet, and returns it with theirs merged in.

    `weights` is the state dict of a model of the same architecture that has adapters of this `rank`.
    """
    peft_model = add_adapters(fresh_model, rank, trains_head=False)
    fresh_model.load_state_dict(weights)
    return peft_model.merge_and_unload()
