"""The state of the sequences that continuous batching generates, and the choice of their next tokens."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sparkhf.tasks.generation.constraints import AllowedTokens
from sparkhf.tasks.generation.decoding import Decoding, Prompt, restrict_logits


@dataclass
class Completion:
    """A sequence that is being generated. A prompt has a completion for each text that it is to give.

    Attributes:
        seed: What decides this completion's samples, or None if it does not sample.
        last_token: The token that the model reads in the next decode step.
        logits_processors: transformers' processors for this sequence. They are kept only while it has a slot.
        allowed_tokens: The state of the task's constraint, if there is any. It is kept only as long.
        ids: The tokens that were generated so far.
        overflowed: Whether the greatest logit of the last decode step was infinite or NaN.
    """

    prompt: Prompt
    seed: int | None
    last_token: int = 0
    logits_processors: list[Any] = field(default_factory=list)
    allowed_tokens: AllowedTokens | None = None
    ids: list[int] = field(default_factory=list)
    overflowed: bool = False
    is_finished: bool = False

    def begin(self, decoding: Decoding, device: torch.device) -> None:
        """Sets the completion up for its first decode step. It forgets any tokens of an earlier attempt."""
        self.last_token = decoding.decoder_input_ids(self.prompt)[-1]
        self.ids = []
        self.is_finished = False
        if not decoding.is_greedy:
            self.logits_processors = decoding.build_logits_processors(self.prompt, device)
            self.allowed_tokens = decoding.constraint.start() if decoding.constraint else None

    def append(self, token: int, overflowed: bool, decoding: Decoding) -> None:
        self.ids.append(token)
        self.last_token = token
        self.overflowed = overflowed
        has_ended = token in decoding.eos_token_ids or len(self.ids) == self.prompt.max_new_tokens
        self.is_finished = has_ended or overflowed or decoding.has_stopped(self.ids)
        if self.is_finished:
            self.logits_processors = []
            self.allowed_tokens = None


def append_next_tokens(running: list[Completion], logits: Tensor, decoding: Decoding) -> None:
    """Picks the next token of each completion from `logits`, [len(running), vocab_size], which it may change.

    The logits stay on their device, and only the tokens leave it.
    """
    if decoding.is_greedy:
        tokens = _argmax(logits)
        is_finite = logits.gather(1, tokens[:, None])[:, 0].isfinite()
    else:
        is_finite = logits.amax(dim=1).isfinite()
        for completion, scores in zip(running, logits.split(1), strict=True):
            _apply_own_rules(completion, scores, decoding)
        if decoding.samples:
            seeds = [completion.seed or 0 for completion in running]
            tokens = decoding.sampler(logits, seeds, steps=[len(completion.ids) for completion in running])
        else:
            tokens = _argmax(logits)
    for completion, token, has_finite_logits in zip(running, tokens.tolist(), is_finite.tolist(), strict=True):
        completion.append(token, not has_finite_logits, decoding)


def _argmax(logits: Tensor) -> Tensor:
    # NumPy's argmax is several times as quick as torch's on a CPU. Both take NaN for the greatest value.
    return torch.from_numpy(logits.numpy().argmax(axis=1)) if logits.is_cpu else logits.argmax(dim=1)


def _apply_own_rules(completion: Completion, scores: Tensor, decoding: Decoding) -> None:
    """Applies the completion's logits processors and its constraint to its `scores`, [1, vocab_size], in place."""
    changed = scores
    if completion.logits_processors:
        ids = decoding.decoder_input_ids(completion.prompt) + completion.ids
        input_ids = torch.tensor([ids], device=scores.device)
        for processor in completion.logits_processors:
            changed = processor(input_ids, changed)
    if completion.allowed_tokens:
        changed = restrict_logits(changed, completion.allowed_tokens(completion.ids))
    if changed is not scores:
        scores.copy_(changed)
