"""The cache of model files that the workers of a node share."""

import os
import signal
import subprocess
import sys
import time

import pytest

from sparkhf.engine.runtime import node_cache

WORKER = """
import os, sys, time
from sparkhf.engine.runtime.node_cache import get_or_create

def fill(folder):
    (folder / "first").write_text("1")
    print("unpacking", flush=True)
    time.sleep(float(sys.argv[1]))
    (folder / "second").write_text("2")

folder = get_or_create("model", fill)
print((folder / "first").read_text() + (folder / "second").read_text())
"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """Returns the folder of an empty node cache."""
    monkeypatch.setenv("SPARKHF_CACHE_DIR", str(tmp_path))
    return tmp_path


def write_one(folder):
    """Fills a cache folder with one file."""
    (folder / "file").write_text("content")


def test_eight_workers_get_one_whole_copy_though_one_dies_unpacking(root):
    def start(seconds):
        return subprocess.Popen([sys.executable, "-c", WORKER, seconds], stdout=subprocess.PIPE, text=True)

    doomed = start("60")
    assert doomed.stdout.readline() == "unpacking\n"
    others = [start("0.2") for _ in range(7)]
    time.sleep(1)
    doomed.send_signal(signal.SIGKILL)
    doomed.wait()
    outputs = sorted(worker.communicate(timeout=60)[0] for worker in others)
    assert outputs == ["12\n"] * 6 + ["unpacking\n12\n"]
    assert [path.name for path in root.iterdir() if path.is_dir()] == ["model"]


def test_folder_that_lost_a_file_is_made_again():
    (node_cache.get_or_create("model", write_one) / "file").unlink()
    assert (node_cache.get_or_create("model", write_one) / "file").read_text() == "content"


def test_only_folders_long_unused_are_pruned(root):
    old = node_cache.get_or_create("old", write_one)
    recent = node_cache.get_or_create("recent", write_one)
    foreign = root / "mine"
    foreign.mkdir()
    for folder in (old, foreign):
        os.utime(folder, (0, 0))
    node_cache.get_or_create("new", write_one)
    assert (old.exists(), recent.exists(), foreign.exists()) == (False, True, True)


@pytest.mark.parametrize("damaged", ["file", node_cache.MANIFEST])
@pytest.mark.parametrize("length", [0, 3])
def test_folder_with_a_file_cut_short_is_made_again(damaged, length):
    os.truncate(node_cache.get_or_create("model", write_one) / damaged, length)
    fills = []
    for _ in range(2):
        folder = node_cache.get_or_create("model", lambda folder: fills.append(write_one(folder)))
    assert ((folder / "file").read_text(), len(fills)) == ("content", 1)


def test_full_disk_is_named_and_leaves_nothing_behind(root):
    def fill(folder):
        (folder / "first").write_text("1")
        with open("/dev/full", "w") as full_disk:
            full_disk.write("2")

    with pytest.raises(OSError, match=r"No space left on device, for .*\. Free some .* SPARKHF_CACHE_DIR"):
        node_cache.get_or_create("model", fill)
    assert not list(root.rglob("first"))
