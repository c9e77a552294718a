"""`prepare` from a stand-in for the Hugging Face hub, in a process that knows no other hub."""

import hashlib
import json
import sys
from urllib.parse import urlparse

from sparkhf.spark.io.label_metadata import names_in_metadata
from tests.helpers.servers import serve
from tests.helpers.spark.commands import run, summary
from tests.helpers.spark.tables import read
from tests.helpers.training import labelled_dataset


def test_hub_dataset_with_a_subset(spark, tmp_path):
    dataset = labelled_dataset()
    commit = "c" * 40
    files = {}
    for split, rows in dataset.items():
        rows.to_parquet(tmp_path / "file")
        files[f"small/{split}.parquet"] = (tmp_path / "file").read_bytes()
    listed = [{"split": split, "path": f"small/{split}.parquet"} for split in dataset]
    files["README.md"] = f"---\nconfigs: {json.dumps([{'config_name': 'small', 'data_files': listed}])}\n---\n".encode()

    def answer(path, headers):
        path = urlparse(path).path
        name = path.partition("/resolve/")[2].partition("/")[2]
        if name in files:
            return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(files[name]).hexdigest()}, files[name]
        if "/api/datasets/team/moods" not in path:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        entries = [{"type": "file", "path": file, "size": len(body), "oid": commit} for file, body in files.items()]
        about = {"id": "team/moods", "sha": commit, "siblings": [{"rfilename": file} for file in files]}
        return 200, {}, json.dumps(entries if "/tree/" in path or "/paths-info/" in path else about).encode()

    # The library would also ask the hub's viewer, which is on another host.
    code = "import datasets, sparkhf.cli; datasets.config.USE_PARQUET_EXPORT = False; sparkhf.cli.main()"
    flags = ["prepare", "--input", "team/moods", "--subset", "small", "--output", "./moods"]
    with serve(answer) as url:
        home = {"HF_HOME": str(tmp_path / "home"), "HF_HUB_CACHE": str(tmp_path / "home"), "HF_TOKEN": ""}
        done = summary(run([sys.executable, "-c", code, *flags], tmp_path, HF_ENDPOINT=url, **home))
    assert done["rows"] == {"train": 36, "test": 1, "validation": 4}
    assert names_in_metadata(read(spark, tmp_path / "moods/train").schema["label"]) == ["no", "yes", "maybe"]
