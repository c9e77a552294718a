"""Gradients in 8 bits. Real ranks are in tests/distributed/test_launchers.py."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparkhf.distributed import codec
from sparkhf.distributed.compression import CompressedExchange
from tests.helpers.training import single_process_group


def round_trip(rows, quantile=0.99):
    """Returns the rows after encoding and decoding, and the residual that encoding left."""
    left = rows.clone()
    return codec.decode(codec.encode(left, quantile), torch.empty_like(rows)), left


@given(st.integers(0, 99), st.floats(0.5, 1), st.integers(-15, 15), st.floats(0, 1))
def test_what_is_sent_and_what_is_left_make_the_whole(seed, quantile, magnitude, density):
    chance = torch.Generator().manual_seed(seed)
    rows = torch.randn(3, codec.ROW_LENGTH, generator=chance) ** 3 * 10.0**magnitude
    rows *= torch.rand(rows.shape, generator=chance) < density
    sent, left = round_trip(rows, quantile)
    assert (sent + left - rows).abs().max() <= 1e-6 * rows.abs().max()
    assert (sent[rows == 0] == 0).all()
    assert (left.abs().amax(dim=1) <= 0.76 * rows.abs().amax(dim=1)).all()


def test_rows_are_clipped_at_the_quantile_and_use_all_quantized_values():
    rows = torch.randn(4, codec.ROW_LENGTH, generator=torch.Generator().manual_seed(0))
    sent, _ = round_trip(rows, 0.95)
    assert sent.abs().amax(dim=1).numpy() == pytest.approx(np.quantile(rows.abs(), 0.95, axis=1, method="nearest"))
    assert len(sent[0].unique()) > 200


@pytest.mark.parametrize("bad", [float("inf"), float("nan")])
def test_overflow_shows_on_every_rank_and_spoils_no_later_step(bad):
    rows = torch.ones(2, codec.ROW_LENGTH)
    rows[0, 5] = bad
    mean, left = codec.average(codec.encode(rows, 0.99), ranks=2)
    assert not codec.decode(mean, torch.empty(1, codec.ROW_LENGTH)).isfinite().any()
    assert rows.isfinite().all() and left.isfinite().all()


def simulated_errors(ranks, steps=30):
    """Returns the relative errors of the first step's mean, and of the sum of all steps' means."""
    chance = torch.Generator().manual_seed(0)
    signal = torch.randn(ranks, codec.ROW_LENGTH, generator=chance)
    owed = torch.zeros(ranks, ranks, codec.ROW_LENGTH)
    given = []
    true = []
    for _ in range(steps):
        gradients = signal + 3 * torch.randn(owed.shape, generator=chance)
        mean, left = codec.average(codec.encode(owed.add_(gradients).flatten(0, 1), 0.99), ranks)
        owed[range(ranks), range(ranks)] += ranks * left
        given.append(codec.decode(mean, torch.empty_like(signal)))
        true.append(gradients.mean(dim=0))
    return [float((a - b).norm() / b.norm()) for a, b in ((given[0], true[0]), (sum(given), sum(true)))]


def test_error_does_not_grow_up_to_64_ranks_and_does_not_add_up_over_steps():
    (first_of_2, _) = simulated_errors(2)
    (first, total) = simulated_errors(64)
    assert first <= first_of_2 < 0.06
    assert total < first / 10


def test_residuals_of_another_number_of_ranks_are_taken_over_as_their_mean(tmp_path):
    exchange = CompressedExchange(torch.nn.Linear(40, 40), single_process_group(), 0.99)
    for rank in range(3):
        torch.save([torch.full((6, codec.ROW_LENGTH), float(rank))], tmp_path / f"residual-{rank}.pt")
    exchange.load(tmp_path)
    assert torch.allclose(exchange.buckets[0].residual, torch.ones(3, codec.ROW_LENGTH))
