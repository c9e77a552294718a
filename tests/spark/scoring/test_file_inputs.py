"""Files as the scoring job's input."""

import json

import pandas as pd
import pytest

from sparkhf import UsageError, score_table
from sparkhf.settings.scoring import InferSettings
from sparkhf.spark.io.readers.for_scoring import open_input
from tests.helpers.reference import assert_same_scores, plain_scores, singles
from tests.helpers.spark.tables import read

ROWS = [("007", "très bien, “good” – film"), ("010", 'a "great"\nplot; dull'), ("1e3", "café")]
CLEAN = 'id,text\n007,"très bien, “good” – film"\n010,"a ""great""\nplot; dull"\n1e3,café\n'
SAVED = (
    "Reviews, 2024;\r\n;\r\nID;Text\r\n007;très bien, “good” – film\r\n;\r\n"
    '010;"a ""great""\nplot; dull"\r\n\r\n1e3;café\r\n'
)


def opened(spark, path, **settings):
    """Returns the rows that the scoring job reads from the path."""
    (scratch := path.parent / ".scratch").mkdir(exist_ok=True)
    return open_input(spark, InferSettings(model="m", input=path, output="o", **settings), lambda: scratch).rows


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN.encode()),
        ("a.CSV", SAVED.encode("utf-8-sig")),
        ("a.csv", SAVED.encode("cp1252")),
        ("a.tsv", SAVED.replace("plot;", "plot|").replace(";", "\t").replace("|", ";").encode("utf-16")),
        ("a.jsonl", "\n".join(json.dumps({"id": at, "text": text}) for at, text in ROWS).encode()),
        ("a [1].parquet", pd.DataFrame(ROWS, columns=["id", "text"]).to_parquet()),
    ],
    ids=["clean", "utf-8 with mark", "cp1252", "utf-16", "json", "parquet"],
)
def test_file_gives_the_rows_as_written(spark, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert sorted(map(tuple, opened(spark, tmp_path / name).select("id", "text").collect())) == ROWS


def test_file_of_one_column_keeps_its_commas(spark, tmp_path):
    (tmp_path / "a.csv").write_text('Text\ngood, or not\n"a ""b""\nc"\n')
    assert [row[0] for row in opened(spark, tmp_path / "a.csv").collect()] == ["good, or not", 'a "b"\nc']


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("an achievement \x96 a $53m film \x96 it \x85", "utf-8"),
        ("½ ©®™ ±±", "cp1252"),
        ("\x1b[31mcafé\x1b[0m", "utf-8"),
        ("\x1b[31mcafé\x1b[0m", "cp1252"),
        ("<meta charset=cp1252> café", "utf-8"),
    ],
)
def test_odd_characters_do_not_sway_the_encoding(spark, tmp_path, text, encoding):
    (tmp_path / "a.csv").write_text(f"text,\n{text},\n", encoding=encoding)
    assert opened(spark, tmp_path / "a.csv").first().text == text


def test_folders_of_partitions_documents_and_images(spark, tmp_path):
    spark.createDataFrame(ROWS, "id string, text string").write.partitionBy("id").parquet(str(tmp_path / "parts"))
    assert sorted(map(tuple, opened(spark, tmp_path / "parts").select("id", "text").collect())) == ROWS
    (tmp_path / "docs/sub").mkdir(parents=True)
    (tmp_path / "docs/a b.txt").write_text("café", encoding="utf-8-sig")
    (tmp_path / "docs/sub/c.TXT").write_text("good")
    (tmp_path / "docs/notes.bin").write_text("no")
    assert [row.text for row in opened(spark, tmp_path / "docs").orderBy("path").collect()] == ["café", "good"]
    (tmp_path / "docs/sub/d.png").write_bytes(b"\x89PNG")
    assert [(row.size, bytes(row.content)) for row in opened(spark, tmp_path / "docs").collect()] == [(4, b"\x89PNG")]
    (tmp_path / "docs/e.wav").write_bytes(b"RIFF")
    with pytest.raises(UsageError, match='mixes "audio", "image" files'):
        opened(spark, tmp_path / "docs")


def test_spreadsheets_file_by_its_bare_name_and_then_a_clean_one_scores_nothing_twice(
    spark, tiny, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "saved.csv").write_bytes(SAVED.encode("cp1252"))
    (tmp_path / "clean.csv").write_text(CLEAN)
    assert score_table(tiny.make(), input="saved.csv", output=tmp_path / "out", key="id").scored == 3
    results = [row.prediction.asDict() for row in read(spark, tmp_path / "out").orderBy("id").collect()]
    assert_same_scores(results, plain_scores(tiny.make(), singles(text for _, text in ROWS)))
    assert score_table(tiny.make(), input="clean.csv", output=tmp_path / "out", key="id").scored == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clean.csv", "out", "saved.csv"]
    with pytest.raises(UsageError, match='"stream" follows a Delta table'):
        score_table(tiny.make(), input="clean.csv", output=tmp_path / "out", stream=True)
