"""Models that MLflow logged without sparkhf."""

import numpy as np
import pytest

from sparkhf import UsageError
from sparkhf.models import resolve_model, sources
from sparkhf.settings.model import ModelChoice
from tests.helpers.reference import assert_same_scores, embeddings, open_scorer, plain_scores, singles
from tests.helpers.tiny import TEXTS

PLAIN = {"name": "model", "pip_requirements": []}


def name_of(uri):
    """Returns the name of the model that a URI resolves to."""
    with resolve_model(ModelChoice(model=uri)) as resolved:
        return resolved.name


@pytest.fixture(scope="module")
def foreign(mlflow, tiny):
    """Returns the run id, URI and folder of each of two versions of the registered model "foreign"."""
    from transformers import pipeline

    versions = []
    for folder in (tiny.make(), tiny.make("distilbert")):
        with mlflow.start_run() as run:
            classify = pipeline("text-classification", str(folder))
            logged = mlflow.transformers.log_model(classify, registered_model_name="foreign", **PLAIN)
        versions.append((run.info.run_id, logged.model_uri, folder))
    mlflow.MlflowClient().set_registered_model_alias("foreign", "champion", "1")
    return versions


def test_every_form_of_uri_gives_that_models_answers(foreign):
    (run, logged, first), (_, _, second) = foreign
    uris = dict.fromkeys(["models:/foreign/1", "models:/foreign@champion", f"runs:/{run}/model", logged], first)
    for uri, folder in {**uris, "models:/foreign/latest": second}.items():
        assert_same_scores(open_scorer(uri).score(singles(TEXTS)), plain_scores(folder, singles(TEXTS)))


def test_model_past_the_limit_is_refused_before_it_is_downloaded(foreign, mlflow, monkeypatch):
    monkeypatch.setattr(sources, "MAX_MODEL_BYTES", 10_000)
    monkeypatch.setattr(mlflow.artifacts, "download_artifacts", lambda *_, **__: pytest.fail("It is downloaded."))
    run, logged, _ = foreign[0]
    for uri in ("models:/foreign@champion", f"runs:/{run}/model", logged):
        with pytest.raises(UsageError, match="GiB are broadcast"):
            name_of(uri)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_alias_and_stage_are_pinned_to_a_version(foreign, mlflow):
    client = mlflow.MlflowClient()
    for version in (1, 2):
        client.set_registered_model_alias("foreign", "moving", str(version))
        assert name_of("models:/foreign@moving") == f"models:/foreign/{version}"
    client.transition_model_version_stage("foreign", "1", "Production")
    assert name_of("models:/foreign/Production") == "models:/foreign/1"


def test_logged_pipeline_arguments_hold(mlflow, tiny):
    arguments = {"max_length": 9, "function_to_apply": "none"}
    with mlflow.start_run():
        logged = mlflow.transformers.log_model(
            str(tiny.make()), task="text-classification", model_config=arguments, **PLAIN
        )
    rows = singles(TEXTS)
    assert_same_scores(open_scorer(logged.model_uri).score(rows), plain_scores(tiny.make(), rows, **arguments))


def test_sentence_transformers_flavor_and_plain_artifacts(mlflow, tiny):
    from sentence_transformers import SentenceTransformer

    embedder = SentenceTransformer(str(tiny.make("bert", "AutoModel")), device="cpu")
    with mlflow.start_run() as run:
        logged = mlflow.sentence_transformers.log_model(embedder, **PLAIN)
        mlflow.log_artifacts(tiny.make(), "files")
    found = embeddings(open_scorer(logged.model_uri).score(singles(TEXTS)))
    assert np.allclose(found, embedder.encode(TEXTS), atol=1e-4)
    rows = singles(TEXTS)
    assert_same_scores(open_scorer(f"runs:/{run.info.run_id}/files").score(rows), plain_scores(tiny.make(), rows))


def test_logged_adapter_is_merged_into_its_base_model(mlflow, tiny):
    from peft import LoraConfig, get_peft_model
    from transformers import pipeline

    classify = pipeline("text-classification", str(tiny.make()))
    rows = singles(TEXTS)
    classify.model = get_peft_model(classify.model, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    with mlflow.start_run():
        logged = mlflow.transformers.log_model(classify, **PLAIN)
    assert_same_scores(open_scorer(logged.model_uri).score(rows), plain_scores(classify, rows))


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("models:/absent/1", 'no model "absent"'),
        ("models:/foreign", "names no version"),
        ("models:/foreign/9", "could not find models:/foreign/9"),
        ("models:/foreign@chamipon", 'no alias "chamipon". Its aliases are: .*champion'),
        ("runs:/0123/model", "could not fetch runs:/0123/model"),
        ("models:/", "could not fetch"),
    ],
)
def test_wrong_uri(foreign, uri, message):
    with pytest.raises(UsageError, match=message):
        name_of(uri)


def test_model_of_another_library_is_refused(mlflow):
    from sklearn.dummy import DummyClassifier

    with mlflow.start_run():
        logged = mlflow.sklearn.log_model(DummyClassifier(), serialization_format="pickle", **PLAIN)
    with pytest.raises(UsageError, match="holds no folders with a transformers config"):
        name_of(logged.model_uri)


def test_name_with_a_quote_and_no_version_yet(mlflow):
    mlflow.MlflowClient().create_registered_model("it's new")
    with pytest.raises(UsageError, match="has no version"):
        name_of("models:/it's new/latest")
