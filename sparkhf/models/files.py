"""Gathers the files that scoring needs from a source into one folder: links where it can, copies where it converts."""

import json
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from sparkhf.compat import INT8_STATISTICS
from sparkhf.errors import UsageError, first_line
from sparkhf.models.sources import Source, open_source

VOCABULARIES = (
    *("tokenizer.json", "vocab.txt", "vocab.json", "merges.txt", "bpe.codes", "dict.txt", "entity_vocab.json"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model"),
    *("source.spm", "target.spm", "target_vocab.json"),
)
TOKENIZER_SETTINGS = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "normalizer.json"),
    "chat_template.jinja",
)
PROCESSOR_SETTINGS = ("preprocessor_config.json", "processor_config.json")
SENTENCE_TRANSFORMERS_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")


def read_json(path: Path, owner: str, kind: type = dict) -> Any:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"{path.name} of {owner} is not valid JSON: {error}.") from None
    if not isinstance(content, kind):
        raise UsageError(f"{path.name} of {owner} is not valid JSON for that file: it holds no {kind.__name__}.")
    return content


def edit_json(path: Path, without: Iterable[str] = (), **changes: Any) -> None:
    content = json.loads(path.read_bytes()) if path.exists() else {}
    kept = {name: value for name, value in content.items() if name not in without}
    path.write_text(json.dumps({**kept, **changes}))


class FileGatherer:
    def __init__(self, folder: Path, token: str | None, trust_remote_code: bool) -> None:
        self.folder = folder
        self.token = token
        self.trust_remote_code = trust_remote_code

    def add_model(self, source: Source) -> None:
        if not self._link(source, ["config.json"]):
            raise UsageError(f"{source.name} has no config.json, so it is not a transformers model.")
        self._add_code(source, "config.json")
        if not self._add_weights(source, ""):
            raise UsageError(f"{source.name} has no weights: neither model.safetensors nor pytorch_model.bin.")
        self._link(source, [*PROCESSOR_SETTINGS, "generation_config.json", INT8_STATISTICS])
        if "modules.json" in self._link(source, SENTENCE_TRANSFORMERS_FILES):
            for module in read_json(self.folder / "modules.json", source.name, list):
                if module["path"]:
                    self._link(source, [f"{module['path']}/config.json"])
                    self._add_weights(source, f"{module['path']}/")

    def add_tokenizer(self, source: Source) -> None:
        found = self._link(source, [*VOCABULARIES, *TOKENIZER_SETTINGS])
        if not found and not any((self.folder / file).exists() for file in PROCESSOR_SETTINGS):
            raise UsageError(f'{source.name} has no tokenizer files. Name a tokenizer with the setting "tokenizer".')
        if (self.folder / "tokenizer_config.json").exists():
            self._add_code(source, "tokenizer_config.json")

    def _target(self, file: str) -> Path:
        # Names come from the model's own index and module list.
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
            raise UsageError(f'The model names the file "{file}", which lies outside its folder.')
        (self.folder / file).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / file

    def _link(self, source: Source, files: Iterable[str]) -> list[str]:
        """Links those of `files` that the source has, and returns their names."""
        found = []
        for file in files:
            target = self._target(file)
            if path := source.fetch(file):
                target.unlink(missing_ok=True)
                target.symlink_to(path)
                found.append(file)
        return found

    def _write_json(self, file: str, content: Any) -> None:
        # Writing through a link would change the user's own file.
        self._target(file).unlink(missing_ok=True)
        self._target(file).write_text(json.dumps(content))

    def _add_weights(self, source: Source, prefix: str) -> bool:
        for original in (f"{prefix}model.safetensors", f"{prefix}pytorch_model.bin"):
            if source.fetch(original):
                self._add_shard(source, original, f"{prefix}model.safetensors")
                return True
            if index_path := source.fetch(f"{original}.index.json"):
                index = read_json(index_path, source.name)
                shards = sorted(set(index["weight_map"].values()))
                renamed = {shard: f"model-{number:05}.safetensors" for number, shard in enumerate(shards)}
                for shard, name in renamed.items():
                    self._add_shard(source, prefix + shard, prefix + name)
                index["weight_map"] = {weight: renamed[shard] for weight, shard in index["weight_map"].items()}
                self._write_json(f"{prefix}model.safetensors.index.json", index)
                return True
        return False

    def _add_shard(self, source: Source, original: str, name: str) -> None:
        from safetensors import safe_open

        path = source.fetch(original)
        target = self._target(name)
        if path is None:
            raise UsageError(f"{source.name} lacks {original}, which its index names.")
        try:
            if original.endswith(".safetensors"):
                target.symlink_to(path)
                with safe_open(target, "numpy"):
                    return
            _convert_pickle(path, target)
        except Exception as error:
            raise UsageError(f"{original} of {source.name} cannot be read: {first_line(error)}") from error

    def _add_code(self, source: Source, file: str) -> None:
        """Takes the classes that `file` names along, also from other repositories: executors may have no hub."""
        settings = read_json(self.folder / file, source.name)
        if not (self.trust_remote_code and settings.get("auto_map")):
            return

        def localize(target: Any) -> Any:
            if not isinstance(target, str):
                return target and [localize(each) for each in target]
            repository, _, name = target.rpartition("--")
            origin = open_source(repository, None, self.token) if repository else source
            self._add_module(origin, name.rpartition(".")[0])
            return name

        settings["auto_map"] = {auto_class: localize(target) for auto_class, target in settings["auto_map"].items()}
        self._write_json(file, settings)

    def _add_module(self, source: Source, module: str) -> None:
        from transformers.dynamic_module_utils import get_relative_imports

        file = f"{module}.py"
        if not self._target(file).exists() and (path := source.fetch(file)):
            # A copy: transformers looks for a module's imports beside the file that a link points to.
            self._target(file).write_bytes(path.read_bytes())
            for imported in get_relative_imports(path):
                self._add_module(source, imported)


def _convert_pickle(path: Path, target: Path) -> None:
    import torch
    from safetensors.torch import save_file

    weights = torch.load(path, map_location="cpu", weights_only=True)
    # Cloned, because safetensors refuses tensors that share memory, as tied embeddings do.
    save_file({name: weight.clone().contiguous() for name, weight in weights.items()}, target, {"format": "pt"})
