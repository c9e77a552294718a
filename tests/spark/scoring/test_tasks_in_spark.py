"""Each task's results through the UDF, SQL and the job, and the column types that hold images."""

import os
from collections.abc import Iterator

import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions as sql

import sparkhf
from sparkhf.errors import UsageError
from tests.helpers.images import CLASSIFIER, plain_labels
from tests.helpers.media import make_image, recorded, saved
from tests.helpers.reference import assert_same_scores, open_scorer
from tests.helpers.spark.tables import read, save
from tests.helpers.text_tasks import NLI, reader, tagger

FILES = [saved(make_image(seed, size)) for seed, size in enumerate([(60, 40), (31, 50)])]
TONE = recorded(np.sin(np.arange(8000) / 9), 8000, "FLAC")
TEXT = {"text": "zebra loved the [MASK]"}
# The model, its options, and a row under the names that the job takes by default.
CASES = {
    "entities": (tagger, {}, TEXT),
    "answers": (reader, {}, {"question": "was it ?", "context": "the film was good"}),
    "zero-shot": (lambda tiny: tiny.make(id2label=NLI), {"labels": ["good", "bad"], "multi_label": True}, TEXT),
    "reranking": (lambda tiny: tiny.make(num_labels=1), {"task": "text-ranking"}, {"query": "a film", **TEXT}),
    "masks": (lambda tiny: tiny.make("bert", "AutoModelForMaskedLM"), {}, TEXT),
    "image embeddings": (lambda tiny: tiny.make("vit", "AutoModel"), {}, {"image": FILES[0]}),
    "objects": (
        lambda tiny: tiny.make("yolos", "AutoModelForObjectDetection"),
        {"threshold": 0.2},
        {"image": FILES[0]},
    ),
    "speech": (lambda tiny: "openai/whisper-tiny", {"generation": {"max_new_tokens": 4}}, {"audio": TONE}),
}


def rounded(value):
    """Returns a nested result without its null fields, and with `pytest.approx` around each float."""
    if isinstance(value, dict):
        return {name: rounded(each) for name, each in value.items() if each is not None}
    if isinstance(value, list | np.ndarray):
        return [rounded(each) for each in value]
    return pytest.approx(float(value), abs=1e-4) if isinstance(value, float | np.floating) else value


@pytest.mark.parametrize("case", CASES)
def test_sql_and_the_job_give_the_engines_result_and_nulls_stay_null(spark, tiny, tmp_path, case):
    make, options, row = CASES[case]
    (expected,) = open_scorer(model := make(tiny), **options).score([tuple(row.values())])
    assert len(expected) > 1 and "error" not in expected
    rows = spark.createDataFrame([(0, *row.values()), (1, *[None] * len(row))], ["id", *row]).coalesce(1)
    spark.udf.register("task", sparkhf.predict_udf(model, **options))
    in_sql = spark.sql(f"SELECT id, task({', '.join(row)}) AS prediction FROM {{rows}}", rows=rows)
    sparkhf.score_table(model, input=rows, output=tmp_path / "out", **options)
    for scored in (in_sql, read(spark, tmp_path / "out")):
        found, null = (one.prediction.asDict(recursive=True) for one in sorted(scored.collect(), key=lambda r: r.id))
        assert found == {**rounded(expected), "error": None}
        assert set(null.values()) == {None}


@pytest.fixture
def photos(tmp_path):
    """Returns a folder of image files, of which the last is broken."""
    (folder := tmp_path / "photos").mkdir()
    for number, file in enumerate([*FILES, b"no picture"]):
        (folder / f"photo {number}.png").write_bytes(file)
    return folder


def test_images_come_as_bytes_paths_and_sparks_own_structs(spark, tiny, photos, tmp_path):
    model = tiny.make("vit", CLASSIFIER)
    files = spark.read.format("binaryFile").load(str(photos)).withColumn("file", sql.struct("*"))
    images = spark.read.format("image").load(str(photos)).withColumn("number", sql.substring("image.origin", -5, 1))
    rows = files.withColumn("number", sql.substring("path", -5, 1)).join(images, "number", "full")
    rows = rows.withColumn("hub", sql.struct(sql.col("content").alias("bytes"), "path"))
    rows = rows.unionByName(spark.sql("SELECT '3' AS number"), allowMissingColumns=True).coalesce(1).cache()

    def check(results):
        *good, broken, null = (result.asDict() for _, result in sorted(results.collect(), key=lambda row: row[0]))
        assert_same_scores(good, plain_labels(model, FILES))
        assert "not a complete image" in broken["error"] and set(null.values()) == {None}

    udf = sparkhf.predict_udf(model)
    for column in ("content", "path", "file", "image", "hub"):
        check(rows.select("number", udf(column)))
    for column in ("image", "hub"):
        sparkhf.score_table(model, input=rows, column=column, select="number", output=tmp_path / column)
        check(read(spark, tmp_path / column).select("number", "prediction"))
    with pytest.raises(UsageError, match="takes image files"):
        sparkhf.score_table(model, input=rows, column="length", output=tmp_path / "other")
    rows.unpersist()


def test_file_that_changes_is_scored_again_though_the_table_is_the_same(spark, tiny, photos, tmp_path):
    model = tiny.make("vit", CLASSIFIER)
    paths = [(n, str(photos / f"photo {n}.png")) for n in (0, 1, 9)]
    table = save(spark.createDataFrame(paths, "id int, path string"), tmp_path / "in", feed=True)
    job = {"model": model, "input": table, "output": tmp_path / "out", "key": "id"}
    first = sparkhf.score_table(**job)
    assert (first.scored, first.errors) == (2, 1)
    (photos / "photo 0.png").write_bytes(FILES[1])
    os.utime(photos / "photo 0.png", (0, 0))
    assert (
        sparkhf.score_table(**job).scored,
        (labels := read(spark, job["output"]).orderBy("id").collect())[2].id,
    ) == (1, 9)
    assert labels[0].prediction.scores == pytest.approx(labels[1].prediction.scores, abs=1e-5)


def test_folder_of_images_is_an_input_and_batches_are_bounded_by_bytes(spark, tiny, photos, tmp_path):
    summary = sparkhf.score_table(tiny.make("vit", CLASSIFIER), input=photos, output=tmp_path / "out")
    assert (summary.task, summary.rows, summary.errors) == ("image-classification", 3, 1)

    @sql.pandas_udf("long")
    def batch_rows(batches: Iterator[pd.Series]) -> Iterator[pd.Series]:
        return (pd.Series([len(batch)] * len(batch)) for batch in batches)

    large = spark.range(0, 100, 1, 1).select(sql.repeat(sql.col("id").cast("string"), 1 << 20).cast("binary"))
    assert large.select(sql.max(batch_rows(large[0]))).first()[0] < 50
