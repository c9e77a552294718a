"""The descriptions of the options that several tasks declare under the same name.

`--help` and the docs show one description for each name, so it must be right for every task that has the option.
"""

from sparkhf.settings.prompt_help import TEMPLATE_ARGUMENTS_HELP

GENERATION_TASKS = "text-generation, summarization and translation"
PROMPTED_TASKS = "text-generation, summarization, translation and zero-shot-classification"

SYSTEM_DESCRIPTION = f"for {PROMPTED_TASKS}: the system prompt of a chat model"
TEMPLATE_ARGUMENTS_DESCRIPTION = f"for {PROMPTED_TASKS}: {TEMPLATE_ARGUMENTS_HELP}"
TOP_K_DESCRIPTION = (
    "for text-classification, zero-shot-classification and image-classification: how many of the best labels to keep "
    "in `scores`, by default all; for fill-mask: how many candidate tokens to give, by default 5"
)
THRESHOLD_DESCRIPTION = (
    'for a classifier with two labels: the probability from which a row gets "positive_label"; for a multi-label one: '
    "the minimum score of a label in `labels`; for object-detection: the minimum score of an object; by default the "
    "one that is saved with the model, or else 0.5"
)
POSITIVE_LABEL_DESCRIPTION = (
    'for a classifier with two labels: the label whose probability "threshold" is about; by default the one that is '
    "saved with the model, or else its second"
)
NORMALIZE_DESCRIPTION = (
    "for feature-extraction and image-feature-extraction: scale embeddings to unit length; by default only if the "
    "model does"
)
PREFIX_DESCRIPTION = (
    f"for feature-extraction, text-ranking, {GENERATION_TASKS}: text to put before every input; by default the prompt "
    "or prefix that is saved with the model"
)
PROMPT_NAME_DESCRIPTION = (
    'for feature-extraction and text-ranking: the name of a prompt that is saved with the model, such as "query"'
)
DIMENSIONS_DESCRIPTION = (
    "for feature-extraction and image-feature-extraction: keep only the first dimensions of each embedding, as "
    "Matryoshka models allow"
)
CHAT_DESCRIPTION = (
    f"for {GENERATION_TASKS}: apply the tokenizer's chat template, by default if it has one; for feature-extraction: "
    "the same, by default if sentence-transformers would"
)
GENERATION_DESCRIPTION = (
    "for text-generation, summarization, translation, automatic-speech-recognition with Whisper, and "
    'zero-shot-classification in a server: arguments of transformers\' generate, as in "{max_new_tokens: 50}"'
)
SCHEMA_DESCRIPTION = (
    f"for {GENERATION_TASKS}: the structure that the model must write, as a JSON Schema or a Spark type; for a "
    'pipeline object: the Spark type of its result, as in "label string, score float"'
)
