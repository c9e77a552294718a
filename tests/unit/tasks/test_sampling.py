"""Sampling for a whole batch draws the tokens that sparkhf 0.1.0 drew row by row."""

import numpy as np
import pytest
import torch

from sparkhf.tasks.generation.sampling import DEFAULT_SAMPLING_ARGUMENTS, WARPERS, Sampler, build_warpers


def mix(bits):
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def sample_alone(logits, arguments, seed, step):
    """Returns the token for one row, with transformers' warpers on all logits and with NumPy's unsigned integers."""
    logits = logits[None]
    for warper in build_warpers(arguments):
        logits = warper(None, logits)
    bits = mix(mix(np.arange(logits.shape[1], dtype=np.uint64) + np.uint64(step << 32)) ^ np.uint64(seed))
    uniform = ((bits >> np.uint64(12)) + 0.5) / 2.0**52
    return int(np.argmax(logits[0].numpy() - np.log(-np.log(uniform))))


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"temperature": 0.6, "top_p": 0.9},
        {"top_k": 5, "min_p": 0.2},
        {"typical_p": 0.7, "eta_cutoff": 0.01},
        {"top_k": 0},
        {"top_k": 0, "temperature": 1.5, "top_p": 0.6},
        {"top_k": 0, "top_p": 0.0},
        {"top_k": 0, "top_p": 0.8, "min_p": 0.01},
    ],
)
def test_seeded_tokens_are_those_of_each_row_alone(given):
    arguments = {**dict.fromkeys(WARPERS), **DEFAULT_SAMPLING_ARGUMENTS, **given}
    logits = 2 * torch.randn(160, 1000, generator=torch.Generator().manual_seed(0))
    # Half precision gives ties. Among those that "top_p" cuts through, transformers' choice is up to torch's sort.
    if "top_p" not in given:
        logits[:40] = logits[:40].bfloat16().float()
        logits[40:80] = (logits[40:80] / 4).round()
    # A constraint leaves few tokens.
    logits[80:100, 3:] = -torch.inf
    seeds = np.random.default_rng(0).integers(0, 2**64, len(logits), np.uint64).tolist()
    steps = range(len(logits))
    expected = [sample_alone(row, arguments, seed, step) for row, seed, step in zip(logits, seeds, steps, strict=True)]
    assert Sampler(arguments)(logits, seeds, steps).tolist() == expected
