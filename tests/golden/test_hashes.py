"""Fingerprints and input hashes are those of release 0.1.0. If one changes, every user scores every row again."""

import json
from pathlib import Path

import pytest

from sparkhf.settings.scoring import InferSettings
from sparkhf.spark.io.cells import default_columns
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.infer.layout import OutputLayout
from sparkhf.spark.jobs.infer.predictions import Prediction, PredictionRequest
from sparkhf.spark.jobs.infer.sharing import ColumnPlan
from sparkhf.spark.udf.predict import open_model
from sparkhf.tasks.options import split_settings
from tests.golden import scenarios

CASES = [json.loads(line) for line in (Path(__file__).parent / "0.1.0/fingerprints.jsonl").read_text().splitlines()]
SHORTEST = [case for case in CASES if not case["defaults"]]
SPELLED_OUT = [case for case in CASES if case["defaults"]]


def name_of(case):
    """Returns the pytest id of a fingerprint case."""
    return "-".join([case["model"], *case["settings"], *case["defaults"]])


@pytest.mark.parametrize("case", SHORTEST, ids=name_of)
def test_fingerprint_is_the_released_one(stores, case):
    assert scenarios.spec_of(stores, case["model"], case["settings"]).fingerprint == case["fingerprint"]


@pytest.mark.parametrize("case", SPELLED_OUT, ids=name_of)
def test_defaults_spelled_out_or_left_out_use_each_others_results(stores, case):
    shortest = scenarios.spec_of(stores, case["model"], case["settings"])
    spelled_out = scenarios.spec_of(stores, case["model"], case["settings"] | case["defaults"])
    assert spelled_out.fingerprint == shortest.fingerprint
    assert case["fingerprint"] in shortest.accepted_fingerprints
    assert case["fingerprint"] in spelled_out.accepted_fingerprints


def test_no_settings_accept_the_results_of_others(stores):
    specs = [scenarios.spec_of(stores, case["model"], case["settings"]) for case in SHORTEST]
    different = {spec.fingerprint: spec for spec in specs}.values()
    accepted = [fingerprint for spec in different for fingerprint in spec.accepted_fingerprints]
    assert len(accepted) == len(set(accepted))


@pytest.mark.parametrize("kind", scenarios.input_cases(Path()))
def test_input_hash_is_the_released_one(spark, stores, expected, kind):
    query, settings = scenarios.input_cases(stores)[kind]
    source = Input(spark.sql(query), kind)
    job, options = split_settings(InferSettings, {**settings, "input": kind, "output": "unwritten"})
    with open_model(job, options) as model:
        if "column" not in settings:
            job = job.model_copy(update={"column": default_columns(source, model.task.columns.usual)})
        layout = OutputLayout(source, job, [Prediction(PredictionRequest(job, options), model)], ColumnPlan())
        hashes = layout.to_comparable_rows(source.rows).select("hash0").collect()
    assert sorted(row.hash0 for row in hashes) == expected["input_hashes"][kind]


def test_file_stamp_is_the_released_one(stores, expected):
    assert scenarios.file_stamp(stores) == expected["file_stamp"]
