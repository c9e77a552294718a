"""Loads everything of a model but its weights: the config, the tokenizer and the processors."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from sparkhf.compat import quiet_transformers
from sparkhf.errors import UsageError, first_line
from sparkhf.tasks.versions import check_config_is_understood, check_requirements


class ModelParts:
    """The config, tokenizer and processors of a model, from which a task is built.

    Each part is loaded when it is first asked for, and raises UsageError then if transformers cannot load it.

    Attributes:
        folder: The local folder with the model's files.
        trust_remote_code: Whether Python code that comes with the model may run.
        corrections: Once the tokenizer is loaded, the `Task.corrections` for a task that applies its chat template.
    """

    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        self.folder = folder
        self.trust_remote_code = trust_remote_code
        self.corrections: list[str] = []

    def read_json(self, file: str) -> Any:
        """Returns the content of one of the model's JSON files, or an empty dict if the model has no such file."""
        path = self.folder / file
        try:
            return json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError as error:
            raise UsageError(f"The model's {file} is not valid JSON: {error}.") from None

    @cached_property
    def config(self) -> Any:
        """The transformers config, if the installed packages can run the model as it was saved."""
        from transformers import PretrainedConfig

        check_requirements(self.read_json("config_sentence_transformers.json").get("requirements"))
        if self.is_static:
            return PretrainedConfig()
        config = self._load("AutoConfig", "config")
        check_config_is_understood(self.read_json("config.json"), config)
        return config

    @property
    def text_config(self) -> Any:
        """The config of the part that reads text, in a model that also has one for images or audio. Else `config`."""
        return getattr(self.config, "text_config", None) or self.config

    @property
    def is_static(self) -> bool:
        """Whether the model is a static embedder, which is no transformers model and has no config."""
        modules = self.read_json("modules.json")
        return bool(modules) and modules[0].get("type", "").endswith(".StaticEmbedding")

    @property
    def prompt_template(self) -> list[str]:
        """The texts around a row's text, in the template that MLflow logged. `text.join` of them gives the prompt."""
        return getattr(self.config, "sparkhf_prompt_template", ["", ""])

    @property
    def architecture(self) -> str:
        """The name of the model's class, such as "BertForMaskedLM". It is empty if the config states none."""
        if self.config.model_type == "timm_wrapper" and not self.config.architectures:
            return "TimmWrapperForImageClassification" if self.config.num_labels else "TimmWrapperModel"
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
        self._add_unread_templates(tokenizer)
        return tokenizer

    def _add_unread_templates(self, tokenizer: Any) -> None:
        """Gives the tokenizer the chat templates in files that its version of transformers does not read."""
        saved_template = tokenizer.chat_template
        template_path = self.folder / "chat_template.jinja"
        if not saved_template and template_path.exists():
            tokenizer.chat_template = template_path.read_text(encoding="utf-8")
            self.corrections.append("chat-template-file")
        elif not saved_template:
            tokenizer.chat_template = self.read_json("chat_template.json").get("chat_template")
        tool_template_path = self.folder / "additional_chat_templates/tool_use.jinja"
        if isinstance(tokenizer.chat_template, str) and tool_template_path.exists():
            tool_template = tool_template_path.read_text(encoding="utf-8")
            tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": tool_template}

    @property
    def has_processor(self) -> bool:
        """Whether the model has a processor's config, as models for images and audio do. timm's is its config."""
        return any(self.folder.glob("*processor_config.json")) or self.config.model_type == "timm_wrapper"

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
