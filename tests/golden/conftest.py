"""Fixtures that give the tests what release 0.1.0 stored, and the results that it had."""

import json
import os
import tarfile
import time
from pathlib import Path

import pytest

RELEASE = Path(__file__).with_name("0.1.0")
A_YEAR = 365 * 24 * 3600


@pytest.fixture(scope="session")
def stores(tmp_path_factory):
    """Returns the folder of all that the release stored. Each test changes only the store that it is about."""
    folder = tmp_path_factory.mktemp("golden")
    with tarfile.open(RELEASE / "stores.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    # Delta takes a commit's time from its file, and treats versions older than a week differently.
    long_ago = time.time() - A_YEAR
    for path in folder.rglob("*"):
        os.utime(path, (long_ago, long_ago))
    return folder


@pytest.fixture(scope="session")
def expected():
    """Returns the hashes, metrics and predictions that the release computed."""
    return json.loads((RELEASE / "expected.json").read_text())
