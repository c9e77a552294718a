"""Real language models, on sparkhf's own decoder and CTranslate2, against `generate` on each row alone."""

import json
from itertools import product
from typing import Literal

import pytest
from pydantic import BaseModel, Field

import sparkhf
from sparkhf.errors import UsageError
from tests.helpers.generating import (
    assert_as_alone,
    loaded,
)
from tests.helpers.reference import open_scorer, singles

GPT2 = "distilbert/distilgpt2"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google-t5/t5-small"
TEXTS = [
    "The house is wonderful.",
    "Hello",
    "Prices in the old town rose by 5% last year, the mayor said.",
    "Café 😀 {x}",
]
SHORT = {"max_new_tokens": 14}


@pytest.mark.parametrize(("name", "backend"), [(CHAT, "packed"), *product([GPT2, T5], ["packed", "ctranslate2"])])
def test_greedy_text_is_generates(name, backend):
    scorer = open_scorer(name, task="translation" if name == T5 else None, generation=SHORT, backend=backend)
    prompts = [f"translate English to German: {text}" for text in TEXTS] if name == T5 else TEXTS
    if name == CHAT:
        turns = [[{"role": "user", "content": text}] for text in TEXTS]
        prompts = loaded(CHAT)[0].apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    assert_as_alone(scorer.score(singles(TEXTS)), name, prompts, **SHORT)
    assert (scorer.plan.backend, scorer.plan.warnings) == (backend, [])


def test_model_may_lack_the_tokenizers_last_special_token_as_bart_large_cnn_does(tmp_path):
    tokenizer, model = loaded.__wrapped__(GPT2)
    tokenizer.save_pretrained(tmp_path)
    model.config.update({"vocab_size": len(tokenizer) - 1, "n_layer": 1, "n_embd": 12, "bos_token_id": 0})
    model.config.eos_token_id = 0
    type(model)(model.config).save_pretrained(tmp_path)
    scorer = open_scorer(tmp_path, generation=SHORT, backend="packed")
    plain, with_special = scorer.score(singles(["Hello", tokenizer.eos_token]))
    assert plain["output_tokens"] == 14 and "token" in with_special["error"]


def test_auto_takes_ctranslate2_unless_there_is_a_long_instruction():
    plans = [open_scorer(GPT2, prefix="Say more. " * times, generation=SHORT).plan for times in (1, 30)]
    assert [plan.backend for plan in plans] == ["ctranslate2", "packed"]


def test_fast_translates_nearly_alike():
    exact, fast = (open_scorer(T5, task="translation", precision=how, backend="packed") for how in ("exact", "int8"))
    assert (fast.plan.backend, fast.plan.precision) == ("packed", "int8")
    assert exact.score([(TEXTS[0],)])[0]["text"] == fast.score([(TEXTS[0],)])[0]["text"] == "Das Haus ist wunderbar."


class Place(BaseModel):
    name: str = Field(max_length=12)


class Review(BaseModel):
    mood: Literal["good", "bad"]
    stars: int = Field(ge=1, le=5)
    places: list[Place] = Field(max_length=2)
    price: float | None = Field(ge=0, le=9)


@pytest.mark.parametrize("how", [{}, {"do_sample": True, "temperature": 1.5}, {"num_beams": 2}])
def test_text_follows_the_schema(how):
    scorer = open_scorer(GPT2, schema=json.dumps(Review.model_json_schema()), generation=how, seed=0)
    assert (
        scorer.task.fields["value"] == "struct<mood:string,stars:bigint,places:array<struct<name:string>>,price:double>"
    )
    for result in scorer.score(singles(TEXTS[:2])):
        assert Review.model_validate_json(result["text"]).model_dump() == result["value"]


def test_schema_that_is_cut_short_has_no_value_and_one_that_cannot_be_spelled_is_refused():
    schema = json.dumps(Review.model_json_schema())
    (result,) = open_scorer(GPT2, schema=schema, generation={"max_new_tokens": 3}).score([("A review: ",)])
    assert result["finish_reason"] == "length" and "value" not in result
    with pytest.raises(UsageError, match="tokenizer"):
        open_scorer(T5, schema=schema)


def test_chat_model_picks_among_choices():
    scorer = open_scorer(CHAT, template="What is the capital of {country}?", choices=["Paris", "Tokyo", "São Paulo"])
    assert [result["text"] for result in scorer.score([("France",), ("Japan",)])] == ["Paris", "Tokyo"]


def test_schema_gives_a_typed_column(spark):
    ask = sparkhf.predict_udf("distilbert/distilgpt2", schema="stars int, good boolean", backend="packed")
    scored = spark.createDataFrame([("A review, as JSON: ",)], ["text"]).coalesce(1).select(ask("text").value)
    assert scored.schema[0].dataType.simpleString() == "struct<stars:int,good:boolean>"
    assert list(map(type, scored.first()[0])) == [int, bool]
