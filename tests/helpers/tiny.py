"""Tiny random models of real architectures, saved as users' models are."""

import json
import shutil
import string
from pathlib import Path

WORDS = "the a film was is not very good bad great dull plot and but i it loved hated this".split()  # noqa: SIM905
SPECIALS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]"]
CHARACTERS = string.ascii_lowercase + string.digits
VOCABULARY = list(dict.fromkeys([*SPECIALS, *WORDS, *CHARACTERS, *".,!?", *(f"##{c}" for c in CHARACTERS)]))
MAX_LENGTH = 48
TEXTS = [
    "the film was good",
    "",
    "i hated it",
    "it is not very dull , but the plot was bad and i loved this",
    "Ünïcödé 😀 and 中文",
    "a great film !",
    "the plot was bad",
    "a [PAD] in the text",
    "good " * 100,
    " ",
]

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
BERT_LIKE = {**SIZES, "intermediate_size": 64, "max_position_embeddings": MAX_LENGTH + 2, "type_vocab_size": 2}
SPECIAL_TOKEN_IDS = {"bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
DEBERTA_V3 = {
    **dict.fromkeys(("relative_attention", "share_att_key"), True),
    **{"position_buckets": 16, "pos_att_type": ["p2c", "c2p"], "position_biased_input": False},
    "norm_rel_ebd": "layer_norm",
}
BART_LIKE = {
    "d_model": 32,
    "init_std": 0.3,
    "max_position_embeddings": MAX_LENGTH,
    "decoder_vocab_size": len(VOCABULARY),
}
BART_LIKE |= {
    f"{part}_{name}": size
    for part in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 64))
}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
# Each entry has a config, and the class and settings of an image processor.
IMAGE_MODELS = {
    "vit": (
        {**SIZES, "intermediate_size": 64, "image_size": 32, "patch_size": 8},
        ("ViTImageProcessor", {"size": {"height": 32, "width": 32}}),
    ),
    "resnet": (RESNET, ("ConvNextImageProcessor", {"size": {"shortest_edge": 32}})),
    "yolos": (
        {**SIZES, "intermediate_size": 64, "image_size": [32, 48], "patch_size": 8, "num_detection_tokens": 5},
        ("YolosImageProcessor", {"size": {"shortest_edge": 32, "longest_edge": 64}}),
    ),
}
ARCHITECTURES = {
    "bert": BERT_LIKE,
    "distilbert": {**SIZES, "hidden_dim": 64, "max_position_embeddings": MAX_LENGTH},
    "roberta": BERT_LIKE,
    "xlm-roberta": BERT_LIKE,
    "electra": {**BERT_LIKE, "embedding_size": 16},
    "albert": {**BERT_LIKE, "embedding_size": 16},
    "deberta-v2": {**BERT_LIKE, "pooler_hidden_size": 32, **DEBERTA_V3},
    "mpnet": BERT_LIKE,
    "modernbert": {**BERT_LIKE, "local_attention": 8, "global_attn_every_n_layers": 2, **SPECIAL_TOKEN_IDS},
    "fnet": BERT_LIKE,
    "gpt2": {**SIZES, "n_positions": MAX_LENGTH, "pad_token_id": None, "bos_token_id": 2, "eos_token_id": 3},
    "llama": {**SIZES, "intermediate_size": 64, "num_key_value_heads": 2},
    "xlnet": {"d_model": 32, "n_layer": 2, "n_head": 4, "d_inner": 64},
    "t5": {"d_model": 32, "num_layers": 2, "num_heads": 4, "d_ff": 64, "d_kv": 8, "initializer_range": None},
}
LANGUAGE_MODELS = {
    **{
        name: {**SIZES, "intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8} for name in ("qwen2", "qwen3")
    },
    "gpt_neox": {**SIZES, "intermediate_size": 64},
    **dict.fromkeys(("bart", "marian", "pegasus"), BART_LIKE),
}
BART_CLASSIFIER = {"eos_token_id": 3, "decoder_start_token_id": 3}
BERT_FAMILY = ["bert", "distilbert", "roberta", "xlm-roberta", "electra"]


def make_tokenizer(special_tokens=True, type_ids=True):
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordPiece({token: at for at, token in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    core.normalizer = normalizers.BertNormalizer()
    core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    specials = {"unk_token": "[UNK]"}
    if special_tokens:
        core.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
        specials.update(pad_token="[PAD]", cls_token="[CLS]", sep_token="[SEP]", mask_token="[MASK]")
    names = ["input_ids", "attention_mask", *(["token_type_ids"] if type_ids else [])]
    return PreTrainedTokenizerFast(
        tokenizer_object=core, model_max_length=MAX_LENGTH, model_input_names=names, **specials
    )


class TinyModels:
    """Builds tiny random models under a folder, each of them once."""

    def __init__(self, root):
        self.root = root
        self.made = {}

    def make(self, architecture="bert", auto_class="AutoModelForSequenceClassification", **config):
        """Returns the folder of a tiny model. The folder is shared, so copy it before changing it."""
        key = json.dumps([architecture, auto_class, config], sort_keys=True)
        if key not in self.made:
            self.made[key] = folder = self.root / f"{architecture}-{len(self.made)}"
            self._build(architecture, auto_class, config).save_pretrained(folder)
            if architecture in IMAGE_MODELS:
                import transformers

                name, settings = IMAGE_MODELS[architecture][1]
                getattr(transformers, name)(**settings).save_pretrained(folder)
                return folder
            type_ids = architecture in ("bert", "electra", "albert", "fnet")
            make_tokenizer(special_tokens=architecture != "gpt2", type_ids=type_ids).save_pretrained(folder)
        return self.made[key]

    def copy(self, target, *arguments, **config):
        """Copies the model that `make` gives for the other arguments to `target`, and returns that path."""
        return Path(shutil.copytree(self.make(*arguments, **config), target))

    @staticmethod
    def _build(architecture, auto_class, overrides):
        import torch
        import transformers

        # Weights far larger than usual, so that rows differ and a slip shows.
        settings = {"vocab_size": len(VOCABULARY), "pad_token_id": 1, "initializer_range": 0.3, "num_labels": 3}
        settings.update(
            (ARCHITECTURES | LANGUAGE_MODELS).get(architecture) or IMAGE_MODELS[architecture][0], **overrides
        )
        torch.manual_seed(0)
        model = getattr(transformers, auto_class).from_config(
            transformers.AutoConfig.for_model(architecture, **settings)
        )
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.dim() == 1:
                    parameter.add_(torch.randn_like(parameter) * 0.1)
        return model

    def witness(self, folder):
        """Returns a model with remote code that records each load and each row that it sees."""
        self.copy(folder)
        shutil.copy(Path(__file__).with_name("witness_model.py"), folder)
        edit_json(
            folder / "config.json",
            model_type="witness",
            architectures=["WitnessForSequenceClassification"],
            diary=str(folder / "diary.jsonl"),
            auto_map={
                "AutoConfig": "witness_model.WitnessConfig",
                "AutoModelForSequenceClassification": "witness_model.WitnessForSequenceClassification",
            },
        )
        return Witness(folder)


class Witness:
    """A model that records its loads and its rows in a diary file, and the means to read that file."""

    def __init__(self, folder):
        self.folder = folder
        self.settings = {"model": folder, "trust_remote_code": True}

    def entries(self, event):
        """Returns the diary's entries for an event, which is "load" or "row"."""
        diary = self.folder / "diary.jsonl"
        lines = diary.read_text().splitlines() if diary.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["event"] == event]

    def numbers_seen(self):
        """Returns the numbers of the rows from `numbered` that went through the model, sorted, with repeats."""
        texts = ("".join(VOCABULARY[token] for token in entry["ids"]) for entry in self.entries("row"))
        return sorted(int("".join(filter(str.isdigit, text))) for text in texts if text.startswith("[CLS][MASK]"))


def numbered(spark, rows, partitions=2):
    """Returns a DataFrame whose texts differ from each other, and from sparkhf's calibration rows."""
    return spark.range(0, rows, 1, partitions).selectExpr("id", "concat('[MASK] ', id) AS text")


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))
