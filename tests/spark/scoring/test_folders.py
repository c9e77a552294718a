"""In a folder, every file is read or counted, and no file's rows depend on the file beside it."""

import datetime
import gzip
import json
import uuid

import numpy as np
import pandas as pd
import pytest

from sparkhf import UsageError, score_table
from sparkhf.settings.scoring import InferSettings
from sparkhf.spark.cluster.overrides import override_conf
from sparkhf.spark.io.readers.for_scoring import open_input
from tests.helpers.spark.tables import read

OBJECTS = [{"id": number, "text": f"film }}{{ {number}"} for number in range(2)]
LINES = "\n".join(map(json.dumps, OBJECTS))
JSON_LAYOUTS = {
    "lines.jsonl": LINES.encode(),
    "jq.json": "\n".join(json.dumps(each, indent=2) for each in OBJECTS).encode(),
    "array.json": json.dumps(OBJECTS, indent=1).encode("utf-8-sig"),
    "two arrays.json": "".join(json.dumps([each]) for each in OBJECTS).encode(),
    "one line.json": "".join(map(json.dumps, OBJECTS)).encode(),
    "commas+%20.json": ",".join(map(json.dumps, OBJECTS)).encode(),
    "wrapped.json": LINES.replace(", ", ",\r\n ").encode(),
    "utf-16.jsonl": LINES.encode("utf-16"),
    "_packed.json.gz": gzip.compress(LINES.replace("\n", "").encode()),
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


@pytest.fixture
def opened(spark, tmp_path_factory):
    """Returns a function that opens a path as the scoring job's input."""

    def open_path(path, medium=None, **settings):
        job = InferSettings(model="m", input=path, output="o", **settings)
        return open_input(spark, job, lambda: tmp_path_factory.mktemp("scratch"), medium and (lambda: medium))

    return open_path


def names(source):
    return sorted(path.rpartition("/")[2] for (path,) in source.rows.select("path").collect())


def skipped(source):
    return {group.kind: group.files for group in source.skipped_files}


def test_summary_and_warning_count_each_file_that_is_not_read(spark, tiny, tmp_path, caplog):
    documents = {"a.txt": "good", "_b.md": "bad", "_drafts/c.txt": "dull"}
    others = {"a.xlsx": "x", "sub/b.XLSX": "x", "c.doc": "x", "logo.png": "x", "LICENSE": "x", "d.txt.gz": "x"}
    unseen = {"empty.txt": "", ".DS_Store": "x", "_SUCCESS": "", ".a.txt.crc": "x", "_temporary/0/a.txt": "x"}
    folder = write(tmp_path / "in", documents | others | unseen)
    (folder / "gone.txt").symlink_to(tmp_path / "nowhere")
    (folder / "sub/linked").symlink_to(write(tmp_path / "elsewhere", {"e.txt": "the plot"}))
    summary = score_table(tiny.make(), input=folder, output=tmp_path / "out", key="path")
    rows = read(spark, tmp_path / "out").collect()
    assert {row.path: row.text for row in rows} == {
        f"file:{folder}/{name}": text for name, text in {**documents, "sub/linked/e.txt": "the plot"}.items()
    }
    once = dict.fromkeys([".doc", ".png", ".gz", "no suffix", "empty", "hidden", "unreadable"], 1)
    assert skipped(summary) == {".xlsx": 2, **once}
    assert summary.skipped_files[0].examples == ["a.xlsx", "sub/b.XLSX"]
    assert "9 file(s)" in summary.warnings[0] and '2 .xlsx ("a.xlsx", "sub/b.XLSX")' in summary.warnings[0]
    assert summary.warnings[0] in caplog.messages


def test_photos_with_an_underscore_have_the_same_columns_as_the_others(opened, tmp_path):
    photos = dict.fromkeys(["DSC_0001.JPG", "_DSC0002.JPG", "_MG_0003.JPG", "b.HEIC", "c.avif", "d.pgm"], b"photo")
    write(tmp_path, {**photos, "._DSC0002.JPG": b"macOS", "clip.MOV": b"video", "labels.csv": b"a"})
    source = opened(tmp_path, "image")
    assert (names(source), skipped(source)) == (sorted(photos), {"hidden": 1, ".mov": 1, ".csv": 1})
    for row in source.rows.collect():
        modified = (tmp_path / row.path.rpartition("/")[2]).stat().st_mtime
        assert (row.size, bytes(row.content), row.modified.timestamp()) == (
            5,
            b"photo",
            pytest.approx(modified, abs=2e-3),
        )
    assert names(opened(tmp_path / "_*.JPG")) == ["_DSC0002.JPG", "_MG_0003.JPG"]
    assert names(opened(tmp_path, "audio")) == ["clip.MOV"]


@pytest.mark.parametrize("name", ["jq.json", "array.json", "two arrays.json", "one line.json"])
def test_every_object_of_a_json_file_is_a_row(opened, tmp_path, name):
    rows = opened(write(tmp_path, {name: JSON_LAYOUTS[name]}) / name).rows
    assert sorted(map(tuple, rows.collect())) == [tuple(each.values()) for each in OBJECTS]


@pytest.mark.parametrize("folder", ["day=0", "0"])
def test_json_files_of_every_layout_side_by_side(opened, tmp_path, folder):
    write(
        tmp_path, {f"{folder}{number}/{name}": content for number, (name, content) in enumerate(JSON_LAYOUTS.items())}
    )
    rows = opened(tmp_path).rows.collect()
    assert sorted((row.id, row.text) for row in rows) == sorted(
        [tuple(each.values()) for each in OBJECTS] * len(JSON_LAYOUTS)
    )
    if "=" in folder:
        assert {row.day for row in rows} == {f"0{number}" for number in range(len(JSON_LAYOUTS))}


def test_file_outside_the_partitions_is_read_and_a_description_is_counted(opened, tmp_path):
    source = opened(write(tmp_path, {"day=1/a.jsonl": LINES, "late.jsonl": LINES, "_schema.json": "{}"}))
    assert (source.rows.count(), skipped(source)) == (4, {".json": 1})
    assert "give no columns" in source.warnings[1]


def test_parquet_with_nanoseconds_beside_one_with_microseconds(opened, tmp_path):
    for name, time in {"ns": "2024-01-31 12:00:00.000001", "us": "2024-01-31 12:00:00.000001"}.items():
        times = pd.to_datetime([time]).as_unit(name)
        pd.DataFrame({"text": [name], "local": times, "utc": times.tz_localize("UTC")}).to_parquet(
            tmp_path / f"{name}.parquet"
        )
    source = opened(tmp_path)
    found = source.rows.selectExpr("local", "unix_micros(utc)").collect()
    assert (list(map(tuple, found)), source.warnings) == (
        [(datetime.datetime(2024, 1, 31, 12, 0, 0, 1), 1706702400000001)] * 2,
        [],
    )
    pd.DataFrame({"local": pd.to_datetime(["2024-01-31 12:00:00.000001999"])}).to_parquet(tmp_path / "ns.parquet")
    assert "finer than Spark's microseconds" in opened(tmp_path).warnings[0]


def test_parquet_with_types_that_spark_lacks_or_that_differ_between_files(opened, tmp_path):
    odd = {"half": np.float16([1.5]), "time": [datetime.time(10, 30)], "key": [uuid.UUID(int=7)]}
    pd.DataFrame({"text": ["a"], "stars": [4], "note": [None], **odd}).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame({"text": ["b"], "stars": [np.nan], "note": ["x"]}).to_parquet(tmp_path / "b.parquet")
    assert list(map(tuple, opened(tmp_path).rows.orderBy("text").collect())) == [
        ("a", 4.0, None, 1.5, "10:30:00.000000", str(uuid.UUID(int=7))),
        ("b", None, "x", None, None, None),
    ]


def test_names_with_a_colon_and_keys_in_two_letter_cases(opened, tmp_path):
    write(
        tmp_path / "rows", {"10:30.jsonl": '{"Text": "a", "m": {"ID": 1}}', "b.jsonl": '{"text": "b", "m": {"id": 2}}'}
    )
    assert sorted(map(tuple, opened(tmp_path / "rows").rows.select("text", "m.id").collect())) == [("a", 1), ("b", 2)]
    calls = {"10:30.txt": "a", "b.txt": "b", "_old/c.txt": "c"}
    assert sorted(row.text for row in opened(write(tmp_path / "calls", calls)).rows.collect()) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("content", "message"),
    [(f"{LINES}\nnull", "must be an object: line 3"), ('{"text": "a", "Text": "b"}', "differ only in letter case")],
)
def test_json_that_has_no_clear_rows_is_refused(opened, tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        opened(write(tmp_path, {"a.jsonl": content}))


def test_column_that_a_partition_replaces_gets_a_warning(opened, tmp_path):
    source = opened(write(tmp_path, {"day=01/a.jsonl": '{"text": "a", "day": 5}'}))
    assert (source.rows.first().day, 'The files have "day"' in source.warnings[0]) == ("01", True)


def test_folder_in_another_file_system(spark, opened, tmp_path):
    write(tmp_path, {"rows/a.jsonl": LINES, "rows/deep/b [1].jsonl": LINES, "rows/README.md": "x", "rows/_SUCCESS": ""})
    write(tmp_path, {"photos/a.jpg": "x", "photos/_b.jpg": "x", "jq/a.json": JSON_LAYOUTS["one line.json"]})
    with override_conf(spark, "fs.viewfs.mounttable.folders.link./data", tmp_path.as_uri()):
        rows = opened("viewfs://folders/data/rows")
        assert (rows.rows.count(), skipped(rows)) == (4, {".md": 1})
        photos = opened("viewfs://folders/data/photos")
        assert (names(photos), skipped(photos)) == (["a.jpg"], {"with a leading underscore": 1})
        with pytest.raises(UsageError, match=r"a\.json does not have one JSON object on each line"):
            opened("viewfs://folders/data/jq")
