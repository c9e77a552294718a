"""Paths in an object store, held against the same operations on a disk."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow.fs import LocalFileSystem

from sparkhf.distributed.messages import read_message, write_message
from sparkhf.distributed.shared_paths import ObjectPath, Store, local_copy, remove_tree, writing_file, writing_folder
from sparkhf.distributed.stores import open_store
from sparkhf.engine.runtime import node_cache

FOLDERS = st.sampled_from(["a", "b [1]", "a/c"])
OPERATIONS = {
    "mkdir": lambda folder, _: folder.mkdir(parents=True, exist_ok=True),
    "write": lambda folder, number: write_message(folder / f"{number % 2}.json", number),
    "read": lambda folder, number: read_message(folder / f"{number % 2}.json"),
    "list": lambda folder, _: sorted(path.name for path in folder.glob("*")),
    "exists": lambda folder, _: folder.exists(),
    "rmdir": lambda folder, _: folder.rmdir(),
    "remove": lambda folder, _: remove_tree(folder),
}


def store_in(folder):
    return ObjectPath(Store(str(folder), LocalFileSystem(), str(folder)))


def outcome(operation, *arguments):
    try:
        return operation(*arguments)
    except OSError:
        return "refused"


@given(st.lists(st.tuples(st.sampled_from(sorted(OPERATIONS)), FOLDERS, st.integers(0, 9)), max_size=30))
def test_store_behaves_as_a_disk(steps):
    with tempfile.TemporaryDirectory() as disk, tempfile.TemporaryDirectory() as bucket:
        for name, folder, number in steps:
            expected = outcome(OPERATIONS[name], Path(disk) / folder, number)
            assert outcome(OPERATIONS[name], store_in(bucket) / folder, number) == expected


def test_file_whose_writer_fails_never_appears(tmp_path):
    with pytest.raises(ZeroDivisionError), writing_file(store_in(tmp_path) / "rows") as file:
        file.write_text("half")
        file.write_text(str(1 / 0))
    assert not list(tmp_path.iterdir())


def test_ranks_add_to_one_folder_and_each_node_downloads_all_of_it(tmp_path):
    root = store_in(tmp_path)
    for rank in range(2):
        with writing_folder(root / "checkpoint") as folder:
            (folder / "step").mkdir()
            (folder / f"step/rank-{rank}.gz").write_text(str(rank))
    copy = local_copy(root / "checkpoint")
    assert {file.name: file.read_text() for file in copy.glob("step/*")} == {"rank-0.gz": "0", "rank-1.gz": "1"}
    node_cache.remove_all(root.store.copy_prefix)
    assert not copy.exists()


def test_settings_of_one_bucket_come_before_the_general_ones(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    settings = {"endpoint": "127.0.0.1:1", "bucket.own.endpoint": "127.0.0.1:2", "connection.ssl.enabled": "false"}
    settings |= {"endpoint.region": "here", "access.key": "name", "secret.key": "word"}
    file_system, path = open_store("s3a://own/work", lambda name: settings.get(name.removeprefix("fs.s3a.")))
    _, (options,) = file_system.__reduce__()
    assert (options["endpoint_override"], options["secret_key"], path) == ("http://127.0.0.1:2", "word", "own/work")
    assert "word" not in repr(ObjectPath(Store("s3a://own/work", file_system, path)))
