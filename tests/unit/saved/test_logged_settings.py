"""The settings of a pipeline, in memory or logged in MLflow, are followed or refused by name."""

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from transformers import pipeline

from sparkhf import UsageError
from sparkhf.models import resolve_model
from sparkhf.settings.model import ModelChoice
from tests.helpers.generating import PROMPTS, conversation, writer
from tests.helpers.reference import assert_same_scores, embeddings, open_scorer, plain_scores, singles, spec_of
from tests.helpers.saved.sentence import PROMPTS as SAVED_PROMPTS
from tests.helpers.saved.sentence import sentence_model, with_template
from tests.helpers.text_tasks import NLI, tagger
from tests.helpers.tiny import TEXTS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
GREEDY = {"max_new_tokens": 3, "do_sample": False, "return_full_text": False}
ROWS = [prompt[:20] for prompt in PROMPTS[:4]]


@pytest.fixture
def log(mlflow):
    """Returns a function that logs a model in the transformers flavor, and returns its URI."""

    def log_model(folder, task, params=None, **arguments):
        signature = mlflow.models.infer_signature(["a"], None, params) if not task.startswith("llm/") else None
        with mlflow.start_run():
            return mlflow.transformers.log_model(
                str(folder), task=task, name="model", pip_requirements=[], signature=signature, **arguments
            ).model_uri

    return log_model


def texts(model, **settings):
    return [result["text"] for result in open_scorer(model, backend="padded", **settings).score(singles(ROWS))]


@pytest.mark.parametrize(
    "logged",
    [
        {"model_config": GREEDY},
        {"model_config": {**GREEDY, "temperature": 0.5, "repetition_penalty": 9.0}, "params": {"max_new_tokens": 5}},
        {"model_config": {**GREEDY, "skip_special_tokens": False}, "prompt_template": "{{a}} is {prompt} ?"},
        {"model_config": {**GREEDY, "prefix": "not ", "num_beams": 3, "length_penalty": 0.1}},
        {"model_config": {**GREEDY, "add_special_tokens": False}},
    ],
    ids=["length", "signature", "template", "beams", "no special tokens"],
)
def test_text_is_that_of_the_pyfunc(mlflow, log, tiny, tmp_path, logged):
    folder = with_template(tiny, tmp_path / "model", "AutoModelForCausalLM", eos_token_id=None)
    uri = log(folder, "text-generation", **logged)
    pyfunc = mlflow.pyfunc.load_model(uri)
    assert texts(uri) == [pyfunc.predict([row])[0] for row in ROWS]


def test_users_settings_go_over_the_logged_ones_and_leave_the_others(log, tiny, tmp_path):
    folder = with_template(tiny, tmp_path / "model", "AutoModelForCausalLM")
    uri = log(folder, "text-generation", model_config={"max_new_tokens": 4})
    penalty = {"repetition_penalty": 9.0}
    both = {"generation": {"max_new_tokens": 4, **penalty}}
    assert texts(uri, generation=penalty) == texts(folder, chat=False, **both)
    assert texts(uri, generation=penalty, system="be good") == texts(folder, system="be good", **both)
    chat = [conversation(("user", "the film"))]
    assert open_scorer(uri, generation=penalty).score(chat) == open_scorer(folder, **both).score(chat)


def test_model_that_was_logged_without_settings_keeps_its_fingerprint(log, tiny):
    uri = log(writer(tiny), "text-generation", model_config={"batch_size": 4, "return_full_text": False})
    assert spec_of(uri).fingerprint == spec_of(writer(tiny)).fingerprint


def test_embeddings_task_takes_the_first_token_as_the_pyfunc_does(mlflow, log, tiny):
    uri = log(tiny.make("bert", "AutoModel"), "llm/v1/embeddings")
    expected = [entry["embedding"] for entry in mlflow.pyfunc.load_model(uri).predict({"input": ROWS})["data"]]
    np.testing.assert_allclose(embeddings(open_scorer(uri).score(singles(ROWS))), expected, atol=1e-4)


def test_template_of_fill_mask(log, tiny):
    folder = tiny.make("bert", "AutoModelForMaskedLM")
    results = open_scorer(log(folder, "fill-mask", prompt_template="{prompt} is [MASK]")).score(singles(ROWS))
    expected = pipeline("fill-mask", str(folder))([f"{row} is [MASK]" for row in ROWS])
    assert [result["candidates"][0]["score"] for result in results] == pytest.approx(
        [each[0]["score"] for each in expected], abs=1e-4
    )


def test_names_are_taken_as_the_pipeline_takes_them(log, tiny):
    uri = log(tiny.make(), "text-classification", model_config={"function_to_apply": "SIGMOID"})
    rows = singles(TEXTS)
    assert_same_scores(open_scorer(uri).score(rows), plain_scores(tiny.make(), rows, function_to_apply="SIGMOID"))
    uri = log(tiny.make(id2label=NLI), "zero-shot-classification", model_config={"candidate_labels": "good, bad"})
    assert spec_of(uri).options == {"labels": ["good", "bad"]}


def test_parameters_of_the_sentence_transformers_flavor(mlflow, tiny, tmp_path):
    model = SentenceTransformer(str(sentence_model(tiny, tmp_path, prompts=SAVED_PROMPTS)))

    def log_with(params):
        signature = mlflow.models.infer_signature(["a"], None, params)
        with mlflow.start_run():
            return mlflow.sentence_transformers.log_model(
                model, name="m", pip_requirements=[], signature=signature
            ).model_uri

    uri = log_with({"prompt_name": "query", "truncate_dim": 8, "normalize_embeddings": True, "batch_size": 2})
    found = embeddings(open_scorer(uri).score(singles(TEXTS)))
    np.testing.assert_allclose(found, mlflow.pyfunc.load_model(uri).predict(TEXTS), atol=1e-4)
    assert "prompt_name" not in spec_of(uri, prefix="a ").options
    with pytest.raises(UsageError, match='the parameter "precision"'):
        spec_of(log_with({"precision": "binary"}))


@pytest.mark.parametrize(
    ("task", "arguments"),
    [
        ("text-classification", {"add_special_tokens": False}),
        ("text-classification", {"truncation": "only_second"}),
        ("token-classification", {"ignore_labels": ["O", "PER"]}),
        ("text-generation", {"continue_final_message": True}),
    ],
)
def test_argument_that_cannot_be_followed_is_refused_by_name(log, tiny, task, arguments):
    folder = {"text-classification": tiny.make(), "token-classification": tagger(tiny)}.get(task) or writer(tiny)
    for model in (log(folder, task, model_config=arguments), pipeline(task, str(folder), **arguments)):
        with pytest.raises(UsageError, match=f'has "{next(iter(arguments))}"'):
            spec_of(model)


def test_argument_for_windows_gets_a_warning(tiny):
    find_entities = pipeline("ner", str(tagger(tiny)), aggregation_strategy="first", stride=5)
    with resolve_model(ModelChoice(model=find_entities)) as resolved:
        assert 'has "stride"' in resolved.warnings[0]


def test_pipeline_keeps_its_stop_sequence_and_its_way_of_decoding(tiny):
    write = pipeline("text-generation", str(writer(tiny)), skip_special_tokens=False, stop_sequence="good", **GREEDY)
    with resolve_model(ModelChoice(model=write)) as resolved:
        assert resolved.defaults["options"]["generation"]["stop_strings"] == ["good"]
    assert open_scorer(write).task.decoding.detokenize([2, 5]) == "[CLS] the"
