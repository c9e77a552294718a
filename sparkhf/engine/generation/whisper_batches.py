"""Batches recordings for sparkhf's greedy Whisper decoder, long ones of unequal length too.

A decode step reads all of the decoder's weights, however few sequences it has, so a batch of one is bound by memory.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from sparkhf.engine.forward.arrays import ArrayModel
from sparkhf.engine.runner import BatchRunner, Fetch, Reduce
from sparkhf.tasks.base import Arrays
from sparkhf.tasks.builtin.speech_recognition import FRAMES_PER_SECOND, WHISPER_CLIP_TOKENS, SpeechRecognition

# This is about 32 short clips, or 20 recordings of a minute, or 4 of ten minutes.
TOKEN_BUDGET = 3200


class WhisperRunner(BatchRunner):
    """Runs an `AcceleratedWhisper` that has its own decoding loop, and so needs little memory for each recording."""

    def __init__(self, whisper: Any, task: SpeechRecognition) -> None:
        self.clip_frames = task.feature_extractor.nb_max_frames
        super().__init__(task, _LongAudioPadding(ArrayModel(whisper, task), self.clip_frames), TOKEN_BUDGET)

    def start(self, model_inputs: Sequence[Any], reduce: Reduce | None = None) -> Fetch:
        return super().start([self._size_as_clip(model_input) for model_input in model_inputs], reduce)

    def _size_as_clip(self, model_input: Arrays) -> Arrays:
        """Sizes a long recording as a clip is sized, and not by its frames, since one segment is decoded at a time."""
        if _count_frames(model_input) <= self.clip_frames:
            return model_input
        return replace(model_input, size=WHISPER_CLIP_TOKENS + model_input.size // FRAMES_PER_SECOND)


class _LongAudioPadding:
    """A forward pass that pads a batch's long recordings to one shape, so that `ArrayModel` runs them together."""

    pads = True
    ragged = True

    def __init__(self, array_model: ArrayModel, clip_frames: int) -> None:
        self.array_model = array_model
        self.clip_frames = clip_frames

    def run(self, batch: Sequence[Arrays]) -> list[Tensor]:
        longest = max(map(_count_frames, batch))
        return self.array_model.run([self._pad(model_input, longest) for model_input in batch])

    def _pad(self, model_input: Arrays, padded_frames: int) -> Arrays:
        """Pads a long recording, with a mask that tells `generate` where it ends. A clip stays as it is."""
        frames = _count_frames(model_input)
        if frames <= self.clip_frames:
            return model_input
        features = np.pad(model_input.inputs["input_features"], [(0, 0), (0, padded_frames - frames)])
        mask = (np.arange(padded_frames) < frames).astype(np.int32)
        return replace(model_input, inputs={"input_features": features, "attention_mask": mask})


def _count_frames(model_input: Arrays) -> int:
    return model_input.inputs["input_features"].shape[1]
