"""Tiny tokenizers of each kind that real models have."""

import string

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

SPECIALS = ["<unk>", "<pad>", "<s>", "</s>"]
KINDS = ["sentencepiece", "unsplit", "byte-level", "wordpiece"]


def _wrap(core, is_encoder):
    if is_encoder:
        special_tokens = [("<s>", 2), ("</s>", 3)]
        core.post_processor = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> $B </s>", special_tokens)
    else:
        core.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A $B", [("<s>", 2)])
    names = dict(zip(("unk_token", "pad_token", "bos_token", "eos_token"), SPECIALS, strict=True))
    inputs = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=48, model_input_names=inputs, **names)


def tokenizer_of(kind, pieces, is_encoder=True):
    """Returns a tokenizer that has each of the pieces as a token, at the start of a word and inside one.

    The kinds are XLM-R's, Llama 2's (which does not even split at spaces), RoBERTa's and BERT's. The byte-level one has
    no merges, and so has a token for each byte.
    """
    pieces = list(dict.fromkeys([*pieces, *"".join(pieces), *string.ascii_lowercase, ","]))
    if kind == "wordpiece":
        tokens = [*SPECIALS, *pieces, *(f"##{piece}" for piece in pieces)]
        core = Tokenizer(models.WordPiece({token: index for index, token in enumerate(tokens)}, unk_token="<unk>"))
        core.normalizer = normalizers.BertNormalizer(lowercase=False)
        core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        core.decoder = decoders.WordPiece()
    elif kind == "byte-level":
        tokens = [*SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
        core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
    else:
        tokens = [*SPECIALS, "▁", *pieces, *(f"▁{piece}" for piece in pieces)]
        core = Tokenizer(models.Unigram([(token, -1.0) for token in tokens], unk_id=0))
        core.pre_tokenizer = pre_tokenizers.Metaspace(split=kind == "sentencepiece")
        core.decoder = decoders.Metaspace()
    return _wrap(core, is_encoder)


def save_with(tiny, folder, tokenizer, *arguments, **config):
    """Saves a tiny model that has this tokenizer. The further arguments are those of `TinyModels.make`."""
    tiny.copy(folder, *arguments, vocab_size=len(tokenizer), **config)
    tokenizer.save_pretrained(folder)
    return folder
