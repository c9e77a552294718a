"""Times sampling for a batch, beside a decode step of the large model and beside transformers' own sampling."""

from contextlib import ExitStack
from functools import partial

import torch

from benchmarks.common import print_table, time_call
from benchmarks.llm.large_model import make_large_model, open_scorer
from sparkhf.engine.generation.kv_cache import CacheSize
from sparkhf.tasks.generation.sampling import DEFAULT_SAMPLING_ARGUMENTS, WARPERS, Sampler, build_warpers

BATCH_SIZE = 64
REPEATS = 3
CASES = ({"temperature": 0.6, "top_p": 0.9}, {"top_k": 0}, {"top_k": 0, "top_p": 0.9})


def _fastest_seconds(function):
    return min(time_call(function) for _ in range(REPEATS))


def _sample_as_transformers(warpers, logits):
    for warper in warpers:
        logits = warper(None, logits)
    return torch.multinomial(logits.softmax(dim=1), 1)


@torch.inference_mode()
def run(scratch, data):
    with ExitStack() as cleanup:
        caches = open_scorer(make_large_model(scratch), cleanup, backend="packed").runner.caches
        cache = caches.allocate([], CacheSize(BATCH_SIZE, REPEATS + 1))
        step = partial(cache.decode_step, list(range(BATCH_SIZE)))
        step_seconds = _fastest_seconds(step)
        logits = step()
    rows = []
    for arguments in CASES:
        all_arguments = {**dict.fromkeys(WARPERS), **DEFAULT_SAMPLING_ARGUMENTS, **arguments}
        sampler = Sampler(all_arguments)
        seconds = _fastest_seconds(partial(sampler, logits, range(BATCH_SIZE), [0] * BATCH_SIZE))
        peer_seconds = _fastest_seconds(partial(_sample_as_transformers, build_warpers(all_arguments), logits))
        per_token = [f"{1000 * each / BATCH_SIZE:.2f} ms" for each in (peer_seconds, seconds)]
        rows.append([f"`{arguments}`", *per_token, f"{seconds / step_seconds:.1%}"])
    print(f"\nA decode step of {BATCH_SIZE} sequences takes {step_seconds:.2f} s.")
    print_table(["Sampling", "transformers, a token", "sparkhf, a token", "Share of a step"], rows)
