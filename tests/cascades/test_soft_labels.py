"""`train` learns a label column that maps classes to their probabilities."""

import pytest
import torch

import sparkhf
from sparkhf import UsageError
from sparkhf.settings.training import LabelSettings
from sparkhf.spark.labels.readers.classifier import ClassifierReader
from sparkhf.tasks.builtin.text_classification import TextClassification
from sparkhf.tasks.objectives.soft_labels import SoftClasses
from tests.helpers.reference import open_scorer, singles
from tests.helpers.training import base_model


def read(spark, cells, kind="map<string,double>", **settings):
    rows = spark.createDataFrame([(cell,) for cell in cells], f"label {kind}")
    labels = ClassifierReader(TextClassification).read(rows, LabelSettings(**settings), "The column")
    return labels.names, [tuple(row) for row in rows.select(labels.value, labels.probabilities).collect()]


def test_counts_become_probabilities_and_an_empty_map_is_no_label(spark):
    names, rows = read(spark, [{"b": 3, "a": 1}, {"c": 2}, {}, None], kind="map<string,int>")
    assert names == ["a", "b", "c"]
    assert rows == [("b", {"a": 0.25, "b": 0.75}), ("c", {"c": 1}), (None, None), (None, None)]


@pytest.mark.parametrize(
    ("cell", "settings", "message"),
    [
        *(({"a": 0.0, "b": value}, {}, "negative, null or not finite") for value in (-1.0, None, float("nan"), 0.0)),
        ({"a": 1.0}, {"label_names": ["b", "c"]}, 'holds "a", which "label_names" lacks'),
        ({"a": 1.0}, {"problem": "multi-label"}, "do not suit multi-label"),
        ({1: 1.0}, {"kind": "map<int,double>"}, "a number for each class"),
    ],
)
def test_map_that_holds_no_probabilities_is_refused(spark, cell, settings, message):
    with pytest.raises(UsageError, match=message):
        read(spark, [cell], **settings)


def test_loss_is_torchs_and_its_weight_adds_up_to_a_mean():
    objective = SoftClasses(["a", "b", "c"])
    objective.set_class_weights({"b": 3}, {}, 0)
    logits = torch.tensor([[1.0, 2.0, 0.5], [0.0, -1.0, 3.0]])
    targets = [[("b", 0.75), ("a", 0.25)], "c"]
    expected = torch.nn.CrossEntropyLoss(torch.tensor([1.0, 3, 1]), reduction="sum")
    assert objective.loss(logits, targets, True) == expected(logits, torch.tensor([[0.25, 0.75, 0], [0, 0, 1]]))
    assert list(map(objective.loss_weight, targets)) == [2.5, 1]


def test_trained_model_gives_the_probabilities_and_not_just_the_best_label(
    spark, mlflow, tiny, rank_in_this_process, tmp_path
):
    taught = {"good film": {"yes": 0.7, "no": 0.3}, "bad plot": {"yes": 0.1, "no": 0.9}}
    table = spark.createDataFrame([*taught.items()] * 16, "text string, label map<string,double>")
    loop = {"epochs": 1, "batch_size": 8, "learning_rate": 3e-3, "dropout": 0, "workers": 1, "work_dir": tmp_path}
    many = table.crossJoin(spark.range(20)).drop("id")
    run = sparkhf.train(base_model(tiny), input=many, validation=table, **loop)
    assert (run.labels, run.metrics["accuracy"]) == (["no", "yes"], 1)
    for result, scores in zip(open_scorer(run.model_uri).score(singles(taught)), taught.values(), strict=True):
        assert result["scores"] == pytest.approx(scores, abs=0.05)
