"""What is said in a recording, by Whisper or by a model that labels each frame (CTC), such as wav2vec2."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from sparkhf.compat import quiet_transformers
from sparkhf.errors import RowError, UsageError, did_you_mean
from sparkhf.tasks.base import Arrays, Prepared, Result, Row, Task, option
from sparkhf.tasks.embedding_config import read_optional_json
from sparkhf.tasks.inputs.audio import AUDIO_COLUMNS, as_wav, open_audio, require_audio_packages
from sparkhf.tasks.inputs.windows import window_spans
from sparkhf.tasks.parts import ModelParts

if TYPE_CHECKING:
    from torch import Tensor

# A CTC model hears a long recording in windows, and cannot hear less than the shortest.
WINDOW_SECONDS = 30
OVERLAP_SECONDS = 6
SHORTEST_SECONDS = 0.2
FRAMES_A_SECOND = 50
# Whisper's decoder takes a token a step, and gains from batches far past the encoder's budget.
CLIP_TOKENS = 96


@dataclass(frozen=True)
class SpeechOptions:
    language: str | None = option('what is spoken, as in "fr"; by default Whisper tells it from each recording')
    generation: dict[str, Any] | None = option('arguments of transformers\' generate, as in "{num_beams: 5}"')


class SpeechRecognition(Task):
    name = "automatic-speech-recognition"
    Options = SpeechOptions
    columns = AUDIO_COLUMNS
    reads = "token_logits"
    has_fast = False

    def __init__(self, parts: ModelParts, options: SpeechOptions, max_length: int | None) -> None:
        require_audio_packages(self.name)
        if not self.recognizes(parts):
            raise UsageError(f"{self.name} takes Whisper and CTC models, not a {parts.architecture}.")
        self.whisper = parts.config.model_type == "whisper"
        self.auto_class = "AutoModelForSpeechSeq2Seq" if self.whisper else "AutoModelForCTC"
        if max_length or (not self.whisper and (options.language or options.generation)):
            given = "max_length" if max_length else "language" if options.language else "generation"
            raise UsageError(f'"{given}" does not apply to {self.name} with a {parts.architecture}.')
        self.generation = _generation(parts, options) if self.whisper else {}
        self.extractor = parts.feature_extractor
        self.tokenizer = parts.tokenizer
        self.rate = self.extractor.sampling_rate
        self.fields = {"text": "string"}

    @classmethod
    def recognizes(cls, parts: ModelParts) -> bool:
        return parts.architecture.endswith(("ForCTC", "WhisperForConditionalGeneration"))

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        saved = read_optional_json(parts.folder / "generation_config.json")
        return {"generation": {"num_beams": saved.get("num_beams") or 1}}

    def prepare(self, rows: Sequence[Row]) -> Iterator[Prepared | RowError]:
        """The context is the spans of samples that the pieces hold. Silence has none, so no words are made up."""
        for (cell,) in rows:
            try:
                samples = open_audio(cell, self.rate)
            except RowError as error:
                yield error
                continue
            if not samples.any():
                yield Prepared([])
            elif self.whisper:
                yield Prepared([self._for_whisper(samples)])
            else:
                samples = np.pad(samples, (0, max(0, int(SHORTEST_SECONDS * self.rate) - len(samples))))
                spans = window_spans(len(samples), WINDOW_SECONDS * self.rate, OVERLAP_SECONDS * self.rate)
                model_inputs = [self._piece(samples[a:b], (b - a) * FRAMES_A_SECOND // self.rate) for a, b in spans]
                yield Prepared(model_inputs, context=spans)

    def _for_whisper(self, samples: np.ndarray) -> Arrays:
        """A long recording stays whole: Whisper itself moves on to where its last sentence ended."""
        if len(samples) <= self.extractor.n_samples:
            return self._piece(samples, CLIP_TOKENS + len(samples) // self.rate)
        size = len(samples) * FRAMES_A_SECOND // self.rate
        return self._piece(samples, size, truncation=False, padding="longest", return_attention_mask=True)

    def _piece(self, samples: np.ndarray, size: int, **how: Any) -> Arrays:
        inputs = self.extractor(samples, sampling_rate=self.rate, return_tensors="np", **how)
        return Arrays({name: array[0] for name, array in inputs.items()}, size)

    def probe(self, number: int, text: str, other: str) -> Row:
        seconds = np.arange(self.rate) / self.rate
        return (as_wav(0.3 * np.sin(2 * np.pi * 110 * (1 + number % 7) * seconds * (1 + seconds)), self.rate),)

    def forward(self, model: Any, inputs: dict[str, Tensor]) -> list[Tensor]:
        """A line for each token. Those of a model with broken weights are NaN."""
        if not self.whisper:
            best = model(**inputs).logits.max(dim=2, keepdim=True)
            return list(best.indices + 0 * best.values.float())
        long = inputs["input_features"].shape[2] > self.extractor.nb_max_frames
        with quiet_transformers():
            ids = model.generate(**inputs, **{**self.generation, **({"return_timestamps": True} if long else {})})
        return [own[own != model.generation_config.pad_token_id, None].float() for own in ids]

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        return [{"text": self._text(one, lines.ravel().astype(int))} for one, lines in zip(inputs, values, strict=True)]

    def _text(self, prepared: Prepared, ids: np.ndarray) -> str:
        if not prepared.model_inputs:
            return ""
        if len(prepared.model_inputs) > 1:
            # Each window gives its half of what it shares with the next. All but the last have equally many frames.
            heard = np.array([stop - start for start, stop in prepared.context])
            frames = round(len(ids) * heard[0] / heard.sum())
            edge = OVERLAP_SECONDS / 2 / WINDOW_SECONDS
            place = np.arange(len(ids))
            window = np.minimum(place // frames, len(heard) - 1)
            within = place % frames / frames
            ids = ids[((within >= edge) | (window == 0)) & ((within < 1 - edge) | (window == len(heard) - 1))]
        # A CTC tokenizer needs its blanks, which are special tokens, to tell a doubled letter from a long one.
        return self.tokenizer.decode(ids.tolist(), skip_special_tokens=self.whisper).strip()


def _generation(parts: ModelParts, options: SpeechOptions) -> dict[str, Any]:
    """Checked here, so that a slip does not wait for an executor."""
    import inspect

    from transformers import GenerationConfig
    from transformers.models.whisper.generation_whisper import WhisperGenerationMixin
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    generation = dict(options.generation or {})
    known = {*GenerationConfig().to_dict(), *inspect.signature(WhisperGenerationMixin.generate).parameters}
    for name in generation.keys() - known:
        raise UsageError(f'"generation" has "{name}", which generate does not take.{did_you_mean(name, known)}')
    if options.language:
        code = TO_LANGUAGE_CODE.get(options.language.lower(), options.language.lower())
        spoken = [
            mark[2:-2] for mark in read_optional_json(parts.folder / "generation_config.json").get("lang_to_id") or ()
        ]
        if code not in (spoken or ["en"]):
            raise UsageError(f'The model has no language "{options.language}". It has: {", ".join(spoken) or "en"}.')
        generation = {"language": code, "task": "transcribe", **generation} if spoken else generation
    return generation
