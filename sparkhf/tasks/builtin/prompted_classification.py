"""The task zero-shot-classification with an instruction-tuned language model, which is asked for the label."""

from collections.abc import Sequence
from typing import Any

from sparkhf.compat import T5_FAMILY
from sparkhf.errors import UsageError
from sparkhf.tasks.base import Columns
from sparkhf.tasks.classifier import Classifier
from sparkhf.tasks.generation.architectures import can_generate
from sparkhf.tasks.generation.label_tree import LabelTree, Path
from sparkhf.tasks.generation.options import GenerationOptions
from sparkhf.tasks.generation.task import GenerationTask
from sparkhf.tasks.label_prompt import arguments_without_thinking, check_options_for_prompt, texts_around
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.zero_shot_options import ZeroShotOptions

# The prompt leaves room for an answer of this many tokens.
MAX_DECIDING_TOKENS = 32
# A model that continues plain text needs this after the question.
ANSWER_CUE = "\nLabel:"


class PromptedClassification(Classifier, GenerationTask):
    """Scores the labels by the probabilities of their tokens after one prompt. Nothing is sampled or generated.

    It is a generation task so that the same backends run it. They find its `label_tree`, and give each label's
    log-probability, which `Classifier` takes for a logit.
    """

    name = "zero-shot-classification"
    Options = ZeroShotOptions  # type: ignore[assignment]

    def __init__(self, parts: ModelParts, options: ZeroShotOptions, max_length: int | None) -> None:
        labels = check_options_for_prompt(options)
        if options.generation is not None:
            raise UsageError(f'"generation" does not apply to {self.name} in the worker, which generates nothing.')
        chat_template = getattr(parts.tokenizer, "chat_template", None)
        self.continues_text = not (chat_template or parts.config.is_encoder_decoder)
        before, after = texts_around(labels, options.label_descriptions)
        self._texts_around = (before, after + ANSWER_CUE * self.continues_text)
        template_arguments = arguments_without_thinking(chat_template) | (options.chat_template_kwargs or {})
        generation_options = GenerationOptions(
            generation={"max_new_tokens": MAX_DECIDING_TOKENS, "do_sample": False, "num_beams": 1},
            num_generations=1,
            prefix="",
            system=options.system,
            chat=bool(chat_template),
            chat_template_kwargs=template_arguments or None,
        )
        GenerationTask.__init__(self, parts, generation_options, max_length)
        if self.prompt_builder.template:
            raise UsageError(f"The model was trained with a template of its own, and {self.name} needs another prompt.")
        self.set_labels(labels, multi_label=False, options=options)
        self.columns = Columns()
        self.label_tree = LabelTree(self._list_spellings(labels))
        if self.label_tree.depth > MAX_DECIDING_TOKENS:
            raise UsageError(f'Two "labels" start with the same {MAX_DECIDING_TOKENS} tokens. Use short labels.')
        if self.continues_text:
            self.warnings = [
                "The model has no chat template. Unless it was tuned on instructions, its labels are poor."
            ]

    @staticmethod
    def can_prompt(parts: ModelParts) -> bool:
        """Returns whether the model may follow instructions. Of the encoder-decoders, only the likes of FLAN-T5 do."""
        return can_generate(parts) and (not parts.config.is_encoder_decoder or parts.config.model_type in T5_FAMILY)

    def texts_around(self, parts: ModelParts) -> Sequence[str]:
        return self._texts_around

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        return {"top_k": len(self.labels), "long_text": "truncate", "multi_label": False}

    def _list_spellings(self, labels: Sequence[str]) -> dict[Path, int]:
        """Returns the tokens of each label as it is given and with a capital, since an answer often starts with one."""
        if not self.decoding.eos_token_ids:
            raise UsageError("The model has no end token to close its answer.")
        space = " " if self.continues_text else ""
        label_by_spelling: dict[Path, int] = {}
        for index, label in enumerate(map(str.strip, labels)):
            for text in (label, label[0].upper() + label[1:]):
                ids = self.tokenize(space + text)
                for end_token in self.decoding.eos_token_ids:
                    other_index = label_by_spelling.setdefault((*ids, end_token), index)
                    if other_index != index:
                        raise UsageError(
                            f'"labels" must all differ for the model, and "{labels[other_index]}" and "{label}" have '
                            "the same tokens."
                        )
        return label_by_spelling
