"""Hub references, against a private mirror that has no file listings."""

import hashlib
import json
import os
import subprocess
import sys

import pytest

from tests.helpers.generating import loaded, writer
from tests.helpers.saved.sentence import sentence_model
from tests.helpers.servers import serve

COMMITS = {"main": "a" * 40, "v1": "b" * 40, "adapter": "c" * 40, "embedder": "d" * 40}
RESOLVE = """
import json, sys
from sparkhf.engine.specify import build_spec
from sparkhf.models import resolve_model, sources
from sparkhf.settings.model import ModelSettings
sources.MAX_MODEL_BYTES = int(sys.argv[2])
try:
    settings = ModelSettings(model="team/private", **json.loads(sys.argv[1]))
    with resolve_model(settings) as resolved:
        if settings.task:
            build_spec(resolved, settings, {})
        weights = (resolved.folder / "model.safetensors").stat().st_size
        facts = {name: getattr(resolved, name) for name in ("name", "files", "warnings")}
        print(json.dumps({**facts, "weights": weights}))
except (ValueError, OSError) as error:
    print(json.dumps({"error": str(error)}))
"""


@pytest.fixture
def hub(tiny, tmp_path):
    """Serves tiny models as a private hub would."""
    folders = {COMMITS["main"]: tiny.make(), COMMITS["v1"]: tiny.make("distilbert")}
    folders[COMMITS["adapter"]] = tmp_path / "adapter"
    folders[COMMITS["embedder"]] = tmp_path / "embedder"
    broken = set()
    garbled = set()

    def answer(path, headers):
        if headers["Authorization"] != "Bearer hf_secret":
            return 401, {}, b""
        revision, _, name = path.removeprefix("/team/private/resolve/").partition("/")
        commit = COMMITS.get(revision, revision)
        if "/api/" in path and garbled:
            return 200, {}, b"<html>A proxy's page, in place of the listing"
        if name in broken:
            return 400, {}, b""
        if commit not in folders or not (folders[commit] / name).exists():
            return 404, {}, b""
        content = (folders[commit] / name).read_bytes()
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}, content

    with serve(answer) as url:

        def resolve(offline="0", breaking=(), lists_badly=False, max_bytes=1 << 30, **settings):
            garbled.update([True] * lists_badly)
            broken.update(breaking)
            environment = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": offline, "HF_TOKEN": ""}
            environment["HF_HUB_CACHE"] = str(tmp_path / "hub")
            command = [sys.executable, "-c", RESOLVE, json.dumps(settings), str(max_bytes)]
            return json.loads(subprocess.check_output(command, env={**os.environ, **environment}).splitlines()[-1])

        yield resolve


def test_revision_is_pinned_to_its_commit_and_then_works_offline(hub, tiny):
    online = hub(token="hf_secret", revision="v1")
    assert online["name"] == f"team/private@{COMMITS['v1']}"
    assert online["weights"] == (tiny.make("distilbert") / "model.safetensors").stat().st_size
    assert hub(offline="1", revision="v1") == online


def test_model_past_the_limit_is_refused_before_its_weights_are_downloaded(hub, tmp_path):
    assert "GiB are broadcast" in hub(token="hf_secret", max_bytes=10_000)["error"]
    downloaded = [path.name for path in tmp_path.glob("hub/*/snapshots/*/*")]
    assert "config.json" in downloaded and "model.safetensors" not in downloaded


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"token": "hf_wrong"}, "give a token"),
        ({"token": "hf_secret", "revision": "v9"}, 'at revision "v9"'),
        ({"token": "hf_secret", "breaking": ["modules.json"]}, "modules.json of team/private@"),
    ],
)
def test_refusal_is_explained_without_the_token_and_never_taken_for_an_absent_file(hub, settings, message):
    error = hub(**settings)["error"]
    assert message in error
    assert settings["token"] not in error


def test_file_that_is_not_cached_is_unknown_and_not_absent(hub, tiny, tmp_path):
    sentence_model(tiny, tmp_path / "embedder", "cls")
    assert "1_Pooling/config.json" in hub(token="hf_secret", revision="embedder", lists_badly=True)["files"]
    (cached_file,) = tmp_path.glob("hub/*/snapshots/*/modules.json")
    cached_file.unlink()
    assert "modules.json of team/private@" in hub(offline="1", revision="embedder")["error"]

    # A cache that another library has filled has no record of what the hub said.
    (record,) = tmp_path.glob("hub/*/.sparkhf-*")
    record.unlink()
    assert "unknown whether" in hub(offline="1", revision="embedder")["warnings"][0]
    error = hub(offline="1", revision="embedder", task="feature-extraction")["error"]
    assert "modules.json, on which feature-extraction depends" in error


def test_repository_with_only_an_adapter_gives_whole_weights(hub, tiny, tmp_path):
    from peft import LoraConfig, get_peft_model

    model = loaded.__wrapped__(str(base := writer(tiny, "llama")))[1]
    get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")).save_pretrained(tmp_path / "adapter")
    found = hub(token="hf_secret", revision="adapter")
    assert found["name"] == f"team/private@{COMMITS['adapter']}"
    assert found["weights"] == (base / "model.safetensors").stat().st_size
