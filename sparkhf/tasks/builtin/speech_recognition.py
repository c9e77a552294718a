"""The task automatic-speech-recognition, for Whisper and for models that label each frame (CTC), such as wav2vec2."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from sparkhf.compat import quiet_transformers
from sparkhf.errors import RowError, UsageError, did_you_mean
from sparkhf.tasks.base import Arrays, Prepared, Result, Row, Task, option
from sparkhf.tasks.inputs.audio import AUDIO_COLUMNS, as_wav, open_audio, require_audio_packages
from sparkhf.tasks.inputs.windows import window_spans
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.shared_descriptions import GENERATION_DESCRIPTION

if TYPE_CHECKING:
    from torch import Tensor

# A CTC model reads a long recording in overlapping windows.
WINDOW_SECONDS = 30
OVERLAP_SECONDS = 6
# A CTC model cannot read less than this, so a shorter recording is padded.
MIN_SECONDS = 0.2
# Each frame counts as a token in a batch's budget.
FRAMES_PER_SECOND = 50
# A clip that Whisper reads at once counts as this many tokens, plus one for each second. That is far fewer than its
# frames: the decoder takes one token a step, and gains from batches far past the encoder's budget.
WHISPER_CLIP_TOKENS = 96


@dataclass(frozen=True)
class SpeechOptions:
    """The options of automatic-speech-recognition. They apply only to Whisper."""

    language: str | None = option(
        'for automatic-speech-recognition with Whisper: the spoken language, as in "fr"; by default it is detected in '
        "each recording"
    )
    generation: dict[str, Any] | None = option(GENERATION_DESCRIPTION)


class SpeechRecognition(Task):
    """Transcribes a recording of any length."""

    name = "automatic-speech-recognition"
    Options = SpeechOptions
    columns = AUDIO_COLUMNS
    reads = "token_logits"
    has_fast = False

    def __init__(self, parts: ModelParts, options: SpeechOptions, max_length: int | None) -> None:
        require_audio_packages(self.name)
        if not self.recognizes(parts):
            raise UsageError(f"{self.name} takes Whisper and CTC models, not a {parts.architecture}.")
        self.is_whisper = parts.config.model_type == "whisper"
        self.auto_class = "AutoModelForSpeechSeq2Seq" if self.is_whisper else "AutoModelForCTC"
        unsupported: dict[str, Any] = {"max_length": max_length}
        if not self.is_whisper:
            unsupported |= {"language": options.language, "generation": options.generation}
        for name, value in unsupported.items():
            if value:
                raise UsageError(f'"{name}" does not apply to {self.name} with a {parts.architecture}.')
        self.generate_arguments = _build_generate_arguments(parts, options) if self.is_whisper else {}
        self.feature_extractor = parts.feature_extractor
        self.tokenizer = parts.tokenizer
        self.sampling_rate = self.feature_extractor.sampling_rate
        self.fields = {"text": "string"}
        if parts.read_json("preprocessor_config.json").get("processor_class", "").endswith("WithLM"):
            self.warnings = [
                "The model comes with an n-gram language model, and sparkhf decodes without it. To use it, give a "
                'pipeline object, and task="pipeline".'
            ]

    @classmethod
    def recognizes(cls, parts: ModelParts) -> bool:
        return parts.architecture.endswith(("ForCTC", "WhisperForConditionalGeneration"))

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        saved = parts.read_json("generation_config.json")
        return {"generation": {"num_beams": saved.get("num_beams") or 1}}

    def prepare(self, rows: Sequence[Row]) -> Iterator[Prepared | RowError]:
        for (cell,) in rows:
            try:
                samples = open_audio(cell, self.sampling_rate)
            except RowError as error:
                yield error
                continue
            if not samples.any():
                # Silence never reaches the model, so that no words are made up.
                yield Prepared([])
            elif self.is_whisper:
                yield Prepared([self._prepare_for_whisper(samples)])
            else:
                yield self._prepare_for_ctc(samples)

    def _prepare_for_whisper(self, samples: np.ndarray) -> Arrays:
        """Returns a recording as one model input, since Whisper itself moves on to where its last sentence ended."""
        if len(samples) <= self.feature_extractor.n_samples:
            return self._prepare_clip(samples)
        return self._extract_features(
            samples, size=self._count_frames(samples), truncation=False, padding="longest", return_attention_mask=True
        )

    def _prepare_clip(self, samples: np.ndarray) -> Arrays:
        """Returns the features of a recording that Whisper reads at once, padded to its 30 seconds."""
        extractor = self.feature_extractor
        size = WHISPER_CLIP_TOKENS + len(samples) // self.sampling_rate
        # All frames that hold only padding are equal, unless noise is added. So a few are computed, and then repeated.
        frames = (len(samples) + 2 * extractor.n_fft) // extractor.hop_length
        if frames >= extractor.nb_max_frames or getattr(extractor, "dither", 0):
            return self._extract_features(samples, size)
        short = self._extract_features(samples, size, max_length=frames * extractor.hop_length)
        all_frames = np.arange(extractor.nb_max_frames)
        return Arrays(
            {name: array.take(all_frames, axis=-1, mode="clip") for name, array in short.inputs.items()}, size
        )

    def _prepare_for_ctc(self, samples: np.ndarray) -> Prepared:
        """Returns a model input for each window. The `context` is the range of samples that each window holds."""
        missing_samples = max(0, int(MIN_SECONDS * self.sampling_rate) - len(samples))
        samples = np.pad(samples, (0, missing_samples))
        spans = window_spans(len(samples), WINDOW_SECONDS * self.sampling_rate, OVERLAP_SECONDS * self.sampling_rate)
        windows = [samples[start:stop] for start, stop in spans]
        model_inputs = [self._extract_features(window, size=self._count_frames(window)) for window in windows]
        return Prepared(model_inputs, context=spans)

    def _count_frames(self, samples: np.ndarray) -> int:
        return len(samples) * FRAMES_PER_SECOND // self.sampling_rate

    def _extract_features(self, samples: np.ndarray, size: int, **extractor_arguments: Any) -> Arrays:
        """Returns the samples as a model input that counts as `size` tokens in a batch's budget."""
        features = self.feature_extractor(
            samples, sampling_rate=self.sampling_rate, return_tensors="np", **extractor_arguments
        )
        return Arrays({name: batch[0] for name, batch in features.items()}, size)

    def probe(self, number: int, text: str, other: str) -> Row:
        """Returns one second of a rising tone, as a WAV file."""
        seconds = np.arange(self.sampling_rate) / self.sampling_rate
        phase = 2 * np.pi * 110 * (1 + number % 7) * seconds * (1 + seconds)
        return (as_wav(0.3 * np.sin(phase), self.sampling_rate),)

    def forward(self, model: Any, inputs: dict[str, Tensor]) -> list[Tensor]:
        """Returns the predicted token ids of each model input, as floats of the shape (tokens, 1)."""
        if not self.is_whisper:
            best = model(**inputs).logits.max(dim=2, keepdim=True)
            # Adding zero times the logit makes the ids NaN if the model's weights are broken.
            return list(best.indices + 0 * best.values.float())
        arguments = dict(self.generate_arguments)
        is_long_form = inputs["input_features"].shape[2] > self.feature_extractor.nb_max_frames
        if is_long_form:
            arguments["return_timestamps"] = True
        with quiet_transformers():
            sequences = model.generate(**inputs, **arguments)
        return [ids[ids != model.generation_config.pad_token_id, None].float() for ids in sequences]

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        return [
            {"text": self._decode_transcript(prepared, ids.ravel().astype(int))}
            for prepared, ids in zip(inputs, values, strict=True)
        ]

    def _decode_transcript(self, prepared: Prepared, ids: np.ndarray) -> str:
        if not prepared.model_inputs:
            return ""
        if len(prepared.model_inputs) > 1:
            ids = _drop_overlapping_frames(ids, spans=prepared.context)
        # A CTC tokenizer needs its blanks, which are special tokens, to tell a doubled letter from a long one.
        return self.tokenizer.decode(ids.tolist(), skip_special_tokens=self.is_whisper).strip()


def _drop_overlapping_frames(ids: np.ndarray, spans: Sequence[tuple[int, int]]) -> np.ndarray:
    """Joins the frames of CTC windows, of which each keeps its half of what it shares with a neighbour.

    `ids` holds a token id for each frame of each window, and `spans` the range of samples in each window.
    """
    window_samples = np.array([stop - start for start, stop in spans])
    last_window = len(spans) - 1
    # All windows but the last have equally many frames.
    frames_per_window = round(len(ids) * window_samples[0] / window_samples.sum())
    frame = np.arange(len(ids))
    window = np.minimum(frame // frames_per_window, last_window)
    # Both of these are fractions of a window's length.
    position = frame % frames_per_window / frames_per_window
    half_overlap = OVERLAP_SECONDS / 2 / WINDOW_SECONDS
    is_past_left_overlap = (position >= half_overlap) | (window == 0)
    is_before_right_overlap = (position < 1 - half_overlap) | (window == last_window)
    return ids[is_past_left_overlap & is_before_right_overlap]


def _build_generate_arguments(parts: ModelParts, options: SpeechOptions) -> dict[str, Any]:
    """Returns the arguments for Whisper's `generate`. They are checked here, so that a typo fails on the driver."""
    import inspect

    from transformers import GenerationConfig
    from transformers.models.whisper.generation_whisper import WhisperGenerationMixin
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    arguments = dict(options.generation or {})
    known_names = {*GenerationConfig().to_dict(), *inspect.signature(WhisperGenerationMixin.generate).parameters}
    if unknown_names := arguments.keys() - known_names:
        name = unknown_names.pop()
        raise UsageError(f'"generation" has "{name}", which generate does not take.{did_you_mean(name, known_names)}')
    if not options.language:
        return arguments

    code = TO_LANGUAGE_CODE.get(options.language.lower(), options.language.lower())
    # Language tokens look like "<|fr|>". An English-only model has none, and its `generate` takes no language.
    language_tokens = parts.read_json("generation_config.json").get("lang_to_id") or ()
    model_codes = [token[2:-2] for token in language_tokens]
    if code not in (model_codes or ["en"]):
        raise UsageError(f'The model has no language "{options.language}". It has: {", ".join(model_codes) or "en"}.')
    return {"language": code, "task": "transcribe", **arguments} if model_codes else arguments
