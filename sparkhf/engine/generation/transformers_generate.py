"""Any language model and any argument, through transformers' own `generate`."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparkhf.compat import quiet_transformers
from sparkhf.engine.batching import batches_by_tokens
from sparkhf.engine.generation.base import Generated, Generator
from sparkhf.tasks.generation.decoding import BEAM_ARGUMENTS, SPECIAL_TOKEN_ARGUMENTS, Prompt, restrict_logits
from sparkhf.tasks.generation.task import GenerationTask

# Of prompts and their answers in a batch, for each thread of a CPU or for a GPU.
CPU_TOKENS = 16_384
GPU_TOKENS = 65_536
MOST_ROWS = 64
# Padding changes nothing for these arguments. Others count it to a decoder's length, or to what a row has said.
WITH_PADDING = {
    *SPECIAL_TOKEN_ARGUMENTS,
    *BEAM_ARGUMENTS,
    "min_new_tokens",
    "forced_eos_token_id",
    "suppress_tokens",
    "renormalize_logits",
}
READ_THE_SOURCE = {"encoder_repetition_penalty", "encoder_no_repeat_ngram_size"}
ONE_AT_A_TIME = {"guidance_scale", "prompt_lookup_num_tokens", "assistant_early_exit", "max_time", "token_healing"}


class TransformersGenerator(Generator):
    def __init__(
        self, task: GenerationTask, model: Any, pads: bool, autocast: torch.dtype | None, may_shrink: bool = True
    ) -> None:
        from transformers import GenerationConfig

        super().__init__(task, may_shrink)
        decoding = self.decoding
        names = self.decoding.arguments.keys()
        self.model = model
        self.autocast = autocast
        self.may_pad = pads
        self.pads = pads and not (names - WITH_PADDING if task.is_decoder_only else names & READ_THE_SOURCE)
        # Beams are sampled by torch's generator, which is seeded for each prompt.
        self.samples_beams = decoding.samples and decoding.beams > 1
        self.rows = 1 if self.samples_beams or names & ONE_AT_A_TIME else MOST_ROWS
        padding = decoding.arguments.get("pad_token_id")
        self.padding = padding if padding is not None and padding >= 0 else next(iter(decoding.eos_token_ids), 0)
        self.marks = {
            **{name: decoding.arguments.get(name) for name in SPECIAL_TOKEN_ARGUMENTS},
            "pad_token_id": self.padding,
        }
        model.generation_config = GenerationConfig(**self.marks)  # Decoding has taken in the model's own

    def generate(self, prompts: Sequence[Prompt]) -> list[Generated]:
        done: dict[int, Generated] = {}
        for batch in self._batches(prompts, self.pads, self.rows):
            done.update(zip(batch, self._generate([prompts[index] for index in batch]), strict=True))
        return [done[index] for index in range(len(prompts))]

    def token_log_probabilities(self, prompts: Sequence[Prompt], tokens: Sequence[list[int]]) -> np.ndarray:
        lines = np.zeros(np.shape(tokens), np.float32)
        for batch in self._batches(prompts, self.may_pad, MOST_ROWS if self.may_pad else 1):
            steps = iter(range(lines.shape[1]))

            def force(_: Tensor, scores: Tensor, batch: list[int] = batch, steps: Iterator[int] = steps) -> Tensor:
                step = next(steps)
                column = torch.tensor([[tokens[index][step]] for index in batch], device=scores.device)
                lines[batch, step] = scores.log_softmax(dim=1).gather(1, column)[:, 0].cpu().numpy()
                return torch.full_like(scores, -torch.inf).scatter_(1, column, 0)

            # An end token that no model has, so that none of the forced ones ends a row.
            never = self.model.config.vocab_size
            self._call([prompts[index] for index in batch], [force], max_new_tokens=lines.shape[1], eos_token_id=never)
        return lines

    def _batches(self, prompts: Sequence[Prompt], pads: bool, rows: int) -> Iterator[list[int]]:
        budget = self.share * (CPU_TOKENS if self.model.device.type == "cpu" else GPU_TOKENS)
        copies = max(self.decoding.beams, self.decoding.count)
        groups = defaultdict(list)
        for index, prompt in enumerate(prompts):
            groups[prompt.max_new_tokens].append(index)
        for most, group in groups.items():
            sizes = [prompts[index].size + most for index in group]
            for batch in batches_by_tokens(sizes, int(budget // copies), pads=True, ragged=pads):
                step = max(rows // copies, 1)
                yield from ([group[place] for place in batch[at : at + step]] for at in range(0, len(batch), step))

    def _generate(self, prompts: list[Prompt]) -> list[Generated]:
        decoding = self.decoding
        count = self.decoding.count
        arguments = {**decoding.arguments, **self.marks, "num_beams": decoding.beams, "do_sample": self.samples_beams}
        draws = [draw for prompt in prompts for draw in prompt.draws] if decoding.beams == 1 else []
        if decoding.beams > 1:
            arguments["num_return_sequences"] = count
        if self.samples_beams:
            arguments |= {name: value for name, value in decoding.warps.items() if value is not None}
        rows = [prompt for prompt in prompts for _ in (prompt.draws if draws else [None])]
        skipped = max(len(decoding.before(prompt)) for prompt in prompts)
        allowed = defaultdict(decoding.constraint.start) if decoding.constraint else None  # type: ignore[var-annotated]
        broken: list[Tensor] = []

        def choose(read: Tensor, scores: Tensor) -> Tensor:
            broken.append(scores.isnan().any())
            if allowed is None and not draws:
                return scores
            lines = list(scores.split(1))
            for row, ids in enumerate(read[:, skipped:].tolist()):
                if allowed is not None:
                    lines[row] = restrict_logits(lines[row], allowed[row](ids))
                if draws:
                    lines[row] = restrict_logits(
                        torch.zeros_like(lines[row]), [decoding.sample(lines[row], draws[row], len(ids))]
                    )
            return torch.cat(lines)

        def has_stopped(read: Tensor, scores: Any, **_: Any) -> Tensor:
            return read.new_tensor([decoding.has_stopped(ids) for ids in read[:, skipped:].tolist()]).bool()

        with self._seeded(prompts[0].draws[0]) if self.samples_beams else nullcontext():
            stops = [has_stopped] if decoding.stops else []
            output = self._call(rows, [choose], stops, max_new_tokens=prompts[0].max_new_tokens, **arguments)
        texts = [self._trimmed(ids) for ids in output[:, skipped:].tolist()]
        if torch.stack(broken).any():
            return [None] * len(prompts)
        return [texts[at : at + count] for at in range(0, len(texts), count)]

    @contextmanager
    def _seeded(self, draw: int) -> Iterator[None]:
        with torch.random.fork_rng([self.model.device] if self.model.device.type == "cuda" else []):
            torch.manual_seed(draw)
            yield

    def _trimmed(self, ids: list[int]) -> list[int]:
        """Without the padding that follows a row's end."""
        ends = (
            n
            for n, token in enumerate(ids, 1)
            if token in self.decoding.eos_token_ids or self.decoding.has_stopped(ids[:n])
        )
        return ids[: next(ends, len(ids))]

    def _call(
        self, prompts: list[Prompt], processors: list[Any], stops: Sequence[Any] = (), **arguments: Any
    ) -> Tensor:
        from transformers import LogitsProcessorList, StoppingCriteriaList

        lengths = np.array([prompt.size for prompt in prompts])
        real = np.arange(lengths.max()) < lengths[:, None]
        real = real[:, ::-1] if self.task.is_decoder_only else real
        ids = np.full(real.shape, self.padding)
        device = self.model.device
        ids[real] = np.concatenate([prompt.ids for prompt in prompts])
        with (
            torch.autocast(device.type, self.autocast) if self.autocast else nullcontext(),
            quiet_transformers(),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            return self.model.generate(
                input_ids=torch.from_numpy(ids).to(device),
                attention_mask=torch.from_numpy(real.astype(np.int64, order="C")).to(device),
                logits_processor=LogitsProcessorList(processors),
                stopping_criteria=StoppingCriteriaList(stops),
                **({"tokenizer": self.task.tokenizer} if arguments.get("token_healing") else {}),
                **arguments,
            )
