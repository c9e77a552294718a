"""The setting "predictions" and the warnings about label shares, which need no Spark session."""

import random
from collections import Counter

import pytest

from sparkhf import UsageError, cli
from sparkhf.spark.jobs.infer.label_shares import LabelCounts, shift_warnings
from sparkhf.spark.jobs.infer.predictions import parse_requests

TABLES = {"input": "in", "output": "out"}


def test_predictions_settings_override_those_beside_it():
    own = {"model": "other", "column": "body", "top_k": None, "where": "stars > 1", "precision": "exact"}
    beside = {"model": "usual", "template": "{a}", "top_k": 2, "where": "day = 1", "precision": "fast"}
    _, (first, second) = parse_requests({**TABLES, **beside, "predictions": {"first": {}, "second": own}})
    assert (first.name, first.settings.model, first.settings.precision, first.where) == ("first", "usual", "fast", None)
    assert (first.task_options, second.task_options) == ({"template": "{a}", "top_k": 2}, {})
    assert (second.settings.model, second.settings.precision, second.settings.column) == ("other", "exact", ["body"])
    assert (second.where, second.settings.where) == ("stars > 1", "day = 1")


def test_file_and_flag_give_the_same_predictions(tmp_path):
    text = "{no: {model: m, revision: 0123, max-length: 9, generation: {top_p: 1e-1}, top_k: }, short: other}"
    (tmp_path / "job.yaml").write_text(f"top_k: 2\ninfer:\n  predictions: {text}")
    for flags in (["--config", str(tmp_path / "job.yaml")], ["--top-k", "2", "--predictions", text]):
        _, (first, second) = parse_requests({**TABLES, **cli._parse(["infer", *flags])[1]})
        assert (first.name, first.settings.revision, first.settings.max_length) == ("no", "0123", 9)
        assert (first.task_options, second.settings.model) == ({"generation": '{"top_p": 0.1}'}, "other")
    (tmp_path / "job.yaml").write_text("predictions:\n  a: m\n  a: n")
    with pytest.raises(UsageError, match='line 2: the prediction "a" stands twice'):
        cli._parse(["infer", "--config", str(tmp_path / "job.yaml")])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, '"model" is required'),
        ({"predictions": {"a": {}}}, 'Prediction "a": The setting "model" is required'),
        ({"predictions": {"a": {"model": "m", "colum": "b"}}}, 'Prediction "a": .* Did you mean "column"'),
        ({"predictions": {"a": {"model": "m", "key": "id"}}}, '"key" is a setting of the whole run'),
        ({"predictions": {"a": "m"}, "output_column": "b"}, '"output_column" does not go with "predictions"'),
        ({"predictions": {"a": "m"}, "drop_predictions": "A"}, "is also to write"),
        ({"predictions": {"a": "m", "A": {"token": "hf_secret"}}}, "cannot be as given. Two names differ only"),
        ({"predictions": "{a: m, a: n}"}, "stands twice"),
        ({"predictions": ["m"]}, "Give 1 to 50 names"),
        ({"predictions": dict.fromkeys(map(str, range(51)), "m")}, "Give 1 to 50 names"),
    ],
)
def test_mistake_in_predictions_is_named(given, message):
    with pytest.raises(UsageError, match=message):
        parse_requests({**TABLES, **given})


def draw(chance, rows, weights):
    return LabelCounts(rows, Counter(chance.choices([f"L{index}" for index in range(len(weights))], weights, k=rows)))


def test_chance_alone_seldom_gives_a_warning():
    chance = random.Random(0)
    warnings = []
    for _ in range(1000):
        weights = [chance.random() ** 3 for _ in range(chance.choice([2, 3, 20]))]
        new, earlier = (draw(chance, chance.choice([5, 20, 100, 1000]), weights) for _ in range(2))
        warnings += shift_warnings("topic", new, earlier)
    assert len(warnings) <= 5


@pytest.mark.parametrize(
    ("earlier", "new", "message"),
    [
        ([5, 5], [1, 0], '"L0" takes nearly all new rows'),
        ([7, 2, 1], [3, 6, 1], "have shifted from earlier runs"),
        ([1] * 10, [2] * 5 + [0] * 5, "have shifted from earlier runs"),
        ([97, 3], [1, 0], None),
        ([5, 5], [6, 4], None),
    ],
)
def test_label_that_takes_over_or_a_far_shift_gives_a_warning(earlier, new, message):
    chance = random.Random(0)
    warnings = shift_warnings("topic", draw(chance, 500, new), draw(chance, 5000, earlier))
    assert [message in warning for warning in warnings] == ([True] if message else [])
