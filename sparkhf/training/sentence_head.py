"""The sentence-transformers modules after a transformer, such as Pooling and Dense, as a module that can be trained."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

from sparkhf.tasks.base import PER_TOKEN, Encoded
from sparkhf.tasks.builtin.text_ranking import TextRanking
from sparkhf.tasks.sentence.modules import Module, ModuleChain
from sparkhf.tasks.sentence.pairs import PairEmbedding

# The head is a child of the transformers model under this name, so that optimizers and checkpoints have its weights.
CHILD_NAME = "sentence_head"


class SentenceHead(nn.Module):
    """Turns a transformer's outputs into embeddings or scores, as the task does in scoring.

    Args:
        task: The task, whose modules' weights are loaded from the starting model's files.
        dropout: A rate that replaces that of each Dropout module.

    Attributes:
        parameter_names: For each module's file of weights, the parameter that holds each tensor of the file.
    """

    def __init__(self, task: PairEmbedding | TextRanking, dropout: float | None) -> None:
        super().__init__()
        self.reads_each_token = task.reads in PER_TOKEN
        self.prompt_tokens = task.chain.unpooled_tokens
        self.dimensions = task.dimensions if isinstance(task, PairEmbedding) else None
        self.dropout = dropout
        self.chain = _TrainedChain(task.chain, self)
        self.parameter_names: dict[Path, dict[str, str]] = {}
        for number, module in enumerate(task.chain.modules):
            if module.weights:
                self._add_parameters(number, module.weights)

    def _add_parameters(self, number: int, file: Path) -> None:
        self.parameter_names[file] = {}
        for name, weight in load_file(file).items():
            parameter_name = f"{number}_{name.replace('.', '_')}"
            self.register_parameter(parameter_name, nn.Parameter(weight.float()))
            self.parameter_names[file][name] = parameter_name

    def forward(self, outputs: Tensor, sequences: Sequence[Encoded]) -> Tensor:
        """Returns a vector in fp32 for each of the sequences that the transformer gave these outputs for."""
        lengths = [sequence.size if self.reads_each_token else 1 for sequence in sequences]
        prompt_tokens = [getattr(sequence, "prompt_tokens", self.prompt_tokens) for sequence in sequences]
        self.chain.unpooled_tokens = torch.tensor(prompt_tokens, device=outputs.device)
        return self.chain(outputs.float(), torch.tensor(lengths, device=outputs.device))[:, : self.dimensions]

    def save(self, weights: Mapping[str, Tensor], starting_folder: Path, folder: Path) -> dict[str, Tensor]:
        """Writes each module's part of the model's state dict to its own file, and returns the transformer's part."""
        remaining = dict(weights)
        for file, parameter_names in self.parameter_names.items():
            tensors = {
                name: remaining.pop(f"{CHILD_NAME}.{held_as}").cpu() for name, held_as in parameter_names.items()
            }
            target = folder / file.relative_to(starting_folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            save_file(tensors, target, metadata={"format": "pt"})
        return remaining


class _TrainedChain(ModuleChain):
    """Runs the modules with a head's parameters in place of the weights in their files, and with their dropout."""

    def __init__(self, chain: ModuleChain, head: SentenceHead) -> None:
        super().__init__(chain.modules, chain.first_feature, chain.last_feature)
        self.head = head

    def _load_weights(self, module: Module, device: Any) -> dict[str, Tensor]:
        assert module.weights
        names = self.head.parameter_names[module.weights]
        return {name: getattr(self.head, held_as).float() for name, held_as in names.items()}

    def _run(self, module: Module, x: Tensor, lengths: Tensor) -> Tensor:
        if module.kind != "Dropout":
            return super()._run(module, x, lengths)
        rate = module.config.get("dropout", 0.2) if self.head.dropout is None else self.head.dropout
        return functional.dropout(x, rate, self.head.training)
