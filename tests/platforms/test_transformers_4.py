"""On the versions of transformers that Databricks' runtimes have, a model gives the right answers or is refused."""

import json
import sys

import numpy as np
import pytest

from tests.helpers.bare_engine import plain_probabilities
from tests.helpers.reference import ROOT, singles
from tests.helpers.saved.sentence import with_template
from tests.helpers.spark.commands import install, run
from tests.helpers.tiny import ARCHITECTURES, SIZES, TEXTS, edit_json

GEMMA = {**SIZES, "intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
SCORE = """
import json, sys
import transformers
from sparkhf import UsageError
from tests.helpers.bare_engine import probabilities
from tests.helpers.reference import open_scorer, singles
from tests.helpers.tiny import TEXTS

def score(folder):
    try:
        scorer = open_scorer(folder)
    except UsageError as error:
        return str(error)
    return probabilities(scorer, singles(TEXTS)).tolist() if scorer.task.labels else scorer.task.name

folders = json.loads(sys.argv[1])
results = {name: score(folder) for name, folder in folders.items()}

# flash-attn needs a GPU, so transformers is told here what it would find with one. Each version asks another method.
from transformers.models.modernbert.modeling_modernbert import ModernBertPreTrainedModel as Base
Base._check_and_enable_flash_attn_2 = classmethod(lambda cls, config, **_: config)
Base._flash_attn_2_can_dispatch = lambda *_, **__: True
try:
    transformers.AutoModel.from_pretrained(folders["modernbert"])
except Exception:
    results["plain fails"] = True
results["with flash-attn"] = score(folders["modernbert"])
print(json.dumps(results))
"""


@pytest.mark.parametrize(("version", "runs_embedding_gemma"), [("4.50.2", False), ("4.57.6", True)])
def test_model_is_right_or_refused(tiny, tmp_path, monkeypatch, version, runs_embedding_gemma):
    monkeypatch.setitem(ARCHITECTURES, "gemma3_text", GEMMA)
    rope = {"rope_type": "default", "rope_theta": 500.0}
    folders = {
        "modernbert": tiny.copy(tmp_path / "modernbert", "modernbert"),
        "llama": tiny.copy(tmp_path / "llama", "llama"),
        "rope_parameters": tiny.copy(tmp_path / "rope", "llama", rope_parameters=rope),
        "is_causal": with_template(tiny, tmp_path / "causal", "AutoModel", is_causal=False),
        "use_bidirectional_attention": tiny.copy(
            tmp_path / "gemma", "gemma3_text", "AutoModel", use_bidirectional_attention=True
        ),
    }
    for folder in folders.values():
        # Version 5 saves a name for the generic tokenizer that version 4 does not have.
        edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    install(sys.executable, "--target", tmp_path / "packages", f"transformers=={version}", f"numpy=={np.__version__}")
    paths = json.dumps({name: str(folder) for name, folder in folders.items()})
    finished = run([sys.executable, "-c", SCORE, paths], ROOT, PYTHONPATH=str(tmp_path / "packages"))
    results = json.loads(finished.stdout.splitlines()[-1])

    assert results["plain fails"]
    for name, folder in [("modernbert", "modernbert"), ("with flash-attn", "modernbert"), ("llama", "llama")]:
        np.testing.assert_allclose(results[name], plain_probabilities(folders[folder], singles(TEXTS)), atol=1e-4)
    refused = ["rope_parameters", "is_causal", *([] if runs_embedding_gemma else ["use_bidirectional_attention"])]
    for name in refused:
        assert f'has "{name}", which transformers {version} ignores' in results[name]
    assert (results["use_bidirectional_attention"] == "feature-extraction") == runs_embedding_gemma
