"""Gathers the model files that scoring needs into one folder. A file is linked, unless it has to be converted."""

import json
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from sparkhf.compat import INT8_STATISTICS
from sparkhf.errors import UsageError, first_line
from sparkhf.models.sources import ADAPTER_CONFIG, MODULES_FILE, Source, SubfolderSource, check_model_size, open_source

VOCABULARY_FILES = (
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "bpe.codes",
    "dict.txt",
    "entity_vocab.json",
    "tokenizer.model",
    "spiece.model",
    "spm.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    "source.spm",
    "target.spm",
    "target_vocab.json",
    "vocab-src.json",
    "vocab-tgt.json",
    "spm_char.model",
    "prophetnet.tokenizer",
    "emoji.json",
    "word_shape.json",
    "word_pronunciation.json",
)
TOKENIZER_CONFIG_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "normalizer.json",
    "chat_template.jinja",
)
PROCESSOR_CONFIG_FILES = ("preprocessor_config.json", "processor_config.json")
SENTENCE_TRANSFORMERS_FILES = (MODULES_FILE, "sentence_bert_config.json", "config_sentence_transformers.json")
# Early versions of sentence-transformers named sentence_bert_config.json after the model's family.
EARLY_ENCODER_CONFIG_FILES = tuple(
    f"sentence_{family}_config.json"
    for family in ("roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
# A tokenizer takes this template in place of its usual one when it is given tools.
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
# Older models with a vision half may keep their only chat template here.
PROCESSOR_TEMPLATE_FILE = "chat_template.json"
# Without one of these files, a model that has it would still load, and would give other results.
SETTINGS_FILES = (
    *SENTENCE_TRANSFORMERS_FILES,
    ADAPTER_CONFIG,
    "generation_config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)
# These modules of sentence-transformers run a transformers model, and so can come first in a model's list.
TRANSFORMER_MODULES = ("Transformer", "CLIPModel")
STATIC_MODULE = "StaticEmbedding"


def read_json(path: Path, model_name: str, expected_type: type = dict) -> Any:
    """Returns the content of a model's JSON file. Raises UsageError unless it is valid and of `expected_type`."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"{path.name} of {model_name} is not valid JSON: {error}.") from None
    if not isinstance(content, expected_type):
        raise UsageError(
            f"{path.name} of {model_name} is not valid JSON for that file: it holds no {expected_type.__name__}."
        )
    return content


def read_optional_json(source: Source, file: str, expected_type: type = dict) -> Any:
    """Returns the content of one of a model's JSON files, or an empty `expected_type` if the model lacks that file."""
    path = source.fetch(file)
    return read_json(path, source.name, expected_type) if path else expected_type()


def edit_json(path: Path, without: Iterable[str] = (), **changes: Any) -> None:
    """Removes the keys in `without` from a JSON file, and then sets `changes`. A missing file is created.

    A symbolic link is replaced by a file, so that the user's original stays as it is.
    """
    content = json.loads(path.read_bytes()) if path.exists() else {}
    remaining = {name: value for name, value in content.items() if name not in without}
    path.unlink(missing_ok=True)
    path.write_text(json.dumps({**remaining, **changes}))


def read_modules(source: Source) -> list[dict[str, str]]:
    """Returns the "path" and the "type" of each of a model's sentence-transformers modules, if it has any."""
    modules = read_optional_json(source, MODULES_FILE, expected_type=list)
    if not all(isinstance(module, dict) and isinstance(module.get("path"), str) for module in modules):
        raise UsageError(f'{MODULES_FILE} of {source.name} has a module without a "path".')
    for module in modules:
        _check_inside_folder(module["path"])
    return modules


def first_module_class(modules: list[dict[str, str]]) -> str | None:
    """Returns the class name of the module that reads a model's input, or None if the model has no modules."""
    return modules[0].get("type", "").rpartition(".")[2] if modules else None


def transformer_source(source: Source) -> Source:
    """Returns the source of the weights and the tokenizer, which sentence-transformers may keep in a subfolder."""
    modules = read_modules(source)
    subfolder = modules[0]["path"] if modules else ""
    return source if subfolder in ("", ".") else SubfolderSource(source, subfolder)


def _check_inside_folder(file: str) -> None:
    # Names come from the model's weight index and module list, so they cannot be trusted.
    if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
        raise UsageError(f'The model names the file "{file}", which lies outside its folder.')


class FileGatherer:
    """Fills a folder with a model's and a tokenizer's files, so that transformers can load them without the hub.

    The weights always end up as safetensors. Python code is taken along only if `trust_remote_code` is set, and
    `token` is for the other hub repositories that such code may live in. The files of a sentence-transformers model's
    first module end up at the top of the folder, wherever the model keeps them.
    """

    def __init__(self, folder: Path, token: str | None, trust_remote_code: bool) -> None:
        self.folder = folder
        self.token = token
        self.trust_remote_code = trust_remote_code

    def add_model(self, source: Source) -> None:
        """Adds the config, remote code, weights, processor configs and sentence-transformers modules."""
        first_module = first_module_class(read_modules(source))
        transformer = transformer_source(source)
        if first_module != STATIC_MODULE:
            self._add_config(transformer, first_module)
        if not self._add_weights(transformer, prefix=""):
            raise UsageError(f"{source.name} has no weights: neither model.safetensors nor pytorch_model.bin.")
        self._link(transformer, ["generation_config.json", INT8_STATISTICS])
        self.add_processor(transformer)
        self.add_modules(source)

    def add_processor(self, source: Source) -> None:
        """Adds the configs that say how images or audio are preprocessed, if the source has any."""
        self._link(source, PROCESSOR_CONFIG_FILES)

    def _add_config(self, source: Source, first_module: str | None) -> None:
        if self._link(source, ["config.json"]) and first_module not in ("Router", "Asym"):
            self._add_remote_code(source, "config.json")
        elif first_module in (None, *TRANSFORMER_MODULES):
            raise UsageError(f"{source.name} has no config.json, so it is not a transformers model.")
        else:
            raise UsageError(
                f"{source.name} starts with the sentence-transformers module {first_module}, which sparkhf cannot run. "
                f"It runs models that start with {', '.join(TRANSFORMER_MODULES)} or {STATIC_MODULE}."
            )

    def add_modules(self, source: Source) -> None:
        """Adds a sentence-transformers model's settings, and the modules that follow its first one."""
        if MODULES_FILE not in self._link(source, SENTENCE_TRANSFORMERS_FILES):
            return
        transformer = transformer_source(source)
        encoder_configs = map(transformer.fetch, ("sentence_bert_config.json", *EARLY_ENCODER_CONFIG_FILES))
        if encoder_config := next(filter(None, encoder_configs), None):
            self._link_as(encoder_config, "sentence_bert_config.json")
        for module in read_modules(source)[1:]:
            if module["path"]:
                self._link(source, [f"{module['path']}/config.json"])
                self._add_weights(source, prefix=f"{module['path']}/")

    def add_tokenizer(self, source: Source) -> None:
        """Adds the tokenizer's files. Call `add_model` first, because a model with a processor may do without them."""
        linked_files = self._link(source, [*VOCABULARY_FILES, *TOKENIZER_CONFIG_FILES])
        has_processor = any((self.folder / file).exists() for file in PROCESSOR_CONFIG_FILES)
        config_path = self.folder / "config.json"
        # A timm model says in its config how images are preprocessed.
        is_timm = config_path.exists() and "pretrained_cfg" in read_json(config_path, source.name)
        if not (linked_files or has_processor or is_timm):
            raise UsageError(f'{source.name} has no tokenizer files. Name a tokenizer with the setting "tokenizer".')
        self._link(source, [TOOL_TEMPLATE_FILE])
        if has_processor:
            self._link(source, [PROCESSOR_TEMPLATE_FILE])
        if (self.folder / "tokenizer_config.json").exists():
            self._add_remote_code(source, "tokenizer_config.json")

    def _prepare_target(self, file: str) -> Path:
        """Returns the path that a file gets in the folder, with the folders above it made and no earlier file there."""
        _check_inside_folder(file)
        target = self.folder / file
        target.parent.mkdir(parents=True, exist_ok=True)
        # Writing through a link would change the user's original file.
        target.unlink(missing_ok=True)
        return target

    def _link(self, source: Source, files: Iterable[str]) -> list[str]:
        """Links those of `files` that the source has, and returns their names."""
        linked_files = []
        for file in files:
            if path := source.fetch(file):
                self._link_as(path, file)
                linked_files.append(file)
        return linked_files

    def _link_as(self, path: Path, file: str) -> None:
        self._prepare_target(file).symlink_to(path)

    def _write_json(self, file: str, content: Any) -> None:
        self._prepare_target(file).write_text(json.dumps(content))

    def _add_weights(self, source: Source, prefix: str) -> bool:
        """Adds the weights whose file names start with `prefix`, a subfolder, and returns whether there are any."""
        for weights_file in (f"{prefix}model.safetensors", f"{prefix}pytorch_model.bin"):
            check_model_size(source.name, source.size(weights_file) or 0)
            if source.fetch(weights_file):
                self._add_weights_file(source, weights_file, f"{prefix}model.safetensors")
                return True
            if index_path := source.fetch(f"{weights_file}.index.json"):
                self._add_sharded_weights(source, index_path, prefix)
                return True
        return False

    def _add_sharded_weights(self, source: Source, index_path: Path, prefix: str) -> None:
        """Adds each shard that an index names under a numbered name, and writes an index of those new names."""
        index = read_json(index_path, source.name)
        shards = sorted(set(index["weight_map"].values()))
        for shard in shards:
            _check_inside_folder(prefix + shard)
        check_model_size(source.name, sum(source.size(prefix + shard) or 0 for shard in shards))
        new_names = {shard: f"model-{number:05}.safetensors" for number, shard in enumerate(shards)}
        for shard, new_name in new_names.items():
            self._add_weights_file(source, prefix + shard, prefix + new_name)
        index["weight_map"] = {weight: new_names[shard] for weight, shard in index["weight_map"].items()}
        self._write_json(f"{prefix}model.safetensors.index.json", index)

    def _add_weights_file(self, source: Source, file: str, new_name: str) -> None:
        """Links a safetensors file, or converts a PyTorch pickle. Raises UsageError if it is missing or unreadable."""
        from safetensors import safe_open

        _check_inside_folder(file)
        path = source.fetch(file)
        target = self._prepare_target(new_name)
        if path is None:
            raise UsageError(f"{source.name} lacks {file}, which its index names.")
        try:
            if file.endswith(".safetensors"):
                target.symlink_to(path)
                # Opening the file checks its header, so that a damaged one is refused on the driver.
                with safe_open(target, "numpy"):
                    pass
            else:
                convert_to_safetensors(path, target)
        except Exception as error:
            raise UsageError(f"{file} of {source.name} cannot be read: {first_line(error)}") from error

    def _add_remote_code(self, source: Source, config_file: str) -> None:
        """Adds the Python modules that a config's `auto_map` names, and points the config to these copies.

        Modules from other repositories are copied too, because the executors may not reach the hub.
        """
        config = read_json(self.folder / config_file, source.name)
        if not (self.trust_remote_code and config.get("auto_map")):
            return
        config["auto_map"] = {
            auto_class: self._localize_class(source, reference) for auto_class, reference in config["auto_map"].items()
        }
        self._write_json(config_file, config)

    def _localize_class(self, source: Source, reference: Any) -> Any:
        """Adds the module of an `auto_map` entry, and returns the entry without its repository.

        An entry is "module.Class" or "repository--module.Class". A tokenizer has a list of two, for its slow and its
        fast class, and either may be None.
        """
        if isinstance(reference, str):
            repository, _, class_path = reference.rpartition("--")
            code_source = open_source(repository, revision=None, token=self.token) if repository else source
            self._add_module(code_source, class_path.rpartition(".")[0])
            return class_path
        if not reference:
            return reference
        return [self._localize_class(source, entry) for entry in reference]

    def _add_module(self, source: Source, module: str) -> None:
        """Copies a Python module, and the modules that it imports relatively."""
        from transformers.dynamic_module_utils import get_relative_imports

        file = f"{module}.py"
        _check_inside_folder(file)
        if (self.folder / file).exists():
            return
        if path := source.fetch(file):
            # A link would not do: transformers looks for a module's imports beside the file that a link points to.
            self._prepare_target(file).write_bytes(path.read_bytes())
            for imported_module in get_relative_imports(path):
                self._add_module(source, imported_module)


def convert_to_safetensors(pickle_path: Path, target: Path) -> None:
    """Writes the weights of a PyTorch pickle to `target`, without running any code that the pickle may hold."""
    import torch
    from safetensors.torch import save_file

    weights = torch.load(pickle_path, map_location="cpu", weights_only=True)
    # The tensors are cloned because safetensors refuses those that share memory, as tied embeddings do.
    clones = {name: weight.clone().contiguous() for name, weight in weights.items()}
    save_file(clones, target, metadata={"format": "pt"})
