"""Which GPU a task takes, how much of it, and how the cluster's GPUs size a job."""

import json
import multiprocessing
import os

import pytest
import torch

from sparkhf import UsageError
from sparkhf.engine.forward.injection import extension_build_lock
from sparkhf.engine.runner import MAX_GPU_TOKENS, is_out_of_memory, tokens_that_fit
from sparkhf.engine.runtime import devices
from sparkhf.engine.runtime.devices import CPU, Gpu, choose_device, torch_index_of_gpu
from sparkhf.spark.cluster.resources import slots_per_executor
from tests.helpers.reference import ROOT
from tests.helpers.spark.commands import run

FIND_GPUS = ROOT / "conf/spark/find-gpus.sh"


def gpus(count):
    return [Gpu("T4", f"u{number}", 7, 16 << 30) for number in range(count)]


@pytest.mark.parametrize(
    ("address", "mask", "visible", "index"),
    [
        ("2", None, 4, 2),
        ("2", "0,1,2,3", 4, 2),
        ("3", "2, 3", 2, 1),
        ("1", "3,1,0", 3, 1),
        ("0", "3,1,0", 3, 2),
        ("3", "3", 1, 0),
        ("3", None, 1, 0),
        ("GPU-u2", None, 4, 2),
        ("MIG-b", "MIG-a,MIG-b", 2, 1),
        ("1", "GPU-u0,GPU-u1", 2, 1),
    ],
)
def test_task_takes_the_gpu_that_spark_named(address, mask, visible, index):
    assert torch_index_of_gpu(address, mask, gpus(visible)) == index


@pytest.mark.parametrize(("address", "mask"), [("0", "2,3"), ("5", None), ("GPU-other", None)])
def test_gpu_that_is_hidden_is_an_error_and_not_another_tasks(address, mask):
    with pytest.raises(UsageError, match=f"Spark gave this task GPU {address}"):
        torch_index_of_gpu(address, mask, gpus(2))


def test_gpu_shares_and_local_ranks(monkeypatch):
    monkeypatch.delenv(devices.VISIBLE_DEVICES, raising=False)
    monkeypatch.setattr(devices, "visible_gpus", lambda: gpus(4))
    quarter = choose_device("auto", "3", 0.25)
    assert (quarter.index, quarter.share, quarter.torch_device) == (3, 0.25, torch.device("cuda:3"))
    ranks = [choose_device("cuda", local_rank_and_size=(rank, 6)) for rank in range(6)]
    assert [(rank.index, rank.share) for rank in ranks] == [(index, 0.5) for index in (0, 1, 2, 3, 0, 1)]
    assert choose_device("cpu", "3") == CPU


def test_unscheduled_workers_share_the_gpus_by_their_number_and_not_by_the_cores(monkeypatch, tmp_path):
    monkeypatch.setenv("SPARKHF_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(devices, "visible_gpus", lambda: gpus(2))
    monkeypatch.setattr(devices, "_claim_process_number", lambda: (0, None))
    assert [choose_device("auto", workers_on_node=workers).share for workers in (1, 2, 8)] == [1, 1, 0.25]


def _report_gpu(answers, release):
    answers.put(choose_device("auto").index)
    release.wait(60)


def test_unscheduled_workers_spread_and_a_new_one_takes_a_dead_ones_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("SPARKHF_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(devices, "visible_gpus", lambda: gpus(3))
    context = multiprocessing.get_context("fork")
    answers = context.SimpleQueue()
    workers = [context.Process(target=_report_gpu, args=(answers, context.Event())) for _ in range(5)]
    taken = []
    for number, worker in enumerate(workers):
        if number == 4:
            workers[1].kill()
            workers[1].join()
        worker.start()
        taken.append(answers.get())
    for worker in workers:
        worker.kill()
    assert taken == [0, 1, 2, 0, 1]


def test_gpu_that_torch_cannot_see_is_never_passed_over_in_silence(monkeypatch, tmp_path):
    monkeypatch.delenv(devices.VISIBLE_DEVICES, raising=False)
    monkeypatch.setattr(devices, "visible_gpus", list)
    monkeypatch.setattr(devices, "DEVICE_FILES", tmp_path)
    assert choose_device("auto") == CPU
    with pytest.raises(UsageError, match="Spark gave this task GPU 1, but torch sees no GPU"):
        choose_device("auto", "1")
    (tmp_path / "nvidia0").touch()
    assert "a GPU that torch cannot see" in choose_device("auto").warning
    monkeypatch.setenv(devices.VISIBLE_DEVICES, "")
    assert choose_device("auto") == CPU


def test_budget_follows_free_memory():
    assert tokens_that_fit(1 << 30, 1024, "fp16") == 2 * tokens_that_fit(1 << 30, 1024, "fp32") == 16_384
    assert tokens_that_fit(80 << 30, 768, "bf16") == MAX_GPU_TOKENS
    assert tokens_that_fit(-5, 768, "bf16") > 0


def test_what_counts_as_a_lack_of_memory():
    assert is_out_of_memory(torch.cuda.OutOfMemoryError())
    assert is_out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"))
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))


@pytest.mark.parametrize(
    ("executor", "slots"),
    [((16, 1, 0, 0), 16), ((16, 1, 4, 1), 4), ((16, 1, 2, 0.3), 6), ((8, 4, 1, 0.25), 2), ((0, 1, 4, 2), 2)],
)
def test_slots_of_executors_that_are_still_to_come(executor, slots):
    assert slots_per_executor(*executor) == slots


@pytest.mark.parametrize(
    ("mask", "addresses"), [(None, ["0", "1"]), ("3,GPU-a", ["3", "GPU-a"]), ("", []), ("2,-1,0", ["2"])]
)
def test_discovery_script(tmp_path, monkeypatch, mask, addresses):
    monkeypatch.delenv(devices.VISIBLE_DEVICES, raising=False)
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf '0\\n1\\n'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    environment = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        **({} if mask is None else {devices.VISIBLE_DEVICES: mask}),
    }
    assert json.loads(run([FIND_GPUS], tmp_path, **environment).stdout) == {"name": "gpu", "addresses": addresses}


def test_killed_kernel_build_does_not_block_the_next(tmp_path, monkeypatch):
    from filelock import FileLock, Timeout

    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    (tmp_path / "kernel").mkdir()
    (tmp_path / "kernel/lock").touch()
    with extension_build_lock("kernel"):
        assert not (tmp_path / "kernel/lock").exists()
        with pytest.raises(Timeout):
            FileLock(tmp_path / "kernel.lock").acquire(timeout=0)
