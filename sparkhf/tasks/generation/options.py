"""The options of the tasks that generate text."""

from dataclasses import dataclass
from typing import Any

from sparkhf.settings.prompt_help import (
    SOURCE_LANGUAGE_HELP,
    TARGET_LANGUAGE_HELP,
    TEMPLATE_HELP,
    TOOLS_HELP,
)
from sparkhf.tasks.base import option
from sparkhf.tasks.shared_descriptions import (
    CHAT_DESCRIPTION,
    GENERATION_DESCRIPTION,
    GENERATION_TASKS,
    PREFIX_DESCRIPTION,
    SCHEMA_DESCRIPTION,
    SYSTEM_DESCRIPTION,
    TEMPLATE_ARGUMENTS_DESCRIPTION,
)

MAX_GENERATIONS = 256
MAX_CHOICES = 10_000
RESULT_FIELDS = {
    "text": "string",
    "texts": "array<string>",
    "finish_reason": "string",
    "input_tokens": "int",
    "output_tokens": "int",
}
# These options shape the prompt, so training saves them with the model.
PROMPT_OPTIONS = ("prefix", "template", "system", "chat", "tools", "chat_template_kwargs", "src_lang", "tgt_lang")


@dataclass(frozen=True)
class GenerationOptions:
    """The options of text-generation, summarization and translation."""

    generation: dict[str, Any] | None = option(GENERATION_DESCRIPTION)
    num_generations: int | None = option(
        f"for {GENERATION_TASKS}: how many texts to generate for each prompt", gt=0, le=MAX_GENERATIONS
    )
    seed: int | None = option(
        f"for {GENERATION_TASKS}: a seed that makes each row's sampled texts the same in every run"
    )
    prefix: str | None = option(PREFIX_DESCRIPTION)
    template: str | None = option(f"for tasks on text: {TEMPLATE_HELP}")
    system: str | None = option(SYSTEM_DESCRIPTION)
    chat: bool | None = option(CHAT_DESCRIPTION)
    choices: list[str] | None = option(
        f"for {GENERATION_TASKS}: the only texts that the model may generate", min_length=1, max_length=MAX_CHOICES
    )
    schema: str | None = option(SCHEMA_DESCRIPTION)
    tools: list[dict[str, Any]] | None = option(f"for {GENERATION_TASKS}: {TOOLS_HELP}")
    chat_template_kwargs: dict[str, Any] | None = option(TEMPLATE_ARGUMENTS_DESCRIPTION)
    src_lang: str | None = option(f"for translation: {SOURCE_LANGUAGE_HELP}", min_length=1)
    tgt_lang: str | None = option(f"for translation: {TARGET_LANGUAGE_HELP}", min_length=1)
