"""Gathers the model files that scoring needs into one folder. A file is linked, unless it has to be converted."""

import json
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from sparkhf.compat import INT8_STATISTICS
from sparkhf.errors import UsageError, first_line
from sparkhf.models.sources import Source, open_source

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
)
TOKENIZER_CONFIG_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "normalizer.json",
    "chat_template.jinja",
)
PROCESSOR_CONFIG_FILES = ("preprocessor_config.json", "processor_config.json")
SENTENCE_TRANSFORMERS_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")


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


def edit_json(path: Path, without: Iterable[str] = (), **changes: Any) -> None:
    """Removes the keys in `without` from a JSON file, and then sets `changes`. A missing file is created."""
    content = json.loads(path.read_bytes()) if path.exists() else {}
    remaining = {name: value for name, value in content.items() if name not in without}
    path.write_text(json.dumps({**remaining, **changes}))


class FileGatherer:
    """Fills a folder with a model's and a tokenizer's files, so that transformers can load them without the hub.

    The weights always end up as safetensors. Python code is taken along only if `trust_remote_code` is set, and
    `token` is for the other hub repositories that such code may live in.
    """

    def __init__(self, folder: Path, token: str | None, trust_remote_code: bool) -> None:
        self.folder = folder
        self.token = token
        self.trust_remote_code = trust_remote_code

    def add_model(self, source: Source) -> None:
        """Adds the config, remote code, weights, processor configs and sentence-transformers modules."""
        if not self._link(source, ["config.json"]):
            raise UsageError(f"{source.name} has no config.json, so it is not a transformers model.")
        self._add_remote_code(source, "config.json")
        if not self._add_weights(source, prefix=""):
            raise UsageError(f"{source.name} has no weights: neither model.safetensors nor pytorch_model.bin.")
        self._link(source, [*PROCESSOR_CONFIG_FILES, "generation_config.json", INT8_STATISTICS])
        if "modules.json" in self._link(source, SENTENCE_TRANSFORMERS_FILES):
            for module in read_json(self.folder / "modules.json", source.name, expected_type=list):
                if module["path"]:
                    self._link(source, [f"{module['path']}/config.json"])
                    self._add_weights(source, prefix=f"{module['path']}/")

    def add_tokenizer(self, source: Source) -> None:
        """Adds the tokenizer's files. Call `add_model` first, because a model with a processor may do without them."""
        linked_files = self._link(source, [*VOCABULARY_FILES, *TOKENIZER_CONFIG_FILES])
        if not linked_files and not any((self.folder / file).exists() for file in PROCESSOR_CONFIG_FILES):
            raise UsageError(f'{source.name} has no tokenizer files. Name a tokenizer with the setting "tokenizer".')
        if (self.folder / "tokenizer_config.json").exists():
            self._add_remote_code(source, "tokenizer_config.json")

    def _prepare_target(self, file: str) -> Path:
        """Returns the path that a file gets in the folder, and creates the folders above it."""
        # Names come from the model's weight index and module list, so they cannot be trusted.
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
            raise UsageError(f'The model names the file "{file}", which lies outside its folder.')
        target = self.folder / file
        target.parent.mkdir(parents=True, exist_ok=True)
        return target

    def _link(self, source: Source, files: Iterable[str]) -> list[str]:
        """Links those of `files` that the source has, and returns their names."""
        linked_files = []
        for file in files:
            target = self._prepare_target(file)
            if path := source.fetch(file):
                target.unlink(missing_ok=True)
                target.symlink_to(path)
                linked_files.append(file)
        return linked_files

    def _write_json(self, file: str, content: Any) -> None:
        target = self._prepare_target(file)
        # Writing through a link would change the user's original file.
        target.unlink(missing_ok=True)
        target.write_text(json.dumps(content))

    def _add_weights(self, source: Source, prefix: str) -> bool:
        """Adds the weights whose file names start with `prefix`, a subfolder, and returns whether there are any."""
        for weights_file in (f"{prefix}model.safetensors", f"{prefix}pytorch_model.bin"):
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
        new_names = {shard: f"model-{number:05}.safetensors" for number, shard in enumerate(shards)}
        for shard, new_name in new_names.items():
            self._add_weights_file(source, prefix + shard, prefix + new_name)
        index["weight_map"] = {weight: new_names[shard] for weight, shard in index["weight_map"].items()}
        self._write_json(f"{prefix}model.safetensors.index.json", index)

    def _add_weights_file(self, source: Source, file: str, new_name: str) -> None:
        """Links a safetensors file, or converts a PyTorch pickle. Raises UsageError if it is missing or unreadable."""
        from safetensors import safe_open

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
                _convert_to_safetensors(path, target)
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
        target = self._prepare_target(file)
        if target.exists():
            return
        if path := source.fetch(file):
            # A link would not do: transformers looks for a module's imports beside the file that a link points to.
            target.write_bytes(path.read_bytes())
            for imported_module in get_relative_imports(path):
                self._add_module(source, imported_module)


def _convert_to_safetensors(pickle_path: Path, target: Path) -> None:
    import torch
    from safetensors.torch import save_file

    weights = torch.load(pickle_path, map_location="cpu", weights_only=True)
    # The tensors are cloned because safetensors refuses those that share memory, as tied embeddings do.
    clones = {name: weight.clone().contiguous() for name, weight in weights.items()}
    save_file(clones, target, metadata={"format": "pt"})
