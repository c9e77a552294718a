"""Loads everything of a model but its weights: the config, the tokenizer and the processors."""

from functools import cached_property
from pathlib import Path
from typing import Any

from sparkhf.compat import quiet_transformers
from sparkhf.errors import UsageError, first_line


class ModelParts:
    """The config, tokenizer and processors of a model, from which a task is built.

    Each part is loaded when it is first asked for, and raises UsageError then if transformers cannot load it.

    Attributes:
        folder: The local folder with the model's files.
        trust_remote_code: Whether Python code that comes with the model may run.
    """

    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        self.folder = folder
        self.trust_remote_code = trust_remote_code

    @cached_property
    def config(self) -> Any:
        return self._load("AutoConfig", "config")

    @property
    def architecture(self) -> str:
        """The name of the model's class, such as "BertForMaskedLM". It is empty if the config states none."""
        return (self.config.architectures or [""])[0]

    @cached_property
    def tokenizer(self) -> Any:
        advice = 'Name a tokenizer with the setting "tokenizer".'
        has_tokenizer_files = any(
            file.name.startswith(("token", "vocab")) or file.suffix == ".model" for file in self.folder.iterdir()
        )
        if not has_tokenizer_files:
            raise UsageError(f"The model has no tokenizer files. {advice}")
        tokenizer = self._load("AutoTokenizer", "tokenizer", config=self.config)
        # Without a vocabulary file, transformers may still build a tokenizer that has only the special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise UsageError(f"The model has no vocabulary file. {advice}")
        return tokenizer

    @property
    def has_processor(self) -> bool:
        """Whether the model comes with a processor's config, as models for images and audio do."""
        return any(self.folder.glob("*processor_config.json"))

    @cached_property
    def image_processor(self) -> Any:
        return self._load("AutoImageProcessor", "image processor (preprocessor_config.json)")

    @cached_property
    def feature_extractor(self) -> Any:
        """The processor that turns audio samples into model inputs."""
        return self._load("AutoFeatureExtractor", "feature extractor (preprocessor_config.json)")

    def _load(self, auto_class: str, description: str, **arguments: Any) -> Any:
        """Loads a part with the transformers class named `auto_class`. An error calls the part by `description`."""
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
            raise UsageError(f"transformers cannot load the model's {description}: {first_line(error)}") from error
