"""Programs and tasks that were written against release 0.1.0 keep working."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

import pytest

from sparkhf import tasks
from sparkhf.tasks.base import Prepared, softmax
from sparkhf.tasks.text import TextEncoder
from sparkhf.tasks.text_task import TextOptions, TextTask
from tests.golden.public_names import parameters
from tests.helpers.reference import open_scorer, plain_scores, singles
from tests.helpers.tiny import TEXTS

RELEASED = json.loads((Path(__file__).parent / "0.1.0/public_names.json").read_text())


def test_every_released_name_is_there_with_its_parameters():
    assert len(RELEASED) > 100
    missing = {}
    for name, released_parameters in RELEASED.items():
        present_parameters = parameters(resolve_name(name)) or []
        if lacking := set(released_parameters or ()) - set(present_parameters):
            missing[name] = lacking
    assert missing == {}


class FirstWindow(TextTask):
    """A task that is written with the names of release 0.1.0."""

    name = "first-window"
    Options = TextOptions
    auto_class = "AutoModelForSequenceClassification"
    reads = "logits"

    def __init__(self, parts, options, max_length):
        self.use(TextEncoder(parts, max_length), True)
        self.fields = {"best": "float"}

    def encode(self, rows):
        windows = self.encoder.windows(rows, which=0, overlap=0, all_of_it=False)
        return [replace(Prepared(pieces=row.pieces), pieces=row.context.pieces[:1]) for row in windows]

    def decode(self, inputs, values):
        return [{"best": float(softmax(lines[0]).max())} for lines in values]


def test_task_in_the_released_words_runs(tiny, monkeypatch):
    monkeypatch.setattr(tasks, "TASKS", (*tasks.TASKS, FirstWindow))
    results = open_scorer(tiny.make(), task="first-window").score(singles(TEXTS))
    expected = [max(scores.values()) for scores in plain_scores(tiny.make(), singles(TEXTS))]
    assert [result["best"] for result in results] == pytest.approx(expected, abs=1e-4)


def test_command_that_fetches_delta_is_where_it_was(tmp_path):
    (tmp_path / ".m2").mkdir()
    (tmp_path / ".m2/settings.xml").write_text("no XML")
    command = [sys.executable, "-m", "sparkhf.spark.delta_jars", tmp_path / "jars"]
    finished = subprocess.run(command, env={"HOME": str(tmp_path)}, capture_output=True, text=True)
    assert finished.returncode == 2
    assert "settings.xml is not valid XML" in finished.stderr
