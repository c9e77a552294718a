"""Tests that need only torch and transformers. Most run twice: on a GPU, and on the CPU with a GPU's code paths."""

import pytest
import torch

from sparkhf.engine.runtime.devices import choose_device
from tests.helpers.bare_engine import GpuOnCpu


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def gpu():
    return choose_device("cuda", local_rank_and_size=(0, 1))


@pytest.fixture(params=["rehearsal", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Returns a real GPU or, in a rehearsal, a CPU that takes a GPU's code paths."""
    return request.getfixturevalue("gpu") if request.param == "cuda" else GpuOnCpu()
