"""Greedy generation through CTranslate2, from a copy of the model that each node converts once."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sparkhf.compat import quiet_transformers
from sparkhf.engine.generation.base import MIN_PREFIX_TOKENS, SCORING_BATCH_SIZE, Generated, Generator, group_by_prefix
from sparkhf.engine.model import CACHE_VERSION, LocalModel
from sparkhf.engine.runtime import node_cache
from sparkhf.tasks.generation.arguments import SPECIAL_TOKEN_ARGUMENTS
from sparkhf.tasks.generation.decoding import Prompt
from sparkhf.tasks.generation.task import GenerationTask

# CTranslate2's name for each precision.
COMPUTE_TYPES = {"fp32": "float32", "int8": "int8", "bf16": "bfloat16", "fp16": "float16"}
MAX_CPU_BATCH_SIZE = 64
MAX_GPU_BATCH_SIZE = 256
MAX_BATCH_PROMPT_TOKENS = 16_384


def why_ctranslate2_cannot_run(task: GenerationTask) -> str | None:
    """Returns why CTranslate2 cannot generate for the task in this process, or None if it can."""
    if not find_spec("ctranslate2"):
        return 'it is not installed (pip install "sparkhf[ctranslate2]")'
    return why_not_greedy(task)


def why_not_greedy(task: GenerationTask) -> str | None:
    """Returns a reason that names what the task uses beyond plain greedy search, or None if it uses nothing else.

    CTranslate2's beam search, penalties and sampling do not give the same texts as those of transformers.
    """
    decoding = task.decoding
    if task.label_tree:
        return "it gives no probabilities of labels"
    if decoding.is_greedy and not decoding.stop_strings:
        return None
    other_arguments = sorted(decoding.arguments.keys() - set(SPECIAL_TOKEN_ARGUMENTS))
    features = {
        "sampling": decoding.samples,
        "beams": decoding.num_beams > 1,
        "a constraint": decoding.constraint,
        "stop_strings": decoding.stop_strings,
        **dict.fromkeys(other_arguments, True),
    }
    used_features = [name for name, is_used in features.items() if is_used]
    return f"it runs only plain greedy search, without {', '.join(used_features)}"


def supported_precisions(device_kind: str) -> list[str]:
    """Returns the precisions that CTranslate2 can run on this machine's "cpu" or "cuda" device."""
    import ctranslate2

    supported = ctranslate2.get_supported_compute_types(device_kind)
    return [precision for precision, compute_type in COMPUTE_TYPES.items() if compute_type in supported]


def _convert_once(model: LocalModel) -> Path:
    """Returns the folder of the model in CTranslate2's format. It converts the model if the node's cache lacks it."""

    def convert(folder: Path) -> None:
        from ctranslate2.converters import TransformersConverter

        class Fp32Converter(TransformersConverter):
            """Converts the model as sparkhf loads it. The base class would keep the half precision of its files."""

            def load_model(self, *_: Any, **__: Any) -> Any:
                return model.load()

            def load_tokenizer(self, *_: Any, **__: Any) -> Any:
                return copy.deepcopy(model.parts.tokenizer)

        with quiet_transformers():
            converter = Fp32Converter(str(model.parts.folder), trust_remote_code=model.spec.trust_remote_code)
            converter.convert(str(folder / "model"))

    release = version("ctranslate2").replace(".", "_")
    return node_cache.get_or_create(f"ctranslate{CACHE_VERSION}-{release}-{model.spec.files}", convert) / "model"


class CTranslate2Generator(Generator):
    """The generation backend "ctranslate2", which runs only greedy search.

    Args:
        model: The model to convert and load.
        task: The generation task.
        precision: A key of `COMPUTE_TYPES`.
        on_cpu: Whether to run on the CPU even if the model has a GPU.

    Attributes:
        engine: CTranslate2's `Generator` for a decoder-only model, or its `Translator` for an encoder-decoder.
        ids_to_tokens: Converts token ids to the token strings that CTranslate2 takes.
    """

    def __init__(self, model: LocalModel, task: GenerationTask, precision: str, on_cpu: bool) -> None:
        import ctranslate2

        super().__init__(task)
        gpu_index = None if on_cpu else model.device.index
        self.max_batch_size = MAX_CPU_BATCH_SIZE if gpu_index is None else MAX_GPU_BATCH_SIZE
        engine_class = ctranslate2.Generator if task.is_decoder_only else ctranslate2.Translator
        self.engine = engine_class(
            str(_convert_once(model)),
            device="cpu" if gpu_index is None else "cuda",
            device_index=gpu_index or 0,
            compute_type=COMPUTE_TYPES[precision],
            intra_threads=torch.get_num_threads(),
        )
        self.ids_to_tokens = task.tokenizer.convert_ids_to_tokens

    def generate(self, prompts: Sequence[Prompt]) -> list[Generated]:
        result_by_index: dict[int, Generated] = {}
        for common_prefix, indices in group_by_prefix(prompts, self.task.is_decoder_only):
            prefix = common_prefix if len(common_prefix) >= MIN_PREFIX_TOKENS else []
            for batch in self._make_batches(prompts, indices, len(prefix)):
                suffixes = [self.ids_to_tokens(prompts[index].ids[len(prefix) :]) for index in batch]
                completions = self._generate_batch(suffixes, prefix, prompts[batch[0]].max_new_tokens)
                for index, ids in zip(batch, completions, strict=True):
                    result_by_index[index] = [ids]
        return [result_by_index[index] for index in range(len(prompts))]

    def _make_batches(self, prompts: Sequence[Prompt], indices: list[int], prefix_length: int) -> Iterator[list[int]]:
        """Cuts `indices`, which has the longest prompt first, into batches whose prompts agree in `max_new_tokens`."""
        groups = defaultdict(list)
        for index in indices:
            # If a batch has a prompt of a single token, CTranslate2 returns the other prompts as part of their results.
            is_single_token = prompts[index].size - prefix_length == 1
            groups[prompts[index].max_new_tokens, is_single_token].append(index)
        for remaining in groups.values():
            while remaining:
                longest = prompts[remaining[0]].size
                full_batch_size = min(self.max_batch_size, MAX_BATCH_PROMPT_TOKENS // longest)
                batch_size = max(int(full_batch_size * self.memory_share), 1)
                yield remaining[:batch_size]
                remaining = remaining[batch_size:]

    def _generate_batch(self, suffixes: list[list[str]], prefix: list[int], max_new_tokens: int) -> list[list[int]]:
        """Returns the new token ids for each prompt, given their shared prefix and the tokens that follow it."""
        options = {"beam_size": 1, "end_token": self.decoding.eos_token_ids, "return_end_token": True}
        if not self.task.is_decoder_only:
            results = self.engine.translate_batch(
                suffixes, max_decoding_length=max_new_tokens, min_decoding_length=0, max_input_length=0, **options
            )
            return [self.task.tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]
        if prefix:
            options |= {"static_prompt": self.ids_to_tokens(prefix), "cache_static_prompt": False}
        results = self.engine.generate_batch(
            suffixes, max_length=max_new_tokens, include_prompt_in_result=False, **options
        )
        return [result.sequences_ids[0] for result in results]

    def token_log_probabilities(self, prompts: Sequence[Prompt], tokens: Sequence[list[int]]) -> np.ndarray:
        # A `max_input_length` of 0 turns truncation off.
        options = {"max_batch_size": SCORING_BATCH_SIZE, "max_input_length": 0}
        if self.task.is_decoder_only:
            sequences = [self.ids_to_tokens(prompt.ids + ids) for prompt, ids in zip(prompts, tokens, strict=True)]
            results = self.engine.score_batch(sequences, **options)
            return np.array([result.log_probs[-len(tokens[0]) :] for result in results])
        sources = [self.ids_to_tokens(prompt.ids) for prompt in prompts]
        targets = [self.ids_to_tokens(ids) for ids in tokens]
        results = self.engine.score_batch(sources, targets, **options)
        return np.array([result.log_probs[: len(tokens[0])] for result in results])
