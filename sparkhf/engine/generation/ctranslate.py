"""Greedy generation through CTranslate2, from a copy of the model that each node converts once."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sparkhf.compat import quiet_transformers
from sparkhf.engine.generation.base import MIN_PREFIX_TOKENS, Generated, Generator, group_by_prefix
from sparkhf.engine.model import CACHE_VERSION, LocalModel
from sparkhf.engine.runtime import node_cache
from sparkhf.tasks.generation.decoding import SPECIAL_TOKEN_ARGUMENTS, Prompt
from sparkhf.tasks.generation.task import GenerationTask

COMPUTE_TYPES = {"fp32": "float32", "int8": "int8", "bf16": "bfloat16", "fp16": "float16"}
CPU_ROWS = 64
GPU_ROWS = 256
BATCH_TOKENS = 16_384


def why_ctranslate2_cannot_run(task: GenerationTask) -> str | None:
    if not find_spec("ctranslate2"):
        return 'it is not installed (pip install "sparkhf[ctranslate2]")'
    return why_not_greedy(task)


def why_not_greedy(task: GenerationTask) -> str | None:
    """Its beams, penalties and samples are not those of transformers."""
    decoding = task.decoding
    if decoding.is_greedy and not decoding.stops:
        return None
    uses = {"sampling": decoding.samples, "beams": decoding.beams > 1, "a constraint": decoding.constraint}
    uses |= {
        "stop_strings": decoding.stops,
        **dict.fromkeys(sorted(decoding.arguments.keys() - set(SPECIAL_TOKEN_ARGUMENTS)), True),
    }
    return f"it runs only plain greedy search, without {', '.join(name for name, used in uses.items() if used)}"


def supported_precisions(device_kind: str) -> list[str]:
    import ctranslate2

    supported = ctranslate2.get_supported_compute_types(device_kind)
    return [precision for precision, name in COMPUTE_TYPES.items() if name in supported]


def converted(model: LocalModel) -> Path:
    def convert(folder: Path) -> None:
        from ctranslate2.converters import TransformersConverter

        class FromMemory(TransformersConverter):  # left to itself, it keeps the files' half precision
            def load_model(self, *_: Any, **__: Any) -> Any:
                return model.load()

            def load_tokenizer(self, *_: Any, **__: Any) -> Any:
                return copy.deepcopy(model.parts.tokenizer)

        with quiet_transformers():
            FromMemory(str(model.parts.folder), trust_remote_code=model.spec.trust_remote_code).convert(
                str(folder / "model")
            )

    release = version("ctranslate2").replace(".", "_")
    return node_cache.get_or_create(f"ctranslate{CACHE_VERSION}-{release}-{model.spec.files}", convert) / "model"


class CTranslate2Generator(Generator):
    def __init__(self, model: LocalModel, task: GenerationTask, precision: str, on_cpu: bool) -> None:
        import ctranslate2

        super().__init__(task)
        index = None if on_cpu else model.device.index
        self.rows = CPU_ROWS if index is None else GPU_ROWS
        self.engine = (ctranslate2.Generator if task.is_decoder_only else ctranslate2.Translator)(
            str(converted(model)),
            device="cpu" if index is None else "cuda",
            device_index=index or 0,
            compute_type=COMPUTE_TYPES[precision],
            intra_threads=torch.get_num_threads(),
        )
        self.names = task.tokenizer.convert_ids_to_tokens

    def generate(self, prompts: Sequence[Prompt]) -> list[Generated]:
        done: dict[int, Generated] = {}
        for opening, group in group_by_prefix(prompts, self.task.is_decoder_only):
            opening = opening if len(opening) >= MIN_PREFIX_TOKENS else []
            by_most = defaultdict(list)
            for index in group:
                # In a batch with a prompt of one token, it would give back the others' prompts too.
                by_most[prompts[index].max_new_tokens, prompts[index].size - len(opening) == 1].append(index)
            for (most, _), rest in by_most.items():
                while rest:
                    rows = max(int(min(self.rows, BATCH_TOKENS // prompts[rest[0]].size) * self.share), 1)
                    batch = rest[:rows]
                    rest = rest[rows:]
                    tokens = [self.names(prompts[index].ids[len(opening) :]) for index in batch]
                    done.update(zip(batch, ([ids] for ids in self._run(tokens, opening, most)), strict=True))
        return [done[index] for index in range(len(prompts))]

    def _run(self, tokens: list[list[str]], opening: list[int], most: int) -> list[list[int]]:
        how = {"beam_size": 1, "end_token": self.decoding.eos_token_ids, "return_end_token": True}
        if not self.task.is_decoder_only:
            results = self.engine.translate_batch(
                tokens, max_decoding_length=most, min_decoding_length=0, max_input_length=0, **how
            )
            return [self.task.tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]
        how |= {"static_prompt": self.names(opening), "cache_static_prompt": False} if opening else {}
        results = self.engine.generate_batch(tokens, max_length=most, include_prompt_in_result=False, **how)
        return [result.sequences_ids[0] for result in results]

    def token_log_probabilities(self, prompts: Sequence[Prompt], tokens: Sequence[list[int]]) -> np.ndarray:
        if self.task.is_decoder_only:
            whole = [self.names(prompt.ids + own) for prompt, own in zip(prompts, tokens, strict=True)]
            return np.array(
                [
                    one.log_probs[-len(tokens[0]) :]
                    for one in self.engine.score_batch(whole, max_batch_size=8, max_input_length=0)
                ]
            )
        sources = [self.names(prompt.ids) for prompt in prompts]
        targets = list(map(self.names, tokens))
        scored = self.engine.score_batch(sources, targets, max_batch_size=8, max_input_length=0)
        return np.array([one.log_probs[: len(tokens[0])] for one in scored])
