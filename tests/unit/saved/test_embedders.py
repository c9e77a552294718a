"""All that sentence-transformers saves with an embedder is followed, or refused by name."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from sparkhf import UsageError
from tests.helpers.media import make_image, saved
from tests.helpers.reference import embeddings, open_scorer, singles, spec_of
from tests.helpers.saved.sentence import (
    FLAT_TEMPLATE,
    PROMPTS,
    STRUCTURED_TEMPLATE,
    assert_equal_embeddings,
    encoded,
    save,
    sentence_model,
    with_template,
)
from tests.helpers.tiny import MAX_LENGTH, SIZES, TEXTS, VOCABULARY, edit_json, make_tokenizer

IMAGES = [make_image(seed) for seed in range(3)]
STEPS = {
    "dense": lambda: modules.Dense(32, 32, activation_function=torch.nn.GELU()),
    "residual": lambda: modules.Dense(32, 32, bias=False, use_residual=True),
    "norm": lambda: modules.LayerNorm(32),
    "normalize": modules.Normalize,
    "dropout": modules.Dropout,
}


@settings(max_examples=25)
@given(
    poolings=st.sampled_from(["mean", "cls", "max", "lasttoken", "weightedmean"]),
    include_prompt=st.booleans(),
    has_template=st.booleans(),
    token_step=st.booleans(),
    steps=st.lists(st.sampled_from(sorted(STEPS)), max_size=3),
    default_prompt=st.sampled_from([None, "document"]),
    prompt_name=st.sampled_from([None, "query"]),
    saved_dimensions=st.sampled_from([None, 16]),
    dimensions=st.sampled_from([None, 5]),
    normalize=st.sampled_from([None, True]),
)
def test_any_combination_gives_the_vectors_of_encode(
    tiny,
    tmp_path_factory,
    poolings,
    include_prompt,
    has_template,
    token_step,
    steps,
    default_prompt,
    prompt_name,
    saved_dimensions,
    dimensions,
    normalize,
):
    folder = tmp_path_factory.mktemp("combination")
    plain = with_template(tiny, folder / "plain", "AutoModel") if has_template else tiny.make("bert", "AutoModel")
    torch.manual_seed(0)
    chain = [
        modules.Transformer(str(plain), max_seq_length=24),
        *([modules.Dense(32, 32, module_input_name="token_embeddings")] if token_step else []),
        modules.Pooling(32, poolings, include_prompt=include_prompt),
        *(STEPS[name]() for name in steps),
    ]
    arguments = {"prompts": dict(PROMPTS), "default_prompt_name": default_prompt, "truncate_dim": saved_dimensions}
    save(SentenceTransformer(modules=chain, **arguments), folder / "saved")
    expected = encoded(
        folder / "saved", prompt_name=prompt_name, truncate_dim=dimensions, normalize_embeddings=bool(normalize)
    )
    assert_equal_embeddings(
        folder / "saved", expected, prompt_name=prompt_name, dimensions=dimensions, normalize=normalize
    )


def test_options_that_change_the_vectors_change_the_fingerprint_and_no_others_do(tiny, tmp_path):
    folder = sentence_model(tiny, tmp_path, after=[modules.Normalize()], prompts=PROMPTS, default_prompt_name="query")

    def fingerprint(**options):
        return spec_of(folder, **options).fingerprint

    assert fingerprint() == fingerprint(prompt_name="query", chat=False, normalize=True)
    changed = [{}, {"prompt_name": "document"}, {"dimensions": 8}, {"dimensions": 8, "normalize": True}]
    assert len({fingerprint(**options) for options in changed}) == len(changed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_name": "Querry"}, 'no prompt "Querry". Did you mean "query"'),
        ({"prompt_name": "query", "prefix": "a"}, "only one of"),
        ({"dimensions": 33}, "embeddings have 32"),
        ({"chat": True}, "its tokenizer has none"),
    ],
)
def test_wrong_option_is_refused_on_the_driver(tiny, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        spec_of(sentence_model(tiny, tmp_path, prompts=PROMPTS), **options)


@pytest.mark.parametrize("template", [FLAT_TEMPLATE, STRUCTURED_TEMPLATE], ids=["flat", "structured"])
def test_plain_decoder_is_embedded_through_its_chat_template(tiny, tmp_path, template):
    folder = with_template(tiny, tmp_path / "model", "AutoModelForCausalLM", template)
    scorer = assert_equal_embeddings(
        folder, encoded(folder, prompt="the plot"), task="feature-extraction", prefix="the plot"
    )
    assert scorer.score([("good " * 100,)])[0]["truncated"]
    without = spec_of(folder, task="feature-extraction", chat=False)
    assert (without.corrections, spec_of(folder, task="feature-extraction").corrections) == ((), ("chat-template",))
    plain = encoded(tiny.make("llama", "AutoModelForCausalLM"))
    assert_equal_embeddings(folder, plain, task="feature-extraction", chat=False)


def test_template_of_a_model_in_the_older_layout_is_not_used_and_its_results_stay(tiny, tmp_path):
    folder = save(SentenceTransformer(str(with_template(tiny, tmp_path / "plain", "AutoModel"))), tmp_path / "saved")
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 20}')
    assert_equal_embeddings(folder)
    assert spec_of(folder).corrections == ()


def test_long_text_is_read_in_windows_that_each_have_the_template(tiny, tmp_path):
    folder = with_template(tiny, tmp_path / "model", "AutoModelForCausalLM")
    scorer = open_scorer(folder, task="feature-extraction", long_text="window")
    (result,) = scorer.score([("good " * 30 + "bad " * 30,)])
    first, second = SentenceTransformer(str(folder)).encode(["good " * 30, "bad " * 30], batch_size=1)
    mean = (first + second) / 2
    assert result["embedding"] / np.linalg.norm(result["embedding"]) == pytest.approx(
        mean / np.linalg.norm(mean), abs=1e-4
    )
    assert not result["truncated"]


def test_saved_processing_arguments_hold(tiny, tmp_path):
    arguments = {"text": {"max_length": 14}, "chat_template": {"add_generation_prompt": True}}
    encoder = modules.Transformer(
        str(with_template(tiny, tmp_path / "plain", "AutoModel")), processing_kwargs=arguments
    )
    assert_equal_embeddings(save(SentenceTransformer(modules=[encoder, modules.Pooling(32)]), tmp_path / "saved"))


def test_decoder_that_is_not_causal_is_pooled_by_the_mean(tiny):
    assert_equal_embeddings(tiny.make("llama", "AutoModelForCausalLM", is_causal=False), task="feature-extraction")


@pytest.mark.parametrize("task_type", ["FEATURE_EXTRACTION", None])
@pytest.mark.parametrize("base_class", ["AutoModel", "AutoModelForMaskedLM"])
def test_adapter_keeps_the_modules_and_prompts_that_were_saved_with_it(tiny, tmp_path, task_type, base_class):
    torch.manual_seed(0)
    chain = [modules.Transformer(str(tiny.make("bert", base_class))), modules.Pooling(32, "cls"), modules.Normalize()]
    model = SentenceTransformer(modules=chain, prompts=PROMPTS, default_prompt_name="query")
    before = model.encode(TEXTS)
    model.add_adapter(LoraConfig(task_type=task_type, init_lora_weights=False))
    expected = model.encode(TEXTS)
    assert np.abs(expected - before).max() > 0.01
    assert_equal_embeddings(save(model, tmp_path), expected)
    assert spec_of(tmp_path).fingerprint == spec_of(tmp_path).fingerprint


def test_earliest_layout_with_the_transformer_in_a_subfolder(tiny, tmp_path):
    folder = sentence_model(tiny, tmp_path, "max")
    (folder / "0_Transformer").mkdir()
    for file in [*folder.glob("token*"), folder / "config.json", folder / "model.safetensors"]:
        shutil.move(file, folder / "0_Transformer")
    (folder / "sentence_bert_config.json").unlink()
    (folder / "0_Transformer/sentence_roberta_config.json").write_text('{"max_seq_length": 7}')
    first, *others = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([{**first, "path": "0_Transformer"}, *others]))
    assert assert_equal_embeddings(folder).task.max_length == 7


def test_static_embedder(tmp_path):
    torch.manual_seed(0)
    chain = [modules.StaticEmbedding(make_tokenizer(), embedding_dim=12), modules.Dense(12, 6), modules.Normalize()]
    folder = save(SentenceTransformer(modules=chain, prompts=PROMPTS), tmp_path)
    assert assert_equal_embeddings(folder, precision="fast").plan.backend == "static"
    assert_equal_embeddings(
        folder, encoded(folder, prompt_name="query", truncate_dim=4), prompt_name="query", dimensions=4
    )
    short, cut = open_scorer(folder, max_length=2).score(singles(["the film", "the film was good"]))
    assert (list(cut["embedding"]), cut["truncated"]) == (list(short["embedding"]), True)
    for wrong, message in [
        ({"task": "fill-mask"}, "no other task"),
        ({"precision": "int8"}, "fp32"),
        ({"pooling": "cls"}, "apply"),
    ]:
        with pytest.raises(UsageError, match=message):
            spec_of(folder, **wrong)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_model2vec_model(tmp_path, is_quantized):
    from model2vec import StaticModel

    chance = np.random.RandomState(0)
    vectors = chance.randn(9 if is_quantized else len(VOCABULARY), 8).astype(np.float32)
    shared = {
        "token_mapping": chance.randint(0, 9, len(VOCABULARY)),
        "weights": chance.rand(len(VOCABULARY)).astype(np.float32),
    }
    model = StaticModel(vectors, make_tokenizer().backend_tokenizer, normalize=True, **(shared if is_quantized else {}))
    model.save_pretrained(tmp_path)
    scorer = assert_equal_embeddings(tmp_path)
    known_words = ["the film was good", "i hated it"]
    np.testing.assert_allclose(embeddings(scorer.score(singles(known_words))), model.encode(known_words), atol=1e-5)


def dual_encoder(folder, family, class_name=None):
    """Saves a tiny CLIP or SigLIP, and returns it with its tokenizer and its image processor."""
    sizes = {**SIZES, "intermediate_size": 64}
    text = {**sizes, "vocab_size": len(VOCABULARY), "max_position_embeddings": MAX_LENGTH}
    text |= {"bos_token_id": 2, "eos_token_id": 3, "pad_token_id": 1}
    parts = {"text_config": text, "vision_config": {**sizes, "image_size": 32, "patch_size": 8}}
    config = getattr(transformers, f"{family}Config")(**parts, **({"projection_dim": 10} if family == "CLIP" else {}))
    if class_name:
        config = config.text_config if "Text" in class_name else config.vision_config
    torch.manual_seed(0)
    model = getattr(transformers, class_name or f"{family}Model")(config).eval()
    model.save_pretrained(folder)
    tokenizer = make_tokenizer(type_ids=False)
    image_processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    if class_name is None:
        getattr(transformers, f"{family}Processor")(image_processor, tokenizer).save_pretrained(folder)
    else:
        (tokenizer if "Text" in class_name else image_processor).save_pretrained(folder)
    return model, tokenizer, image_processor


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_texts_of_a_dual_encoder_lie_in_the_space_of_its_images(tmp_path, family):
    model, tokenizer, image_processor = dual_encoder(tmp_path, family)
    tokens = tokenizer(TEXTS, padding="max_length", truncation=True, return_tensors="pt")
    if family == "Siglip":
        del tokens["attention_mask"]  # SigLIP was trained without one.
    with torch.no_grad():
        expected = model(**tokens, **image_processor(IMAGES, return_tensors="pt"))
    assert_equal_embeddings(tmp_path, expected.text_embeds, task="feature-extraction", normalize=True)
    images = open_scorer(tmp_path, normalize=True).score(singles(map(saved, IMAGES)))
    np.testing.assert_allclose(embeddings(images), expected.image_embeds, atol=1e-4)


def test_half_of_a_dual_encoder_keeps_its_projection(tmp_path):
    model, tokenizer, _ = dual_encoder(tmp_path / "text", "CLIP", "CLIPTextModelWithProjection")
    expected = model(**tokenizer(TEXTS, padding=True, truncation=True, return_tensors="pt")).text_embeds
    assert_equal_embeddings(tmp_path / "text", expected.detach())
    model, _, image_processor = dual_encoder(tmp_path / "vision", "CLIP", "CLIPVisionModelWithProjection")
    expected = model(**image_processor(IMAGES, return_tensors="pt")).image_embeds
    found = embeddings(open_scorer(tmp_path / "vision").score(singles(map(saved, IMAGES))))
    np.testing.assert_allclose(found, expected.detach(), atol=1e-4)


@pytest.mark.parametrize("architecture", ["clip", "vit", "resnet"])
def test_modules_after_an_image_encoder_run(tiny, tmp_path, architecture):
    if architecture == "clip":
        dual_encoder(tmp_path / "plain", "CLIP")
    model = SentenceTransformer(
        str(tmp_path / "plain" if architecture == "clip" else tiny.make(architecture, "AutoModel"))
    )
    model.append(modules.Dense(model.get_embedding_dimension(), 6))
    folder = save(model, tmp_path / "saved")
    found = embeddings(open_scorer(folder, dimensions=4).score(singles(map(saved, IMAGES))))
    np.testing.assert_allclose(found, model.encode(IMAGES, truncate_dim=4), atol=1e-4)
    if architecture == "clip":
        assert_equal_embeddings(folder, task="feature-extraction")


@pytest.mark.parametrize(
    ("file", "entries", "message"),
    [
        ("sentence_bert_config.json", {"query_expansion": {"length": 8}}, '"query_expansion"'),
        ("sentence_bert_config.json", {"of_a_later_version": 1}, '"of_a_later_version"'),
        (
            "sentence_bert_config.json",
            {"tokenizer_args": {"add_eos_token": True}},
            '"add_eos_token" in "tokenizer_args"',
        ),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "fill-mask"),
        ("sentence_bert_config.json", {"modality_config": {"text": {"method_output_name": "pooler_output"}}}, "pooler"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config_sentence_transformers.json", {"requirements": {"transformers": ">=99"}}, "transformers>=99"),
        ("1_Pooling/config.json", {"pooling_mode": "attention"}, '"attention"'),
        ("1_Pooling/config.json", {"temperature": 2}, '"temperature"'),
        ("2_Dense/config.json", {"activation_function": "their_package.Tanh"}, "their_package.Tanh"),
        ("2_Dense/config.json", {"module_input_name": "cls_token"}, '"cls_token", which no step gives'),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(tiny, tmp_path, file, entries, message):
    edit_json(sentence_model(tiny, tmp_path, after=[modules.Dense(32, 4)]) / file, **entries)
    with pytest.raises(UsageError, match=message):
        spec_of(tmp_path)


def test_module_that_lost_its_files_and_a_router_are_refused(tiny, tmp_path):
    shutil.rmtree(sentence_model(tiny, tmp_path / "lost", "cls") / "1_Pooling")
    with pytest.raises(UsageError, match="Pooling step whose files are missing"):
        spec_of(tmp_path / "lost")
    route = [modules.Transformer(str(tiny.make("bert", "AutoModel"))), modules.Pooling(32)]
    save(SentenceTransformer(modules=[modules.Router.for_query_document(route, route)]), tmp_path / "routed")
    with pytest.raises(UsageError, match="module Router"):
        spec_of(tmp_path / "routed")
