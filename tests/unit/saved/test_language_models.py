"""What a language model or a translator brings: its languages, its chat template, its spaces and its vision half."""

import io
import json

import pytest
import torch
import transformers

from sparkhf import UsageError
from sparkhf.engine.specify import build_spec
from sparkhf.models import resolve_model
from sparkhf.settings.model import ModelSettings
from sparkhf.tasks.base import MESSAGES
from tests.helpers.generating import PROMPTS, loaded, writer
from tests.helpers.reference import open_scorer, singles, spec_of
from tests.helpers.saved.sentence import with_template
from tests.helpers.saved.tokenizers import save_with, tokenizer_of
from tests.helpers.tiny import BART_LIKE, SIZES, VOCABULARY, WORDS, make_tokenizer

SHORT = {"max_new_tokens": 6}
TOOL_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}[CLS] {{ m.role }} {{ m.name }} "
    "{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content or [] %}{{ p.text }}{% endfor %}{% endif %}"
    "{% if 'tool_calls' in m %} {{ m.tool_calls | tojson }}{% endif %} {{ m.tool_call_id }} [SEP] {% endfor %}"
    "{% if enable_thinking is false %}not {% endif %}a"
)
TOOLS = [{"type": "function", "function": {"name": "plot", "parameters": {"type": "object"}}}]
LOG = [
    {"role": "user", "content": [{"type": "text", "text": "is it good"}], "name": "i"},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "7", "function": {"arguments": {"film": 3, "a": None}}}],
    },
    {"role": "tool", "content": "dull", "tool_call_id": "7"},
]


def prompt_ids(scorer, messages):
    (prepared,) = scorer.task.prepare([(MESSAGES + json.dumps(messages).encode(),)])
    return prepared if isinstance(prepared, Exception) else prepared.model_inputs[0].ids


@pytest.fixture(scope="module")
def tool_user(tiny, tmp_path_factory):
    folder = with_template(tiny, tmp_path_factory.mktemp("chat") / "model", "AutoModelForCausalLM", TOOL_TEMPLATE)
    return folder, {"max_length": 400, "generation": SHORT, "backend": "packed"}


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}])
def test_conversation_reaches_the_template_whole(tool_user, options):
    folder, settings = tool_user
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    arguments = {"tools": options.get("tools"), **options.get("chat_template_kwargs", {})}
    expected = tokenizer.apply_chat_template(LOG, add_generation_prompt=True, **arguments)["input_ids"]
    scorer = open_scorer(folder, **settings, **options)
    assert prompt_ids(scorer, LOG) == expected
    as_structs = [{"name": None, "tool_calls": None, "tool_call_id": None, **message} for message in LOG]
    assert prompt_ids(scorer, as_structs) == expected


def test_special_token_in_any_field_stays_text_and_an_image_is_a_row_error(tool_user):
    scorer = open_scorer(tool_user[0], **tool_user[1])
    call = {"role": "assistant", "tool_calls": [{"[SEP]": "[SEP]"}]}
    assert prompt_ids(scorer, [call]).count(VOCABULARY.index("[SEP]")) == 1
    error = prompt_ids(scorer, [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}])
    assert "only text" in str(error)


def test_long_content_part_is_cut_and_the_tool_call_stays(tool_user):
    scorer = open_scorer(tool_user[0], **{**tool_user[1], "max_length": 90})
    ids = prompt_ids(scorer, [{"role": "user", "content": [{"type": "text", "text": "good " * 200}]}, LOG[1]])
    assert len(ids) == 90
    assert VOCABULARY.index("film") in ids


def test_template_for_tools_is_used_with_them_and_counts_only_then(tiny, tmp_path):
    folder = with_template(tiny, tmp_path / "model", "AutoModelForCausalLM")
    before = spec_of(folder).fingerprint
    tokenizer = make_tokenizer(type_ids=False)
    tokenizer.chat_template = {"default": (folder / "chat_template.jinja").read_text(), "tool_use": TOOL_TEMPLATE}
    tokenizer.save_pretrained(folder)
    assert spec_of(folder).fingerprint == before
    expected = tokenizer.apply_chat_template(LOG, tools=TOOLS, add_generation_prompt=True)["input_ids"]
    assert prompt_ids(open_scorer(folder, tools=json.dumps(TOOLS), max_length=400, backend="packed"), LOG) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": TOOLS}, 'makes no use of "tools"'),
        ({"chat_template_kwargs": "{enable_thinking: false}"}, 'makes no use of "enable_thinking"'),
        ({"chat_template_kwargs": {"tokenize": True}}, 'cannot set "tokenize"'),
        ({"tools": TOOLS, "chat": False}, '"tools" is for chat models'),
    ],
)
def test_option_that_the_template_would_ignore_is_refused(tiny, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        spec_of(with_template(tiny, tmp_path / "model", "AutoModelForCausalLM"), **options)


@pytest.mark.parametrize("kind", ["unsplit", "sentencepiece", "byte-level"])
def test_prompt_plus_text_is_what_the_model_wrote(tiny, tmp_path, kind):
    ends = {"bos_token_id": 2, "eos_token_id": 3}
    folder = save_with(
        tiny, tmp_path / "m", tokenizer_of(kind, WORDS, is_encoder=False), "llama", "AutoModelForCausalLM", **ends
    )
    tokenizer, model = loaded(str(folder))
    prompts = ["", *(prompt[:20] for prompt in PROMPTS[:12])]
    texts = [
        result["text"] for result in open_scorer(folder, generation=SHORT, backend="packed").score(singles(prompts))
    ]
    whole = [model.generate(**tokenizer(prompt, return_tensors="pt"), **SHORT)[0] for prompt in prompts]
    assert [prompt + text for prompt, text in zip(prompts, texts, strict=True)] == tokenizer.batch_decode(
        whole, skip_special_tokens=True
    )
    was_wrong = kind != "byte-level"
    assert spec_of(folder).corrections == (("first-space",) if was_wrong else ())
    assert not was_wrong or any(text.startswith(" ") for text in texts)


def test_gemma_3_with_its_vision_half_takes_text(tmp_path):
    sizes = {**SIZES, "intermediate_size": 64}
    text = {**sizes, "vocab_size": len(VOCABULARY), "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 8}
    config = transformers.Gemma3Config(
        text_config={**text, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3, "initializer_range": 0.3},
        vision_config={**sizes, "image_size": 32, "patch_size": 8},
        mm_tokens_per_image=4,
        image_token_index=4,
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path)
    transformers.Gemma3ImageProcessor().save_pretrained(tmp_path)
    tokenizer = make_tokenizer(type_ids=False)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "[CLS] {{ messages[0].content }} a"}))
    results = open_scorer(tmp_path, generation=SHORT).score(singles(PROMPTS[:6]))
    expected = []
    for prompt in PROMPTS[:6]:
        inputs = tokenizer(f"[CLS] {prompt} a", add_special_tokens=False, return_tensors="pt")
        expected.append(
            tokenizer.decode(
                model.generate(**inputs, **SHORT)[0, inputs.input_ids.shape[1] :], skip_special_tokens=True
            )
        )
    assert [result["text"] for result in results] == expected
    assert len(set(expected)) > 1


def multilingual(folder, family, **saved_languages):
    """Saves a tiny translator with its family's real tokenizer class, and returns the tokenizer and the model."""
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz"]
    if family == "Nllb":
        codes = ["eng_Latn", "deu_Latn", "fra_Latn"]
        vocabulary = {piece: index for index, piece in enumerate(pieces)}
        tokenizer = transformers.NllbTokenizer(vocabulary, [], extra_special_tokens=codes, **saved_languages)
    elif family == "M2M100":
        import sentencepiece

        folder.mkdir(exist_ok=True)
        writer_options = {"model_writer": (file := io.BytesIO()), "model_type": "char", "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(WORDS), vocab_size=30, hard_vocab_limit=False, **writer_options
        )
        (folder / "spm").write_bytes(file.getvalue())
        (folder / "vocabulary").write_text(json.dumps({piece: index for index, piece in enumerate(pieces)}))
        tokenizer = transformers.M2M100Tokenizer(str(folder / "vocabulary"), str(folder / "spm"))
    else:
        tokenizer = getattr(transformers, f"{family}Tokenizer")(vocab=[(piece, -1.0) for piece in pieces])
    sizes = {
        **BART_LIKE,
        "max_position_embeddings": 99,
        "vocab_size": 160,
        "decoder_start_token_id": 2,
        "init_std": 0.6,
    }
    config = transformers.AutoConfig.for_model(
        "mbart" if "Bart" in family else "m2m_100", **sizes, forced_eos_token_id=None, tie_word_embeddings=False
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer, model


def translate(tokenizer, model, source, **arguments):
    tokenizer.src_lang = source
    outputs = [
        model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=12, **arguments)[0]
        for text in PROMPTS[:4]
    ]
    return [tokenizer.decode(output[1:], skip_special_tokens=True) for output in outputs]


def translations(folder, **settings):
    scorer = open_scorer(folder, generation={"max_new_tokens": 12}, **settings)
    return [result["text"] for result in scorer.score(singles(PROMPTS[:4]))]


@pytest.mark.parametrize(
    ("family", "source", "target", "token", "argument"),
    [
        ("Nllb", "deu_Latn", "fra_Latn", "fra_Latn", "forced_bos_token_id"),
        ("M2M100", "de", "fr", "__fr__", "forced_bos_token_id"),
        ("MBart50", "de_DE", "fr_XX", "fr_XX", "forced_bos_token_id"),
        ("MBart", "de_DE", "fr_XX", "fr_XX", "decoder_start_token_id"),
    ],
)
def test_both_languages_are_used_and_unknown_ones_are_refused(tmp_path, family, source, target, token, argument):
    tokenizer, model = multilingual(tmp_path, family)
    saved_source = tokenizer.src_lang
    forced = {argument: tokenizer.convert_tokens_to_ids(token)}
    expected = translate(tokenizer, model, source, **forced)
    assert translate(tokenizer, model, source) != expected != translate(tokenizer, model, saved_source, **forced)
    assert translations(tmp_path, task=f"translation_{source}_to_{target}") == expected
    by_options = spec_of(tmp_path, task="translation", src_lang=source, tgt_lang=target)
    assert by_options.fingerprint == spec_of(tmp_path, task=f"translation_{source}_to_{target}").fingerprint
    with pytest.raises(UsageError, match='no language "xx"'):
        spec_of(tmp_path, task="translation_xx_to_yy")


def test_languages_that_were_saved_with_the_tokenizer_hold(tmp_path):
    tokenizer, model = multilingual(tmp_path, "Nllb", src_lang="deu_Latn", tgt_lang="fra_Latn")
    forced = {"forced_bos_token_id": tokenizer.convert_tokens_to_ids("fra_Latn")}
    assert translations(tmp_path) == translate(tokenizer, model, "deu_Latn", **forced)
    assert (spec_of(tmp_path).corrections, spec_of(tmp_path, generation=forced).corrections) == (
        ("target-language",),
        (),
    )


def test_target_token_of_a_marian_model_goes_before_the_text(tiny, tmp_path):
    tokenizer = make_tokenizer(type_ids=False)
    tokenizer.add_tokens([">>fra<<", ">>ita<<"])
    folder = save_with(tiny, tmp_path / "model", tokenizer, "t5", "AutoModelForSeq2SeqLM", decoder_start_token_id=1)
    assert translations(folder, task="translation_en_to_ita") == translations(folder, prefix=">>ita<< ")
    assert spec_of(folder, task="translation_en_to_ita").fingerprint != spec_of(folder, task="translation").fingerprint
    with pytest.raises(UsageError, match=r'no language "deu"\. It has "fra", "ita"'):
        spec_of(folder, task="translation_en_to_deu")


def test_model_of_one_direction_keeps_its_fingerprint_and_refuses_another(tiny):
    folder = writer(tiny, "marian", langs=["en", "de"])
    assert spec_of(folder, task="translation_en_to_de").fingerprint == spec_of(folder).fingerprint
    with pytest.raises(UsageError, match="from en to de, and in no other direction"):
        spec_of(folder, task="translation_de_to_en")
    settings = ModelSettings(model=writer(tiny, "marian"), task="translation_xx_to_yy")
    with resolve_model(settings) as resolved:
        assert "neither set nor checked" in build_spec(resolved, settings, {})[1].warnings[0]
