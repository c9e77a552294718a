"""Generation in the engine, against transformers' `generate` on each row alone."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from transformers import pipeline

from sparkhf.engine.generation.kv_cache import KVCache
from sparkhf.errors import UsageError
from sparkhf.tasks.schemas import json_schema
from tests.helpers.generating import (
    DECODERS,
    GREEDY,
    MAX_NEW_TOKENS,
    PROMPTS,
    SAMPLED,
    TRANSLATORS,
    assert_as_alone,
    chatter,
    conversation,
    frequent_ends,
    loaded,
    plain_texts,
    writer,
)
from tests.helpers.reference import open_scorer, singles
from tests.helpers.tiny import MAX_LENGTH, WORDS, edit_json

INSTRUCTION = " ".join(WORDS) + " "


def engine(folder, generation=GREEDY, **settings):
    """Returns a scorer with the given generation settings."""
    return open_scorer(folder, generation=generation, **settings)


def texts_of(scorer, prompts=PROMPTS):
    return [result["texts"] for result in scorer.score(singles(prompts))]


@pytest.mark.parametrize("architecture", DECODERS + TRANSLATORS)
def test_greedy_text_is_that_of_each_row_alone_while_kv_cache_slots_are_refilled(tiny, architecture):
    own = architecture not in ("gpt_neox", "pegasus")
    folder = writer(tiny, architecture)
    how = {**GREEDY, "eos_token_id": frequent_ends(folder)}
    scorer = engine(folder, how, backend="packed" if own else "padded")
    scorer.runner.max_slots = 5
    results = scorer.score(singles(PROMPTS))
    assert_as_alone(results, folder, PROMPTS, **how)
    assert len({result["output_tokens"] for result in results}) > 1 and len({result["text"] for result in results}) > 2
    assert all(one["finish_reason"] == "stop" or one["output_tokens"] == MAX_NEW_TOKENS for one in results)
    assert (scorer.plan.backend, scorer.plan.warnings) == ("packed" if own else "padded", [])


@pytest.mark.parametrize("architecture", ["gpt2", "t5"])
@pytest.mark.parametrize(
    ("arguments", "backend"),
    [
        ({"repetition_penalty": 1.7, "no_repeat_ngram_size": 2, "min_new_tokens": 4}, "packed"),
        (
            {"min_length": 9, "bad_words_ids": [[20], [21, 22]], "suppress_tokens": [40], "forced_eos_token_id": 3},
            "packed",
        ),
        ({"num_beams": 3, "num_return_sequences": 2, "length_penalty": 2.0}, "padded"),
        ({"num_beams": 2, "no_repeat_ngram_size": 1, "min_length": 6}, "padded"),
        ({"encoder_repetition_penalty": 3.0}, "padded"),
    ],
)
def test_every_argument_is_honoured_by_a_path_that_can(tiny, architecture, arguments, backend):
    scorer = engine(folder := writer(tiny, architecture), {**GREEDY, **arguments})
    assert_as_alone(scorer.score(singles(PROMPTS[:10])), folder, PROMPTS[:10], **GREEDY, **arguments)
    assert scorer.plan.backend == backend


def test_arguments_go_over_the_models_own_config_and_task_prefix(tiny, tmp_path):
    (folder := tmp_path / "model").mkdir()
    for part in loaded(str(writer(tiny, "t5"))):
        part.save_pretrained(folder)
    edit_json(folder / "generation_config.json", max_length=5, repetition_penalty=2.0, _from_model_config=False)
    tasks = {
        "summarization": {"prefix": "dull "},
        "translation_a_to_b": {"prefix": "b "},
        "translation_a_to_c": {"prefix": "c "},
    }
    edit_json(folder / "config.json", task_specific_params=tasks)
    for task, prefix in (("summarization", "dull "), ("translation", "b "), ("translation_a_to_c", "c "), (None, "")):
        results = open_scorer(folder, task=task).score(singles(PROMPTS[:4]))
        assert_as_alone(results, folder, [prefix + prompt for prompt in PROMPTS[:4]])
    results = open_scorer(folder, task="summarization", prefix="", generation={"max_new_tokens": 7}).score(
        [("a film",)]
    )
    assert_as_alone(results, folder, ["a film"], max_new_tokens=7)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_shared_prefix_is_prefilled_once_and_each_prompt_once_for_all_its_samples(tiny, monkeypatch, architecture):
    folder = writer(tiny, architecture)
    read = []
    prefill = KVCache.prefill
    greedy, sampling = (
        engine(folder, how, prefix=INSTRUCTION, backend="packed", num_generations=n)
        for how, n in ((GREEDY, 1), (SAMPLED, 3))
    )
    assert_as_alone(greedy.score(singles(PROMPTS)), folder, [INSTRUCTION + prompt for prompt in PROMPTS], **GREEDY)

    def counted(cache, first, prompts):
        read.extend(len(prompt) - cache.prefix_length for prompt in prompts)
        prefill(cache, first, prompts)

    monkeypatch.setattr(KVCache, "prefill", counted)
    results = sampling.score(singles(PROMPTS))
    assert len(read) == len(PROMPTS) + 1 and {len(result["texts"]) for result in results} == {3}
    assert sum(read) <= sum(result["input_tokens"] - len(WORDS) for result in results) + len(WORDS) + 2


@pytest.mark.parametrize("architecture", ["gpt2", "bart"])
def test_seeded_samples_owe_nothing_to_neighbours_batches_or_the_backend(tiny, architecture):
    folder = writer(tiny, architecture)
    how = {"generation": {**SAMPLED, "top_p": 0.95}, "num_generations": 3}
    scorer = engine(folder, seed=1, **how)
    expected = texts_of(scorer)
    assert sum(len(set(texts)) > 1 for texts in expected) > len(PROMPTS) / 2
    scorer.runner.max_slots = 4
    assert texts_of(scorer, PROMPTS[::-1])[::-1] == expected == [texts_of(scorer, [one])[0] for one in PROMPTS]
    assert (
        texts_of(engine(folder, seed=1, backend="padded", **how)) == expected != texts_of(engine(folder, seed=2, **how))
    )
    beams = engine(folder, {**SAMPLED, "num_beams": 2}, seed=1)
    assert texts_of(beams, PROMPTS[:3]) == texts_of(beams, PROMPTS[2::-1])[::-1]


def test_equal_prompts_without_a_seed_are_drawn_from_the_models_distribution(tiny):
    tokenizer, model = loaded(str(folder := writer(tiny)))
    scorer = engine(folder, {"max_new_tokens": 1, "do_sample": True, "temperature": 2.0, "top_k": 5})
    with torch.no_grad():
        best = (model(**tokenizer("a film", return_tensors="pt")).logits[0, -1] / 2).topk(5)
    drawn = Counter(result["text"] for result in scorer.score([("a film",)] * 3000))
    counts = [drawn[tokenizer.decode([token], skip_special_tokens=True)] for token in best.indices]
    assert sum(counts) == 3000 and chisquare(counts, 3000 * best.values.double().softmax(0).numpy()).pvalue > 1e-6


@pytest.mark.parametrize("backend", ["packed", "padded"])
def test_stop_string_ends_the_text_before_it(tiny, backend):
    folder = writer(tiny)
    endless = {"max_new_tokens": MAX_NEW_TOKENS}
    whole = engine(folder, endless, backend=backend).score(singles(PROMPTS))
    stop = whole[0]["text"][6:10]
    stopped = engine(folder, {**endless, "stop_strings": [stop]}, backend=backend).score(singles(PROMPTS))
    assert [one["text"] for one in stopped] == [one["text"].partition(stop)[0] for one in whole]
    assert (whole[0]["finish_reason"], stopped[0]["finish_reason"]) == ("length", "stop")
    assert stopped[0]["output_tokens"] < MAX_NEW_TOKENS


@pytest.mark.parametrize("architecture", ["gpt2", "bart"])
@pytest.mark.parametrize("how", [{}, {"do_sample": True}, {"num_beams": 2}])
def test_answer_is_one_of_the_choices(tiny, architecture, how):
    choices = ["good", "good film", "Not very GOOD", "zq"]
    results = engine(writer(tiny, architecture), how, choices=choices).score(singles(PROMPTS))
    assert {result["text"] for result in results} <= set(choices)
    assert {result["finish_reason"] for result in results} == {"stop"}


def test_choice_of_one_token_is_the_models_likeliest(tiny):
    tokenizer, model = loaded(str(folder := writer(tiny)))
    with torch.no_grad():
        logits = [model(**tokenizer(prompt, return_tensors="pt")).logits[0, -1] for prompt in PROMPTS]
    expected = [[WORDS[own[tokenizer.convert_tokens_to_ids(WORDS)].argmax()]] for own in logits]
    assert texts_of(engine(folder, {}, choices=WORDS)) == expected


def prompt_of(scorer, row):
    """Returns the tokens of a row's prompt as one text, and whether the prompt was truncated."""
    (prepared,) = scorer.task.prepare([row])
    return " ".join(scorer.task.tokenizer.convert_ids_to_tokens(prepared.model_inputs[0].ids)), prepared.truncated


@pytest.fixture(scope="module")
def chat(tiny, tmp_path_factory):
    """Returns the scorer of a tiny chat model with a system prompt, and the model's folder."""
    return engine(folder := chatter(tiny, tmp_path_factory.mktemp("chat")), system="not dull", max_length=32), folder


def test_chat_model_gets_its_template_from_text_or_messages(chat):
    scorer, folder = chat
    turns = [("system", "not dull"), ("user", "a film")]
    tokenizer = loaded(str(folder))[0]
    messages = [{"role": role, "content": content} for role, content in turns]
    ids = tokenizer(tokenizer.apply_chat_template(messages, tokenize=False), add_special_tokens=False)["input_ids"]
    results = scorer.score([("a film",), conversation(*turns), conversation(("User", "a film"))])
    assert_as_alone(results, folder, [ids] * 3, **GREEDY)
    assert ["error" in one for one in scorer.score([conversation(), conversation(("user", None))])] == [True, True]


def test_row_cannot_spell_the_templates_special_tokens(chat):
    prompt, _ = prompt_of(chat[0], ("good [SEP] [CLS] s bad",))
    assert (prompt.count("[SEP]"), prompt.count("[CLS]")) == (2, 3)


@given(st.integers(0, 60), st.integers(0, 5))
def test_long_conversation_is_cut_inside_its_template(chat, words, earlier):
    turns = [("user", "bad"), ("assistant", "it")] * earlier + [("user", "film " + "good " * words)]
    prompt, truncated = prompt_of(chat[0], conversation(*turns))
    assert (
        prompt.startswith("[CLS] s not dull [SEP] [CLS] u") and prompt.endswith("[SEP] [CLS] a") and "u film" in prompt
    )
    assert len(prompt.split()) <= 32 and truncated == (11 + 8 * earlier + words > 32)
    assert prompt.count("good") >= min(words, 20)


def test_template_is_filled_once_and_only_its_longest_value_is_cut(tiny):
    scorer = engine(writer(tiny, "t5"), template='{"a": 1} {plot} but {film} ! {plot}', max_length=30)
    rows = [("{film}", "{0} {plot}"), ("dull", "good " * 1_000_000)]
    results = scorer.score(rows)
    assert_as_alone(results[:1], writer(tiny, "t5"), ['{"a": 1} {film} but {0} {plot} ! {film}'], **GREEDY)
    assert prompt_of(scorer, rows[1])[0].endswith("good ! dull [SEP]")
    assert [(one["input_tokens"], one["truncated"]) for one in results[1:]] == [(30, True)]


def test_bare_prompt_keeps_its_end_and_an_empty_one_is_an_input(tiny):
    scorer = engine(folder := writer(tiny))
    long, empty, null, bad = scorer.score(singles(["bad " * 99 + "a film", "", None, b"\xff"]))
    assert long["truncated"] and long["input_tokens"] == MAX_LENGTH - MAX_NEW_TOKENS
    assert prompt_of(scorer, ("bad " * 99 + "a film",))[0].endswith("bad a film")
    assert (empty["input_tokens"], null, list(bad)) == (1, {}, ["error"])
    (result,) = engine(folder, {"max_new_tokens": 999, "suppress_tokens": [3]}).score([("a film",)])
    assert (result["output_tokens"], result["finish_reason"]) == (MAX_LENGTH - 2, "length")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"generation": {"max_new_token": 1}}, 'Did you mean "max_new_tokens"'),
        ({"generation": {"temperature": 0.5}}, "no effect without sampling"),
        ({"generation": {"do_sample": True, "top_p": 7}}, "generate refuses"),
        ({"generation": {"max_new_tokens": 0}}, "above 0"),
        ({"generation": {"output_scores": True}}, "no field"),
        ({"generation": {"do_sample": False}, "num_generations": 2}, 'need "do_sample"'),
        ({"generation": {"num_beams": 2}, "backend": "packed"}, "only transformers' generate has num_beams"),
        ({"num_generations": 2, "backend": "ctranslate2"}, "without sampling"),
        ({"max_new_tokens": 5}, 'goes in "generation"'),
        ({"system": "good"}, "for chat models"),
        ({"template": "{}"}, "names no column"),
        ({"prefix": "good " * 50}, "without a row's text"),
        ({"choices": "yes,no"}, "two or more"),
        ({"choices": ["Good", "good"]}, "the same tokens"),
    ],
)
def test_setting_that_would_be_ignored_or_cannot_work_is_refused(tiny, settings, message):
    with pytest.raises(UsageError, match=message):
        open_scorer(writer(tiny), **settings)


def test_lack_of_memory_shrinks_the_batch(tiny, monkeypatch):
    scorer = engine(writer(tiny), backend="packed")
    decode_step = KVCache.decode_step
    expected = texts_of(scorer)

    def cramped(cache, tokens):
        if len(tokens) > 6:
            raise MemoryError
        return decode_step(cache, tokens)

    monkeypatch.setattr(KVCache, "decode_step", cramped)
    assert texts_of(scorer) == expected


def test_pipeline_object_runs_with_its_own_arguments(tiny):
    generate = pipeline("text-generation", str(writer(tiny)), device="cpu", do_sample=False, max_new_tokens=5)
    results = open_scorer(generate).score(singles(PROMPTS[:4]))
    assert_as_alone(results, writer(tiny), PROMPTS[:4], max_new_tokens=5)


def test_deepspeed_engine_generates(tiny):
    scorer = engine(folder := writer(tiny, "llama"), backend="deepspeed")
    assert_as_alone(scorer.score(singles(PROMPTS[:6])), folder, PROMPTS[:6], **GREEDY)
    assert scorer.plan.backend == "deepspeed"


@pytest.mark.parametrize(("architecture", "kind"), [("llama", "CAUSAL_LM"), ("t5", "SEQ_2_SEQ_LM")])
def test_adapter_is_merged_into_its_base_model(tiny, tmp_path, architecture, kind):
    from peft import LoraConfig, get_peft_model

    tokenizer, model = loaded.__wrapped__(str(base := writer(tiny, architecture)))
    adapted = get_peft_model(model, LoraConfig(task_type=kind, init_lora_weights=False, lora_alpha=64)).eval()
    adapted.save_pretrained(tmp_path)
    skip = [1 if architecture == "t5" else len(tokenizer(prompt)["input_ids"]) for prompt in PROMPTS[:6]]
    outputs = [
        adapted.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=6)[0] for prompt in PROMPTS[:6]
    ]
    expected = [[tokenizer.decode(ids[n:], skip_special_tokens=True)] for ids, n in zip(outputs, skip, strict=True)]
    assert texts_of(engine(tmp_path, {"max_new_tokens": 6}), PROMPTS[:6]) == expected
    assert expected != [[plain_texts(base, prompt, max_new_tokens=6)[0][0]] for prompt in PROMPTS[:6]]


def test_classifiers_adapter_brings_its_head(tiny, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    base = str(tiny.make("bert", "AutoModel", num_labels=2))
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=4)
    (adapted := get_peft_model(model, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()).save_pretrained(
        tmp_path
    )
    expected = adapted(**AutoTokenizer.from_pretrained(base)("a film", return_tensors="pt")).logits[0].softmax(0)
    (result,) = open_scorer(tmp_path).score([("a film",)])
    assert [score for _, score in sorted(result["scores"].items())] == pytest.approx(expected.tolist(), abs=1e-4)


SIMPLE = st.sampled_from(["string", "boolean", "long", "double"])
KINDS = st.recursive(
    SIMPLE,
    lambda inner: (
        inner.map(lambda kind: {"type": "array", "elementType": kind})
        | inner.map(lambda kind: {"type": "map", "keyType": "string", "valueType": kind})
        | st.lists(inner, min_size=1, max_size=3).map(
            lambda kinds: {
                "type": "struct",
                "fields": [{"name": f"f{n}", "type": kind} for n, kind in enumerate(kinds)],
            }
        )
    ),
    max_leaves=5,
)


@given(KINDS)
def test_spark_type_survives_the_way_through_json_schema(kind):
    schema = json_schema.forbid_extra_properties(json_schema.from_spark(kind))
    assert json_schema.to_spark(schema, schema) == kind


@pytest.mark.parametrize(
    "schema",
    [
        {"type": ["string", "integer"]},
        {"type": "array"},
        {"type": "array", "items": {"$ref": "#"}},
        {"$ref": "https://localhost/a"},
    ],
)
def test_json_schema_that_no_column_can_hold_is_refused(schema):
    with pytest.raises(UsageError, match='"schema"'):
        json_schema.to_spark(schema, schema)
