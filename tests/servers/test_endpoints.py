"""`transformers serve` and llama.cpp's server as endpoints, against plain transformers."""

import numpy as np
import pytest
import torch

import sparkhf
from sparkhf.errors import UsageError
from sparkhf.tasks.label_prompt import texts_around
from tests.helpers.generating import conversation, loaded, plain_texts
from tests.helpers.model_servers import CHAT_MODEL
from tests.helpers.reference import open_scorer, plain_label_scores, singles
from tests.helpers.remote import ask

TEXTS = ["The match ended in a draw after a late goal.", "Shares fell as the bank reported a loss."]
LABELS = {"Sports": "games and athletes", "Business": "companies and markets"}
SHORT = {"max_new_tokens": 10}


@pytest.fixture(params=["transformers_serve", "llama"])
def url(request):
    return request.getfixturevalue(request.param)


def plain_reply(*turns):
    messages = [{"role": role, "content": content} for role, content in turns]
    ids = loaded(CHAT_MODEL)[0].apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    ((text, count),) = plain_texts(CHAT_MODEL, ids, **SHORT)
    return {"text": text, "input_tokens": len(ids), "output_tokens": count}


def test_template_chat_and_plain_prompt_give_the_texts_and_tokens_of_transformers(url):
    model = {"model": CHAT_MODEL, "generation": SHORT}
    (filled,) = ask(url, [("rain", "Paris")], template="Is there {what} in {where}?", system="Be brief.", **model)
    assert filled.items() >= plain_reply(("system", "Be brief."), ("user", "Is there rain in Paris?")).items()
    turns = [("user", "Name a colour."), ("assistant", "Red."), ("user", "And another?")]
    assert ask(url, [conversation(*turns)], **model)[0].items() >= plain_reply(*turns).items()
    (continued,) = ask(url, ["The sky"], chat=False, **model)
    assert (continued["text"], continued["finish_reason"]) == (
        plain_texts(CHAT_MODEL, "The sky", **SHORT)[0][0],
        "length",
    )


@pytest.mark.parametrize("count", [3, 6])
def test_several_samples_differ_and_a_seed_repeats_them(url, count):
    how = {"model": CHAT_MODEL, "num_generations": count, "seed": 1, "generation": {**SHORT, "temperature": 1}}
    (first,), (again,) = (ask(url, ["Invent a name for a boat."], **how) for _ in range(2))
    assert len(first["texts"]) == count and len(set(first["texts"])) > 1 and first["texts"] == again["texts"]


def test_row_that_is_too_long_gets_an_error_and_the_others_their_texts(url):
    too_long, short = ask(url, ["a b " * 9000, "Hello"], model=CHAT_MODEL, generation=SHORT)
    assert "too long" in too_long["error"] and short["text"]


def test_unknown_model_and_missing_embeddings_stop_the_run(transformers_serve, llama):
    with pytest.raises(UsageError, match="pinned to"):
        ask(transformers_serve, TEXTS, model="other")
    for url in (transformers_serve, llama):
        with pytest.raises(UsageError, match="no /embeddings"):
            ask(url, TEXTS, model=CHAT_MODEL, task="feature-extraction")


def test_server_that_ignores_constraints_gives_errors_and_no_values(transformers_serve):
    for constraint in ({"choices": ["red", "blue"]}, {"schema": '{"type": "integer"}'}):
        (result,) = ask(transformers_serve, ["Describe the sky."], model=CHAT_MODEL, generation=SHORT, **constraint)
        assert list(result) == ["error"] and "response_format" in result["error"]


def test_choices_and_schema_fill_typed_columns(spark, llama):
    rows = spark.createDataFrame([("The kettle broke after 3 days.",), (None,)], "text string")
    extract = sparkhf.predict_udf("m", endpoint=llama, template="As JSON: {text}", schema="product string, days int")
    choose = sparkhf.predict_udf("m", endpoint=llama, template="Good or bad? {text}", choices=["good", "bad"])
    scored = rows.select(extract("text").value.alias("value"), choose("text").text.alias("choice"))
    assert scored.schema.simpleString() == "struct<value:struct<product:string,days:int>,choice:string>"
    first, null = scored.collect()
    assert (first.value.days, first.choice in ("good", "bad"), tuple(null)) == (3, True, (None, None))


def test_label_scores_of_the_worker_are_those_of_transformers():
    prompts = [text.join(texts_around(list(LABELS), LABELS)) for text in TEXTS]
    with torch.no_grad():
        expected = [plain_label_scores(*loaded(CHAT_MODEL), prompt, LABELS) for prompt in prompts]
    for result, scores in zip(open_scorer(CHAT_MODEL, labels=LABELS).score(singles(TEXTS)), expected, strict=True):
        assert result["scores"] == pytest.approx(scores, abs=1e-4)


def test_label_scores_of_a_server_are_transformers_probabilities_where_the_answer_names_the_label(llama):
    tokenizer, model = loaded(CHAT_MODEL)
    token_labels = [tokenizer.decode([token]).strip(' "').title() for token in range(len(tokenizer))]
    for text, result in zip(TEXTS, ask(llama, TEXTS, labels=LABELS), strict=True):
        messages = [{"role": "user", "content": text.join(texts_around(list(LABELS), LABELS))}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=24, output_logits=True, return_dict_in_generate=True)
        logits = next(step[0] for step in output.logits if token_labels[step.argmax()] in LABELS)
        weights = {label: logits.softmax(0)[np.array(token_labels) == label].sum().item() for label in LABELS}
        expected = {label: weight / sum(weights.values()) for label, weight in weights.items()}
        # A server lists only its 20 likeliest tokens.
        assert result["scores"] == pytest.approx(expected, abs=0.02) and result["label"] == max(
            expected, key=expected.get
        )


def test_server_without_log_probabilities_gives_a_label_and_null_scores(transformers_serve):
    results = ask(transformers_serve, TEXTS, model=CHAT_MODEL, labels=LABELS)
    assert any("label" in result for result in results)
    assert all(result.get("label") in LABELS or "none of the labels" in result["error"] for result in results)
    assert not any("scores" in result or "score" in result for result in results)


def test_embeddings_are_those_of_transformers_and_can_be_searched(spark, llama_embedder, tmp_path):
    tokenizer, model = loaded(CHAT_MODEL)
    with torch.no_grad():
        means = [model.model(**tokenizer(text, return_tensors="pt"))[0][0].mean(dim=0) for text in TEXTS]
    index = str(tmp_path / "index")
    rows = spark.createDataFrame(list(enumerate(TEXTS)), "id int, text string")
    job = {"task": "feature-extraction", "endpoint": llama_embedder, "revision": "2"}
    summary = sparkhf.score_table("m", input=rows, output=index, key="id", **job)
    stored = [row.prediction.embedding for row in spark.read.format("delta").load(index).sort("id").collect()]
    np.testing.assert_allclose(stored, torch.nn.functional.normalize(torch.stack(means)), atol=1e-3)
    assert summary.input_tokens == sum(len(tokenizer(text)["input_ids"]) for text in TEXTS)
    (match,) = sparkhf.retrieve(index=index, query=TEXTS[1], k=1, endpoint=llama_embedder).collect()
    assert (match.match.id, match.score) == (1, pytest.approx(1, abs=1e-3))
    with pytest.raises(UsageError, match='Give its "endpoint"'):
        sparkhf.retrieve(index=index, query="a")
