"""Generation through transformers' `generate`, which takes any language model and any argument."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparkhf.compat import quiet_transformers
from sparkhf.engine.batching import batches_by_tokens
from sparkhf.engine.generation.base import Generated, Generator
from sparkhf.tasks.generation.arguments import BEAM_ARGUMENTS, SPECIAL_TOKEN_ARGUMENTS
from sparkhf.tasks.generation.decoding import (
    Decoding,
    Prompt,
    restrict_logits,
)
from sparkhf.tasks.generation.label_tree import LabelTree, Path
from sparkhf.tasks.generation.task import GenerationTask

# The budget of a batch, which counts the tokens of its prompts and of their completions.
MAX_CPU_BATCH_TOKENS = 16_384
MAX_GPU_BATCH_TOKENS = 65_536
MAX_BATCH_SIZE = 64
# With these arguments, padding does not change a decoder-only model's text. Others count the padding towards the
# length of a sequence, or among the tokens that it already holds.
PADDING_SAFE_ARGUMENTS = {
    *SPECIAL_TOKEN_ARGUMENTS,
    *BEAM_ARGUMENTS,
    "min_new_tokens",
    "forced_eos_token_id",
    "suppress_tokens",
    "renormalize_logits",
}
# These arguments read the encoder's input ids, and so would see their padding.
ENCODER_INPUT_ARGUMENTS = {"encoder_repetition_penalty", "encoder_no_repeat_ngram_size"}
# With any of these arguments, each prompt is generated alone.
UNBATCHED_ARGUMENTS = {
    "guidance_scale",
    "prompt_lookup_num_tokens",
    "assistant_early_exit",
    "max_time",
    "token_healing",
}


class TransformersGenerator(Generator):
    """The generation backend that calls `model.generate`, on batches in which no prompt affects another's text.

    Args:
        task: The generation task.
        model: The transformers model, already on its device. Its `generation_config` is replaced.
        pads: Whether the model gives the same logits for a padded prompt.
        autocast: The dtype to run in under `torch.autocast`, or None for no autocast.
        may_shrink: Whether to try again with smaller batches after running out of memory.

    Attributes:
        pads_prompts: Whether both the model and the task's arguments allow prompts of different lengths in a batch.
        samples_beams: Whether the task uses beam sampling. That draws from torch's random generator, which is then
            seeded for each prompt.
    """

    def __init__(
        self, task: GenerationTask, model: Any, pads: bool, autocast: torch.dtype | None, may_shrink: bool = True
    ) -> None:
        from transformers import GenerationConfig

        super().__init__(task, may_shrink)
        decoding = self.decoding
        self.model = model
        self.autocast = autocast

        argument_names = decoding.arguments.keys()
        if task.is_decoder_only:
            padding_sensitive_arguments = argument_names - PADDING_SAFE_ARGUMENTS
        else:
            padding_sensitive_arguments = argument_names & ENCODER_INPUT_ARGUMENTS
        self.model_allows_padding = pads
        self.pads_prompts = pads and not padding_sensitive_arguments
        self.samples_beams = decoding.samples and decoding.num_beams > 1
        self.max_batch_size = 1 if self.samples_beams or argument_names & UNBATCHED_ARGUMENTS else MAX_BATCH_SIZE

        pad_token_id = decoding.arguments.get("pad_token_id")
        if pad_token_id is None or pad_token_id < 0:
            pad_token_id = decoding.eos_token_ids[0] if decoding.eos_token_ids else 0
        self.pad_token_id = pad_token_id
        self.special_token_ids = {name: decoding.arguments.get(name) for name in SPECIAL_TOKEN_ARGUMENTS}
        self.special_token_ids["pad_token_id"] = pad_token_id
        # The rest of the model's generation config can go, because `decoding` has already taken it in.
        model.generation_config = GenerationConfig(**self.special_token_ids)

    def generate(self, prompts: Sequence[Prompt]) -> list[Generated]:
        result_by_index: dict[int, Generated] = {}
        for batch in self._make_batches(prompts, self.pads_prompts, self.max_batch_size):
            results = self._generate_batch([prompts[index] for index in batch])
            result_by_index.update(zip(batch, results, strict=True))
        return [result_by_index[index] for index in range(len(prompts))]

    def token_log_probabilities(self, prompts: Sequence[Prompt], tokens: Sequence[list[int]]) -> np.ndarray:
        log_probabilities = np.zeros(np.shape(tokens), np.float32)
        max_batch_size = MAX_BATCH_SIZE if self.model_allows_padding else 1
        for batch in self._make_batches(prompts, self.model_allows_padding, max_batch_size):
            log_probabilities[batch] = self._score_batch(
                [prompts[index] for index in batch], forced_ids=[tokens[index] for index in batch]
            )
        return log_probabilities

    def _score_batch(self, prompts: list[Prompt], forced_ids: list[list[int]]) -> np.ndarray:
        """Returns the log-probabilities of `forced_ids` after the prompts, [prompts, length]."""
        log_probabilities = np.zeros(np.shape(forced_ids), np.float32)

        def record(step: int, scores: Tensor, step_ids: Tensor) -> None:
            log_probabilities[:, step] = scores.log_softmax(dim=1).gather(1, step_ids)[:, 0].cpu().numpy()

        self._force(prompts, forced_ids, record)
        return log_probabilities

    def label_log_probabilities(self, prompts: Sequence[Prompt], tree: LabelTree) -> np.ndarray:
        results = np.empty((len(prompts), tree.label_count), np.float32)
        short_prompts = [replace(prompt, max_new_tokens=tree.depth) for prompt in prompts]
        for batch in self._make_batches(short_prompts, self.model_allows_padding, MAX_BATCH_SIZE):
            results[batch] = self._walk_tree([prompts[index] for index in batch], tree)
        return results

    def _walk_tree(self, prompts: list[Prompt], tree: LabelTree) -> np.ndarray:
        """Takes the prompts down each branch of the tree. Not every model's cache can go back, so each is a call."""
        logits_by_path: dict[Path, np.ndarray] = {}

        def record(branch: Path, step: int, scores: Tensor, step_ids: Tensor) -> None:
            logits_by_path[branch[:step]] = scores[:, tree.children[branch[:step]]].float().cpu().numpy()

        for branch in reversed(tree.children):
            if branch not in logits_by_path:
                self._force(prompts, [[*branch, tree.children[branch][0]]] * len(prompts), partial(record, branch))
        return tree.log_probabilities(logits_by_path)

    def _force(
        self, prompts: list[Prompt], forced_ids: list[list[int]], record: Callable[[int, Tensor, Tensor], None]
    ) -> None:
        """Forces `generate` to produce `forced_ids`, and shows `record` each step's number, logits and forced ids."""
        length = len(forced_ids[0])
        steps = iter(range(length))

        def force_tokens(input_ids: Tensor, scores: Tensor) -> Tensor:
            step = next(steps)
            step_ids = torch.tensor([[ids[step]] for ids in forced_ids], device=scores.device)
            record(step, scores, step_ids)
            return torch.full_like(scores, -torch.inf).scatter_(1, step_ids, 0)

        # The EOS token is outside the vocabulary, so that no forced token ends a sequence.
        unused_id = self.task.vocab_size
        self._call_generate(prompts, [force_tokens], max_new_tokens=length, eos_token_id=unused_id)

    def _make_batches(self, prompts: Sequence[Prompt], pads: bool, max_batch_size: int) -> Iterator[list[int]]:
        """Yields the indices of each batch's prompts, which agree in `max_new_tokens` and, unless `pads`, in length.

        Each of a prompt's beams or samples counts towards `max_batch_size` and towards the budget of tokens.
        """
        full_budget = MAX_CPU_BATCH_TOKENS if self.model.device.type == "cpu" else MAX_GPU_BATCH_TOKENS
        sequences_per_prompt = max(self.decoding.num_beams, self.decoding.count)
        token_budget = int(self.memory_share * full_budget // sequences_per_prompt)
        max_prompts = max(max_batch_size // sequences_per_prompt, 1)

        indices_by_new_tokens = defaultdict(list)
        for index, prompt in enumerate(prompts):
            indices_by_new_tokens[prompt.max_new_tokens].append(index)
        for max_new_tokens, indices in indices_by_new_tokens.items():
            lengths = [prompts[index].size + max_new_tokens for index in indices]
            for positions in batches_by_tokens(lengths, token_budget, pads=True, ragged=pads):
                batch = [indices[position] for position in positions]
                for start in range(0, len(batch), max_prompts):
                    yield batch[start : start + max_prompts]

    def _generate_batch(self, prompts: list[Prompt]) -> list[Generated]:
        """Returns each prompt's completions. If any logit is NaN, it returns None for every prompt of the batch."""
        decoding = self.decoding
        # Without beams, sparkhf samples by itself, and a prompt is repeated in the batch for each of its samples.
        seeds = [seed for prompt in prompts for seed in prompt.seeds] if decoding.num_beams == 1 else []
        repeated_prompts = [prompt for prompt in prompts for _ in prompt.seeds] if seeds else prompts
        # The new tokens follow the padded prompt or, in an encoder-decoder, the decoder's start token.
        prompt_length = max(len(decoding.decoder_input_ids(prompt)) for prompt in prompts)
        processor = _SamplingProcessor(decoding, seeds, prompt_length)

        def has_stop_string(input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
            new_ids = input_ids[:, prompt_length:].tolist()
            return input_ids.new_tensor([decoding.has_stopped(ids) for ids in new_ids]).bool()

        with self._seed_torch(prompts[0].seeds[0]) if self.samples_beams else nullcontext():
            output_ids = self._call_generate(
                repeated_prompts,
                logits_processors=[processor],
                stopping_criteria=[has_stop_string] if decoding.stop_strings else [],
                max_new_tokens=prompts[0].max_new_tokens,
                **self._generate_arguments(),
            )
        completions = [self._strip_padding(ids) for ids in output_ids[:, prompt_length:].tolist()]
        if processor.has_seen_nan():
            return [None] * len(prompts)
        return [completions[start : start + decoding.count] for start in range(0, len(completions), decoding.count)]

    def _generate_arguments(self) -> dict[str, Any]:
        """Returns the task's keyword arguments for `generate`, which is left to sample only if there are beams."""
        decoding = self.decoding
        arguments = {
            **decoding.arguments,
            **self.special_token_ids,
            "num_beams": decoding.num_beams,
            "do_sample": self.samples_beams,
        }
        if decoding.num_beams > 1:
            arguments["num_return_sequences"] = decoding.count
        if self.samples_beams:
            arguments |= {name: value for name, value in decoding.sampling_arguments.items() if value is not None}
        return arguments

    @contextmanager
    def _seed_torch(self, seed: int) -> Iterator[None]:
        """Seeds torch's random generators while the block runs, and then restores their state."""
        gpus = [self.model.device] if self.model.device.type == "cuda" else []
        with torch.random.fork_rng(gpus):
            torch.manual_seed(seed)
            yield

    def _strip_padding(self, ids: list[int]) -> list[int]:
        """Returns a completion up to and including its first EOS token or stop string, after which `generate` pads."""
        for length, token in enumerate(ids, 1):
            if token in self.decoding.eos_token_ids or self.decoding.has_stopped(ids[:length]):
                return ids[:length]
        return ids

    def _call_generate(
        self,
        prompts: list[Prompt],
        logits_processors: list[Any],
        stopping_criteria: Sequence[Any] = (),
        **arguments: Any,
    ) -> Tensor:
        """Pads the prompts, on the left for a decoder-only model, and returns the output of `model.generate`."""
        from transformers import LogitsProcessorList, StoppingCriteriaList

        device = self.model.device
        lengths = np.array([prompt.size for prompt in prompts])
        mask = np.arange(lengths.max()) < lengths[:, None]
        if self.task.is_decoder_only:
            mask = mask[:, ::-1]
        input_ids = np.full(mask.shape, self.pad_token_id)
        input_ids[mask] = np.concatenate([prompt.ids for prompt in prompts])
        if arguments.get("token_healing"):
            arguments["tokenizer"] = self.task.tokenizer
        with (
            torch.autocast(device.type, self.autocast) if self.autocast else nullcontext(),
            quiet_transformers(),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            return self.model.generate(
                input_ids=torch.from_numpy(input_ids).to(device),
                attention_mask=torch.from_numpy(mask.astype(np.int64, order="C")).to(device),
                logits_processor=LogitsProcessorList(logits_processors),
                stopping_criteria=StoppingCriteriaList(stopping_criteria),
                **arguments,
            )


class _SamplingProcessor:
    """A logits processor for a single call of `generate`. It applies the task's constraint, samples, and looks for NaN.

    It samples by ruling out every token but the sampled one, which greedy search then has to pick. So a sequence's
    samples depend only on its seed, and not on the rest of its batch.

    Args:
        decoding: The task's arguments of generation.
        seeds: The seed of each sequence in the batch, or an empty list if this processor is not to sample.
        prompt_length: How many columns of `input_ids` come before the new tokens.
    """

    def __init__(self, decoding: Decoding, seeds: list[int], prompt_length: int) -> None:
        self.decoding = decoding
        self.seeds = seeds
        self.prompt_length = prompt_length
        self.constraint_states: dict[int, Any] | None = None
        if decoding.constraint:
            self.constraint_states = defaultdict(decoding.constraint.start)
        # The flags stay on the device, so that a decode step does not wait for them.
        self.nan_flags: list[Tensor] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.nan_flags.append(scores.isnan().any())
        new_ids = input_ids[:, self.prompt_length :]
        if (states := self.constraint_states) is not None:
            allowed_tokens = [states[index](ids) for index, ids in enumerate(new_ids.tolist())]
            scores = torch.cat(list(map(restrict_logits, scores.split(1), allowed_tokens)))
        if self.seeds:
            tokens = self.decoding.sampler(scores, self.seeds, steps=[new_ids.shape[1]] * len(self.seeds))
            scores = torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0)
        return scores

    def has_seen_nan(self) -> bool:
        return bool(torch.stack(self.nan_flags).any())
