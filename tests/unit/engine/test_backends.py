"""The backend protocol and its registry."""

import ast
import json
import subprocess
import sys
import typing
from collections import Counter

import pytest

from sparkhf import UsageError
from sparkhf.engine.backends import BACKENDS
from sparkhf.settings.model import BackendName
from tests.helpers.reference import ROOT, open_scorer, spec_of

# A backend with no files at all, which takes text and gives text, as a remote server would.
SHOUTING = """
import json, sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sparkhf.engine.backends import BACKENDS
from sparkhf.engine.backends.base import Backend
from sparkhf.engine.scorer import Scorer
from sparkhf.engine.specify import build_spec
from sparkhf.models import ResolvedModel
from sparkhf.settings.model import ModelSettings
from sparkhf.tasks.base import Prepared, Task


@dataclass
class Request:
    text: str
    size = 1
    nbytes = 0


class Requests(Task):
    fields = {"text": "string"}

    def __init__(self, parts, options, max_length):
        self.prefix = options.prefix

    def prepare(self, rows):
        return (Prepared([Request(self.prefix + text)]) for (text,) in rows)

    def probe(self, number, text, other):
        return (text,)

    def decode(self, inputs, values):
        return [{"text": replies[0]} for replies in values]


class Shouting(Backend):
    name = "shouting"

    def is_requested(self, settings):
        return settings.model == "loud"

    def open_task(self, task_class, parts, options, max_length):
        return Requests(parts, options, max_length)

    def open(self, model, choice, make_linear=None):
        return self

    def start(self, requests):
        return lambda: [np.array([request.text.upper()], object) for request in requests]


BACKENDS["shouting"] = Shouting()
no_files = ResolvedModel("loud", Path.cwd(), "fingerprint", 0, {})
spec, _ = build_spec(no_files, ModelSettings(model="loud", task="text-generation"), {"prefix": "oh "})
scorer = Scorer(Path.cwd(), spec)
results = scorer.score([("no",), (None,), ("yes",)])
print(json.dumps([results, scorer.plan.backend, sorted({"torch", "transformers"} & set(sys.modules))]))
"""


def test_backend_without_weights_takes_text_and_imports_no_torch(tmp_path):
    results, backend, imported = json.loads(subprocess.check_output([sys.executable, "-c", SHOUTING], cwd=tmp_path))
    assert results == [{"text": "OH NO", "truncated": False}, {}, {"text": "OH YES", "truncated": False}]
    assert (backend, imported) == ("shouting", [])


def test_setting_offers_just_the_selectable_backends():
    selectable = {name for name, backend in BACKENDS.items() if backend.is_selectable}
    assert set(typing.get_args(BackendName)) == {"auto", *selectable}


def test_only_the_backends_compare_a_backends_name():
    comparisons = []
    for path in (ROOT / "sparkhf").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Compare) and "backend" in ast.unparse(node) and path.parent.name != "backends":
                literals = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
                comparisons += [(path.name, node.lineno)] if literals & BACKENDS.keys() else []
    assert comparisons == []


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (("gpt2",), {"backend": "packed"}, '"packed" cannot be used: .* and this one is gpt2'),
        (("bert",), {"backend": "ctranslate2"}, '"ctranslate2" cannot be used: it generates text'),
        (("vit", "AutoModel"), {"backend": "deepspeed"}, '"deepspeed" cannot be used: it runs models for text'),
        (("bert",), {"backend": "padded", "kernel_inject": True}, 'need the backend "deepspeed", not "padded"'),
        (("bert",), {"kernel_inject": True, "precision": "int8"}, "does not run int8"),
    ],
)
def test_driver_refuses_what_a_backend_does_not_support(tiny, model, settings, message):
    with pytest.raises(UsageError, match=message):
        spec_of(tiny.make(*model), **settings)


def test_exact_times_lower_precisions_only_for_a_tip_and_once_on_a_node(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SPARKHF_CACHE_DIR", str(tmp_path))
    scorer = open_scorer(tiny.make())
    assert scorer.report(Counter(), with_tip=False).faster_precision == set()
    assert not list(tmp_path.glob("speedups*/speedups.json"))
    tip = scorer.report(Counter()).faster_precision
    (speedups_file,) = tmp_path.glob("speedups*/speedups.json")
    speedups = json.loads(speedups_file.read_bytes())
    assert tip == ({max(speedups, key=speedups.get)} if max(speedups.values(), default=0) >= 1.2 else set())
    written_at = speedups_file.stat().st_mtime_ns
    assert open_scorer(tiny.make()).report(Counter()).faster_precision == tip
    assert speedups_file.stat().st_mtime_ns == written_at
