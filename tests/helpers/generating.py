"""Tiny language models, and what transformers' own `generate` makes of each row alone."""

import json
import random
from functools import cache

import torch
import transformers

from sparkhf.tasks.base import MESSAGES
from tests.helpers.tiny import WORDS, make_tokenizer

DECODERS = ["gpt2", "llama", "qwen2", "qwen3", "gpt_neox"]
TRANSLATORS = ["t5", "bart", "marian", "pegasus"]
# With so many end tokens, texts end at all lengths.
ENDS = [3, 7, 11, 30, 50, 70]
MAX_NEW_TOKENS = 12
GREEDY = {"max_new_tokens": MAX_NEW_TOKENS, "eos_token_id": ENDS}
SAMPLED = {**GREEDY, "do_sample": True}
CHAT = "{% for m in messages %}[CLS] {{ m.role[0] }} {{ m.content }} [SEP] {% endfor %}[CLS] a"
_chance = random.Random(0)
PROMPTS = [" ".join(_chance.choices(WORDS, k=_chance.randint(1, 14)))[:50] for _ in range(24)]


def auto_class(architecture):
    return "AutoModelForSeq2SeqLM" if architecture in TRANSLATORS else "AutoModelForCausalLM"


def writer(tiny, architecture="gpt2", **config):
    """Returns the folder of a tiny language model."""
    own = {"bos_token_id": 2, "eos_token_id": 3, "tie_word_embeddings": architecture in ("t5", "bart")}
    own |= {"decoder_start_token_id": 1, "forced_eos_token_id": None} if architecture in TRANSLATORS else {}
    own |= {"initializer_factor": 3.0, "relative_attention_max_distance": 20} if architecture == "t5" else {}
    own |= {"scale_embedding": True, "init_std": 0.6} if architecture == "marian" else {}
    return tiny.make(architecture, auto_class(architecture), **{**own, **config})


def chatter(tiny, folder):
    """Saves a tiny Llama with a chat template in the folder, and returns the folder."""
    transformers.AutoModelForCausalLM.from_pretrained(writer(tiny, "llama")).save_pretrained(folder)
    tokenizer = make_tokenizer(type_ids=False)
    tokenizer.chat_template = CHAT
    tokenizer.save_pretrained(folder)
    return folder


@cache
def loaded(folder):
    """Returns a language model's tokenizer, and the plain transformers model in fp32."""
    kind = "Seq2SeqLM" if transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folder).float()
    return transformers.AutoTokenizer.from_pretrained(folder), model


def frequent_ends(folder):
    """Returns tokens that the model does generate. As end tokens, they make its texts end at different lengths."""
    tokenizer, model = loaded(str(folder))
    rows = (model.generate(torch.tensor([tokenizer(prompt)["input_ids"]]), max_new_tokens=5) for prompt in PROMPTS[:3])
    return sorted({int(row[0, -1]) for row in rows})


def plain_texts(folder, prompt, **arguments):
    """Returns each text that `generate` gives for a prompt of text or ids, with its number of tokens."""
    tokenizer, model = loaded(str(folder))
    ids = torch.tensor([tokenizer(prompt, truncation=True)["input_ids"] if isinstance(prompt, str) else prompt])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **arguments)
    ends = arguments.get("eos_token_id") or [model.generation_config.eos_token_id]
    texts = []
    for new in output[:, 1 if model.config.is_encoder_decoder else ids.shape[1] :].tolist():
        length = next((place for place, token in enumerate(new) if token in ends), len(new))
        texts.append((tokenizer.decode(new[:length], skip_special_tokens=True), min(length + 1, len(new))))
    return texts


def assert_as_alone(results, folder, prompts, **arguments):
    """Asserts that the texts and token counts are those that `generate` gives for each prompt alone."""
    expected = [plain_texts(folder, prompt, **arguments) for prompt in prompts]
    texts = [[text for text, _ in own] for own in expected]
    assert [result["texts"] for result in results] == texts
    assert [result["output_tokens"] for result in results] == [own[0][1] for own in expected]


def conversation(*turns):
    """Returns the engine's input row for chat turns, each of which is a role and its content."""
    return (MESSAGES + json.dumps([{"role": role, "content": content} for role, content in turns]).encode(),)


def student(tiny, architecture):
    """Returns the folder of a tiny language model whose weights are small enough to learn from."""
    small = {"t5": {"initializer_factor": 1.0}, "bart": {"init_std": 0.05}}.get(
        architecture, {"initializer_range": 0.05}
    )
    return writer(tiny, architecture, **small)


def stored_in_bf16(tiny, folder, architecture):
    """Saves a tiny language model in the folder in bf16, as large ones are, and returns the folder."""
    source = writer(tiny, architecture)
    getattr(transformers, auto_class(architecture)).from_pretrained(source).bfloat16().save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder
