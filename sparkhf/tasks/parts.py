"""All of a model but its weights. Each part is read when a task first asks for it."""

from functools import cached_property
from pathlib import Path
from typing import Any

from sparkhf.compat import quiet_transformers
from sparkhf.errors import UsageError, first_line


class ModelParts:
    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        self.folder = folder
        self.trust_remote_code = trust_remote_code

    @cached_property
    def config(self) -> Any:
        return self._load("AutoConfig", "config")

    @property
    def architecture(self) -> str:
        """The model's class; empty if its config states none."""
        return (self.config.architectures or [""])[0]

    @cached_property
    def tokenizer(self) -> Any:
        cure = 'Name a tokenizer with the setting "tokenizer".'
        if not any(
            file.name.startswith(("token", "vocab")) or file.suffix == ".model" for file in self.folder.iterdir()
        ):
            raise UsageError(f"The model has no tokenizer files. {cure}")
        tokenizer = self._load("AutoTokenizer", "tokenizer", config=self.config)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise UsageError(f"The model has no vocabulary file. {cure}")
        return tokenizer

    @property
    def has_processor(self) -> bool:
        return any(self.folder.glob("*processor_config.json"))

    @cached_property
    def image_processor(self) -> Any:
        return self._load("AutoImageProcessor", "image processor (preprocessor_config.json)")

    @cached_property
    def feature_extractor(self) -> Any:
        return self._load("AutoFeatureExtractor", "feature extractor (preprocessor_config.json)")

    def _load(self, auto_class: str, what: str, **arguments: Any) -> Any:
        import transformers

        try:
            with quiet_transformers():
                loader = getattr(transformers, auto_class)
                return loader.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code, **arguments)
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise UsageError(
                    'The model comes with Python code of its own. Read it, then set "trust_remote_code" to run it.'
                ) from None
            raise UsageError(f"transformers cannot load the model's {what}: {first_line(error)}") from error
