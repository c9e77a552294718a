"""The backend that runs Whisper on a CPU with sparkhf's own encoder and decoder, inside transformers' `generate`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sparkhf.compat import quiet_transformers
from sparkhf.engine.backends.base import PlannedBackend, Runner
from sparkhf.engine.model import LocalModel
from sparkhf.engine.plan import BackendChoice
from sparkhf.tasks.builtin.speech_recognition import SpeechRecognition

if TYPE_CHECKING:
    from torch import Tensor

    from sparkhf.engine.forward.linear import LinearFactory

# The check compares this many decode steps. On a calibration row, Whisper might otherwise make up hundreds of tokens.
CHECKED_STEPS = 4
# How far a logit may be from the plain model's, relative to the largest of those.
TOLERANCE = 1e-4


class WhisperBackend(PlannedBackend):
    """Gives the transcripts of transformers' Whisper in fp32, with less work."""

    name = "whisper"
    title = "sparkhf's own pass for Whisper"
    # Its outputs are token ids, which hide small errors, so `why_results_differ` compares logits instead.
    is_checked = False

    def accelerates(self, model: LocalModel, current: PlannedBackend, precision: str) -> bool:
        is_whisper = isinstance(model.task, SpeechRecognition) and model.task.is_whisper
        # A model that brings its own code may have other layers, or another `generate`.
        is_stock = is_whisper and type(model.plain).__module__.startswith("transformers.")
        return is_stock and precision == "fp32" and model.device.gpu is None

    def why_results_differ(self, model: LocalModel, model_inputs: Sequence[Any], reference: Any) -> str | None:
        """Compares the logits of the first steps, which also depend on the detected language and the chosen tokens."""
        assert isinstance(model.task, SpeechRecognition)
        features = np.stack([model_input.inputs["input_features"] for model_input in model_inputs])
        arguments = model.task.generate_arguments
        expected = _record_logits(model.plain, features, arguments)
        actual = _record_logits(_accelerate(model), features, arguments)
        if actual.shape != expected.shape:
            return "it writes other text than the plain model"
        tolerance = TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=1)
        is_close = np.allclose(actual, expected, rtol=0, atol=tolerance)
        return None if is_close else "its logits differ from the plain model's"

    def open(self, model: LocalModel, choice: BackendChoice, make_linear: LinearFactory | None = None) -> Runner:
        from sparkhf.engine.backends import opening
        from sparkhf.engine.forward.arrays import ArrayModel
        from sparkhf.engine.generation.whisper_batches import WhisperRunner

        assert isinstance(model.task, SpeechRecognition)
        whisper = _accelerate(model)
        if whisper.has_own_loop:
            return WhisperRunner(whisper, model.task)
        # transformers' loop keeps the cross-attention's keys and values, so its batches stay small.
        return opening.batch_runner(model, choice, ArrayModel(whisper, model.task))


def _accelerate(model: LocalModel) -> Any:
    """Returns an `AcceleratedWhisper` that shares its weights with the plain model."""
    from sparkhf.engine.forward.linear import TorchLinears
    from sparkhf.engine.forward.padded import replace_linears
    from sparkhf.engine.generation.whisper import AcceleratedWhisper, is_plain_greedy

    assert isinstance(model.task, SpeechRecognition)
    model_copy = replace_linears(model.plain, TorchLinears("fp32", {}))
    return AcceleratedWhisper(model_copy, is_plain_greedy(model.plain, model.task.generate_arguments))


def _record_logits(whisper: Any, features: np.ndarray, arguments: Mapping[str, Any]) -> np.ndarray:
    """Generates a few tokens for each clip, and returns the logits of all steps: [steps * sequences, vocabulary]."""
    import torch
    from transformers import LogitsProcessorList

    steps: list[np.ndarray] = []

    def record(input_ids: Tensor, scores: Tensor) -> Tensor:
        # What follows the end of a sequence is never used, and is not computed by all decoding loops.
        is_running = input_ids[:, -1] != whisper.generation_config.pad_token_id
        steps.append(scores[is_running].numpy())
        return scores

    limits = {
        "max_new_tokens": CHECKED_STEPS,
        "min_new_tokens": None,
        "logits_processor": LogitsProcessorList([record]),
    }
    # Both models must draw the same samples, if the settings ask for any.
    with torch.inference_mode(), torch.random.fork_rng(devices=[]), quiet_transformers():
        torch.default_generator.manual_seed(0)
        whisper.generate(input_features=torch.from_numpy(features), **{**arguments, **limits})
    return np.concatenate(steps)
