"""Label columns of every type, and the held-out split."""

import json

import pytest
from pyspark.sql import functions as sql

from sparkhf import UsageError
from sparkhf.settings.training import LabelSettings, TrainSettings
from sparkhf.spark.io.label_metadata import names_as_metadata
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.train.data import TrainingTables
from sparkhf.spark.labels.labelled import open_labelled, select_labelled
from sparkhf.spark.labels.readers.classifier import read_labels
from sparkhf.spark.labels.sharding import count_and_fingerprint, write_shards
from sparkhf.tasks.builtin.text_classification import TextClassification
from tests.helpers.training import base_model, make_training_spec

NAN = float("nan")


def read(spark, kind, cells, metadata=None, **settings):
    """Returns the labels that are found in a column of the Spark type `kind`, and its cells as they are read."""
    rows = spark.range(1).select(sql_array(cells, kind)).selectExpr("explode(cells) AS label")
    rows = rows.withMetadata("label", metadata) if metadata else rows
    labels = read_labels(rows, LabelSettings(**settings), 'Column "label" of reviews')
    return labels, [row[0] for row in rows.select(labels.value).collect()]


def sql_array(cells, kind):
    return sql.from_json(sql.lit(json.dumps(cells)), f"array<{kind}>").alias("cells")


@pytest.mark.parametrize(
    ("kind", "cells", "settings", "names", "values"),
    [
        ("string", ["b", " a\u00a0", "", None, "007"], {}, ["007", "a", "b"], ["b", "a", None, None, "007"]),
        ("string", ["it's", '"${x}" \\'], {}, ['"${x}" \\', "it's"], ["it's", '"${x}" \\']),
        ("string", ["no", "yes"], {"label_names": ["yes", "no"]}, ["yes", "no"], ["no", "yes"]),
        ("int", [10, 2, -1, None], {}, ["2", "10"], ["10", "2", None, None]),
        ("int", [1, 0, -1], {"minus_one": "label"}, ["-1", "0", "1"], ["1", "0", "-1"]),
        ("int", [-2, -1, 1], {}, ["-2", "-1", "1"], ["-2", "-1", "1"]),
        ("bigint", [2, 0, -1], {"label_names": ["a", "b", "c"]}, ["a", "b", "c"], ["c", "a", None]),
        ("int", [0, 1], {"label_names": ["1", "2"]}, ["1", "2"], ["1", "2"]),
        ("int", [1, 2], {"label_names": ["1", "2", "3"]}, ["1", "2", "3"], ["2", "3"]),
        ("boolean", [True, None], {}, ["false", "true"], ["true", None]),
        ("boolean", [True, False], {"label_names": ["ham", "spam"]}, ["ham", "spam"], ["spam", "ham"]),
        ("double", [1.0, 0.0, NAN], {"problem": "classification"}, ["0", "1"], ["1", "0", None]),
        ("double", [1.0, 0.0], {"metadata": names_as_metadata(["x", "y"])}, ["x", "y"], ["y", "x"]),
        ("float", [0.5, -1.0, NAN, None], {}, ["label"], [0.5, None, None, None]),
        ("decimal(3,1)", [-0.5, -1.0], {}, ["label"], [-0.5, -1.0]),
        ("int", [5, 1], {"problem": "regression"}, ["label"], [5.0, 1.0]),
        ("array<string>", [["b", "a", "b", None], [], None], {}, ["a", "b"], [["b", "a"], [], None]),
        ("array<int>", [[3], [0, 1], [-1]], {}, ["0", "1", "3"], [["3"], ["0", "1"], None]),
        ("array<double>", [[0, 1, 1], [0, 0, 0]], {"label_names": list("xyz")}, list("xyz"), [["y", "z"], []]),
        ("array<boolean>", [[True, False], [False, True]], {}, ["0", "1"], [["0"], ["1"]]),
    ],
)
def test_labels_keep_the_users_own_names(spark, kind, cells, settings, names, values):
    labels, found = read(spark, kind, cells, **settings)
    assert (labels.names, found) == (names, values)


@pytest.mark.parametrize(
    ("kind", "cells", "warning"),
    [
        ("int", [-1, 0, 1], '"minus_one"'),
        ("double", [0.0, 1.0], '"problem" to classification'),
        ("string", ["3.5", "4", "#DIV/0!"], 'mostly numbers, but also "#DIV/0!"'),
        ("string", ["ham", "N/A"], '"N/A", which counts as a class'),
        ("string", ["Spam", "spam"], 'both "Spam" and "spam"'),
    ],
)
def test_doubtful_labels_get_a_warning(spark, kind, cells, warning):
    (shown,) = read(spark, kind, cells)[0].warnings
    assert warning in shown


@pytest.mark.parametrize(
    ("kind", "cells", "settings", "message"),
    [
        ("date", ["2020-01-01"], {}, "is date"),
        ("int", [0, 2], {"label_names": ["a", "b"]}, 'holds "2", which its 2 label names do not cover'),
        ("boolean", [True], {"label_names": ["a", "b", "c"]}, "two"),
        ("double", [0.5], {"problem": "classification"}, "whole numbers"),
        ("double", [float("inf")], {}, "finite"),
        ("string", ["high"], {"problem": "regression"}, 'holds "high"'),
        ("int", [1], {"problem": "multi-label"}, "does not suit multi-label"),
        ("array<int>", [[0, 1, 0], [0, 0, 1, 1]], {}, "differ in length"),
        ("int", list(range(50_001)), {}, "over 50,000 different labels"),
    ],
)
def test_unusable_labels_are_refused(spark, kind, cells, settings, message):
    with pytest.raises(UsageError, match=message):
        read(spark, kind, cells, **settings)


def table(spark, rows, partitions=2):
    columns = ("concat('row ', id % 900) AS text", "cast(id % 3 - 1 AS int) AS label", "id % 50 AS author")
    return Input(spark.range(0, rows, 1, partitions).selectExpr(*columns), "reviews")


def held_out(source, group=()):
    """Returns the texts in each part of the held-out split."""
    settings = LabelSettings()
    with open_labelled(
        select_labelled(source, settings, TextClassification, group), settings, TextClassification, source.name
    ) as labelled:
        assert labelled.unlabelled == -(-source.rows.count() // 3)
        return [{bytes(row.text0) for row in part.rows.collect()} for part in labelled.split(0.2)]


def test_duplicates_stay_together_and_a_growing_table_keeps_its_split(spark):
    training, validation = held_out(table(spark, 500))
    later_training, later_validation = held_out(table(spark, 2000, partitions=3))
    assert training < later_training and validation < later_validation
    assert not later_training & later_validation
    assert len(later_validation) / 600 == pytest.approx(0.2, abs=0.05)


def test_group_is_held_out_whole(spark):
    training, validation = ({int(text[4:]) % 50 for text in part} for part in held_out(table(spark, 900), ["author"]))
    assert training and validation and not training & validation


def test_shards_and_their_fingerprint_follow_the_rows_and_not_their_layout(spark, tiny, tmp_path, monkeypatch):
    spec = make_training_spec(tmp_path, base_model(tiny))
    settings = LabelSettings()
    monkeypatch.setattr("sparkhf.tasks.objectives.base.Objective.epoch_validation_rows", 100)

    def written(rows, for_validation=False):
        with open_labelled(
            select_labelled(Input(rows, ""), settings, TextClassification), settings, TextClassification, ""
        ) as labelled:
            count, fingerprint = count_and_fingerprint(labelled)
            shards, _ = write_shards(labelled, count, spec.model, spec.objective, tmp_path, for_validation)
        return len(shards.files), fingerprint, next(shards.batches(9999, 0, 0))

    rows = table(spark, 1200, 1).rows
    one_file, fingerprint, order = written(rows)
    assert (one_file, len(order)) == (1, 800)
    assert 50 < len(written(rows, for_validation=True)[2]) < 150
    monkeypatch.setattr("sparkhf.spark.labels.sharding.MAX_SHARD_ROWS", 300)
    assert written(rows.orderBy("author").repartition(5)) == (3, fingerprint, order)
    assert written(rows.replace("row 1", "row one"))[1] != fingerprint


def test_numbers_in_validation_rows_mean_what_their_own_names_say_or_else_the_training_rows(spark):
    def rows(*names):
        table = spark.range(3).selectExpr("string(id) AS text", "int(id > 0) AS label")
        return table.withMetadata("label", names_as_metadata(names)) if names else table

    for validation, expected in ((rows(), {"no": 1, "yes": 2}), (rows("yes", "no"), {"yes": 1, "no": 2})):
        with TrainingTables(
            spark, TrainSettings(model="m", input=rows("no", "yes"), validation=validation), TextClassification
        ).read() as data:
            assert data.validation.class_counts == expected
