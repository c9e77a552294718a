"""Computes a language model's loss on given target text by teacher forcing, for training and for perplexity."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sparkhf.engine.runtime.devices import to_device
from sparkhf.tasks.base import Encoded
from sparkhf.tasks.generation.task import GenerationTask


class TeacherForcingPass:
    """The forward pass that gives the cross-entropy loss of a decoder-only or an encoder-decoder transformers model.

    A model input holds a prompt followed by its target. Its `type_ids` are 0 for the prompt and 1 for the target.
    """

    # These tell the batcher that padding counts against the token budget, and that a batch may mix lengths.
    pads = True
    ragged = True

    def __init__(self, model: Any, task: GenerationTask) -> None:
        self.model = model
        self.task = task

    def run(self, batch: Sequence[Encoded]) -> Tensor:
        """Returns the sum of the losses of each sequence's target tokens, in shape [sequences, 1]."""
        device = self.model.device
        target_lengths = [sum(sequence.type_ids or ()) for sequence in batch]
        targets = [sequence.ids[-length:] for sequence, length in zip(batch, target_lengths, strict=True)]
        if self.task.is_decoder_only:
            input_ids, attention_mask = _pad_right([sequence.ids[:-1] for sequence in batch])
            inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
            # Each position predicts the token after it, so the type ids are shifted by one.
            predicts_target, _ = _pad_right([(sequence.type_ids or [])[1:] for sequence in batch])
        else:
            prompts = [sequence.ids[:-length] for sequence, length in zip(batch, target_lengths, strict=True)]
            input_ids, attention_mask = _pad_right(prompts)
            shifted_targets = [[self.task.decoding.start, *target[:-1]] for target in targets]
            decoder_input_ids, predicts_target = _pad_right(shifted_targets)
            inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "decoder_input_ids": decoder_input_ids}

        logits = self._compute_logits(inputs, indices=to_device(np.flatnonzero(predicts_target), device))
        target_ids = to_device(np.concatenate(targets), device)
        token_losses = functional.cross_entropy(logits.float(), target_ids, reduction="none")
        return torch.stack([losses.sum() for losses in token_losses.split(target_lengths)])[:, None]

    def _compute_logits(self, inputs: dict[str, np.ndarray], indices: Tensor) -> Tensor:
        """Returns the logits, [len(indices), vocab_size], at `indices` of the decoder's flattened padded batch.

        Logits over the vocabulary take most of the memory, so the LM head is run at no other position.
        """

        def select_tokens(module: Any, args: tuple[Tensor, ...]) -> Tensor:
            return args[0].flatten(0, 1)[None, indices]

        tensors = {name: to_device(array, self.model.device) for name, array in inputs.items()}
        with self.model.get_output_embeddings().register_forward_pre_hook(select_tokens):
            return self.model(**tensors, use_cache=False).logits[0]


def _pad_right(sequences: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sequences padded on the right with 0, and their attention mask. Both are [sequences, length]."""
    lengths = np.array([len(sequence) for sequence in sequences])
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded = np.zeros(mask.shape, np.int64)
    padded[mask] = np.concatenate(sequences)
    return padded, mask.astype(np.int64)
