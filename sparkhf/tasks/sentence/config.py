"""Reads a model's sentence-transformers files, old or new, and refuses by name what sparkhf cannot follow."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from sparkhf.errors import UsageError, did_you_mean, quote_names
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.sentence.modules import CAUSAL_LOGITS, EMBEDDING, SCORES, TOKENS, Module, read_module

ModelType = Literal["SentenceTransformer", "CrossEncoder"]
# The files on which all else that is read here depends.
DECIDING_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")

# For each `transformer_task`: the field of the model's output that is read, and the feature that it becomes.
OUTPUT_BY_TRANSFORMER_TASK = {
    "feature-extraction": ("last_hidden_state", TOKENS),
    "sequence-classification": ("logits", SCORES),
    "text-generation": ("logits", CAUSAL_LOGITS),
}
# These entries of sentence_bert_config.json change no output.
HARMLESS_ENCODER_ENTRIES = {"unpad_inputs", "backend", "tokenizer_name_or_path"}
# These entries hold arguments for loading the model, its config or its tokenizer.
LOADING_ENTRIES = ("model_args", "model_kwargs", "config_args", "config_kwargs", "tokenizer_args", "processor_kwargs")
HARMLESS_LOADING_ARGUMENTS = {
    *("trust_remote_code", "torch_dtype", "dtype", "attn_implementation", "use_cache", "use_fast", "padding_side"),
}
# Padding changes no output, since it is masked.
HARMLESS_TOKENIZER_ARGUMENTS = {"padding", "padding_side", "pad_to_multiple_of", "return_tensors", "logits_to_keep"}
NEUTRAL_TOKENIZER_VALUES = {"truncation": (True, "longest_first"), "add_special_tokens": (True,)}


@dataclass
class SentenceConfig:
    """How a model turns its input into an embedding or a score.

    Attributes:
        is_saved: Whether all this comes from the model's files. If not, the task fills in the defaults.
        first_feature: What the first module gives the others, such as TOKENS.
        modules: The modules after the first, in order.
        prompts: The saved prompts, by name.
        default_prompt_name: The name of the prompt that is used unless the user chooses another.
        dimensions: How many of the embedding's first dimensions are kept, or None for all.
        similarity: The name of the function by which embeddings are compared.
        lower_case: Whether the text is lower-cased.
        max_length: The limit in tokens, if the model states one.
        role_lengths: The names of the limits that apply only to queries or only to documents.
        chat: Whether the text goes through the tokenizer's chat template. None means that it does if there is one.
        message_format: "flat" if a message's content is a string, "structured" if it is a list of parts, or None.
        chat_template_kwargs: The template's further arguments, and "restore_suffix".
    """

    is_saved: bool = False
    first_feature: str = TOKENS
    modules: list[Module] = field(default_factory=list)
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    dimensions: int | None = None
    similarity: str = "cosine"
    lower_case: bool = False
    max_length: int | None = None
    role_lengths: list[str] = field(default_factory=list)
    chat: bool | None = None
    message_format: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def is_cosine(self) -> bool:
        """Whether sparkhf compares the embeddings by their cosine. Else the model was trained for the dot product."""
        return not self.similarity.startswith("dot")

    @property
    def similarity_warnings(self) -> list[str]:
        if self.similarity in ("cosine", "dot", "dot_product"):
            return []
        return [f"The model's own similarity is {self.similarity}, and sparkhf compares its vectors by their cosine."]

    def choose_prompt(self, prefix: str | None = None, prompt_name: str | None = None) -> str:
        """Returns the user's prefix, or else the saved prompt that the user names, or else the default prompt."""
        if prefix is not None and prompt_name is not None:
            raise UsageError('Give only one of "prefix" and "prompt_name".')
        if prefix is not None:
            return prefix
        name = prompt_name or self.default_prompt_name
        if name is None:
            return ""
        if name not in self.prompts:
            saved_names = (
                f"Its prompts are {quote_names(self.prompts)}." if self.prompts else "It has no saved prompts."
            )
            raise UsageError(
                f'The model has no prompt "{name}".{did_you_mean(name, self.prompts)} {saved_names} '
                'Any text can be given as "prefix".'
            )
        return self.prompts[name]

    def prompt_defaults(self, prompt_name: str | None) -> dict[str, Any]:
        """Returns the values of "prefix" and "prompt_name" that mean the same as leaving them out."""
        defaults = {"prompt_name": self.default_prompt_name} if self.default_prompt_name else {}
        if prompt_name in (None, self.default_prompt_name):
            defaults["prefix"] = self.choose_prompt()
        return defaults


def saved_model_type(parts: ModelParts) -> str | None:
    """Returns the name of the sentence-transformers class that saved the model's modules, or None if it has none."""
    if not parts.read_json("modules.json"):
        return None
    return parts.read_json("config_sentence_transformers.json").get("model_type", "SentenceTransformer")


def read_sentence_config(parts: ModelParts, model_type: ModelType, modality: str = "text") -> SentenceConfig:
    """Returns what the class `model_type` of sentence-transformers would do with the model, on text or on images.

    As in that library, an embedder's modules do not apply to reranking, nor a reranker's to embedding.
    """
    saved_type = saved_model_type(parts)
    if saved_type not in (None, "SentenceTransformer", "CrossEncoder"):
        raise UsageError(
            f"The model is a {saved_type} of sentence-transformers. sparkhf runs SentenceTransformer and CrossEncoder."
        )
    if saved_type != model_type:
        return SentenceConfig()
    saved = parts.read_json("config_sentence_transformers.json")
    first_module, *later_modules = parts.read_json("modules.json")
    config = SentenceConfig(
        is_saved=True,
        modules=[read_module(parts, module["type"], module["path"]) for module in later_modules],
        prompts={name: prompt or "" for name, prompt in (saved.get("prompts") or {}).items()},
        default_prompt_name=saved.get("default_prompt_name"),
        dimensions=saved.get("truncate_dim"),
        similarity=saved.get("similarity_fn_name") or "cosine",
        chat=False,
    )
    class_name = first_module["type"].rpartition(".")[2]
    is_known = class_name in ("Transformer", "CLIPModel", "StaticEmbedding")
    if not (is_known and first_module["type"].startswith("sentence_transformers.")):
        raise UsageError(f"The model's modules.json starts with a {first_module['type']}, which sparkhf cannot run.")
    _read_encoder_config(config, parts.read_json("sentence_bert_config.json"), modality)
    if class_name != "Transformer":
        config.first_feature = EMBEDDING
    return config


def _read_encoder_config(config: SentenceConfig, saved: Mapping[str, Any], modality: str) -> None:
    """Takes over each entry of sentence_bert_config.json. Raises UsageError if one is left that has a value."""
    entries = {name: value for name, value in saved.items() if value and name not in HARMLESS_ENCODER_ENTRIES}
    config.lower_case = entries.pop("do_lower_case", False)
    config.max_length = entries.pop("max_seq_length", None)
    config.role_lengths = [name for name in ("query_length", "document_length") if entries.pop(name, None)]
    for entry in LOADING_ENTRIES:
        arguments = dict(entries.pop(entry, {}))
        config.max_length = arguments.pop("model_max_length", config.max_length)
        _refuse_unknown(arguments.keys() - HARMLESS_LOADING_ARGUMENTS, within=entry)
    _read_modalities(config, entries, modality)
    _read_processing_arguments(config, entries.pop("processing_kwargs", {}), modality)
    _refuse_unknown(set(entries))


def _read_modalities(config: SentenceConfig, entries: dict[str, Any], modality: str) -> None:
    """Removes the entries that say which method of the model is called, and which of its outputs is read."""
    transformer_task = entries.pop("transformer_task", "feature-extraction")
    if transformer_task not in OUTPUT_BY_TRANSFORMER_TASK:
        raise UsageError(f'The model has the "transformer_task" {transformer_task}, which sparkhf cannot run.')
    usual_output, usual_feature = OUTPUT_BY_TRANSFORMER_TASK[transformer_task]
    config.first_feature = entries.pop("module_output_name", usual_feature)
    modalities = entries.pop("modality_config", {})
    config.chat = "message" in modalities
    if config.chat and modality != "text":
        raise UsageError(
            'The model reads images through a chat template ("message"), which sparkhf does for text only.'
        )
    call = modalities.get("message") or modalities.get(modality) or {}
    config.message_format = call.get("format")

    method = call.get("method", "forward")
    output = call.get("method_output_name", usual_output)
    is_usual = (method, output, config.first_feature) == ("forward", usual_output, usual_feature)
    is_projected = method == f"get_{modality}_features" and config.first_feature == EMBEDDING
    if not (is_usual or is_projected):
        raise UsageError(f'The model\'s "modality_config" reads the {output} of {method}, which sparkhf cannot do.')


def _read_processing_arguments(config: SentenceConfig, saved: Mapping[str, Any], modality: str) -> None:
    config.chat_template_kwargs = dict(saved.get("chat_template") or {})
    arguments = {**saved.get("common", {}), **saved.get(modality, {})}
    for name in ("max_length", "truncation", "padding"):
        if name in config.chat_template_kwargs:
            arguments[name] = config.chat_template_kwargs.pop(name)
    config.max_length = arguments.pop("max_length", None) or config.max_length
    effective_names = {name for name, value in arguments.items() if value not in NEUTRAL_TOKENIZER_VALUES.get(name, ())}
    _refuse_unknown(effective_names - HARMLESS_TOKENIZER_ARGUMENTS, within="processing_kwargs")


def _refuse_unknown(names: set[str], within: str | None = None) -> None:
    if names:
        place = f' in "{within}"' if within else ""
        raise UsageError(
            f"sentence_bert_config.json has {quote_names(sorted(names))}{place}, which sparkhf cannot follow."
        )
