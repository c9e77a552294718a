"""The tasks that write new text for a prompt, with a decoder or an encoder-decoder.

They run alike, through `GenerationTask`. They differ in the models that they recognize and in their metrics.
"""

from typing import ClassVar

from sparkhf.tasks.generation.task import GenerationTask
from sparkhf.tasks.objectives.generation import GeneratedText, Summaries, Translations


class TextGeneration(GenerationTask):
    """Continues a prompt, or answers it as a chat model."""

    name = "text-generation"
    aliases: ClassVar[tuple[str, ...]] = ("text2text-generation",)
    trainable = True
    problem = "generation"
    objective: ClassVar[type[GeneratedText]] = GeneratedText
    label_reader = "sparkhf.spark.labels.readers.targets:TargetReader"
    usual_labels: ClassVar[tuple[str, ...]] = ("completion", "response")


class Summarization(TextGeneration):
    """Writes a summary of a text, and is measured by ROUGE."""

    name = "summarization"
    aliases = ()
    problem = "summarization"
    objective = Summaries
    usual_labels = ("summary", "label", "target")


class Translation(TextGeneration):
    """Translates a text, and is measured by BLEU."""

    name = "translation"
    aliases = ()
    problem = "translation"
    objective = Translations
    usual_labels = ("target", "label")
