"""Runs a pipeline object as it is."""

import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np

from sparkhf.compat import PIPELINE_FORWARD_METHOD, quiet_transformers
from sparkhf.engine.model import LocalModel
from sparkhf.engine.runner import Fetch
from sparkhf.errors import RowError
from sparkhf.tasks.builtin.any_pipeline import PipelineCall


class PipelineRunner:
    def __init__(self, model: LocalModel) -> None:
        from transformers import Pipeline

        from sparkhf.models.pickled_pipeline import unpickle_pipeline  # whose package needs more than the engine does

        self.pipeline = unpickle_pipeline(model.parts.folder)
        self.arguments = model.spec.options.get("arguments", {})
        self.pipeline.device = model.device.torch_device
        self.pipeline.model.to(model.device.torch_device)
        # The base class would drop every argument but the first.
        self.takes_one = type(self.pipeline).__call__ is Pipeline.__call__

    def start(self, model_inputs: Sequence[PipelineCall]) -> Fetch:
        """A piece's one line is what the pipeline returned, or a RowError."""
        outputs = np.empty((len(model_inputs), 1), object)
        with quiet_transformers():
            for place, model_input in enumerate(model_inputs):
                outputs[place, 0] = self._call(model_input.arguments)
        return lambda: list(outputs)

    def _call(self, cells: list[Any]) -> Any:
        from transformers.pipelines.base import PipelineException

        try:
            return self.pipeline(*([tuple(cells)] if self.takes_one and len(cells) > 1 else cells), **self.arguments)
        except (ValueError, LookupError, AssertionError, RuntimeError, PipelineException) as error:
            steps = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
            # Without its message, which may quote the row.
            if "preprocess" in steps and not isinstance(error, RuntimeError):
                return RowError(f"The pipeline's preprocess refused the row with {type(error).__name__}.")
            if PIPELINE_FORWARD_METHOD in steps and self._is_too_long(cells):
                return RowError("The text has more tokens than the model reads, and the pipeline does not cut it.")
            raise

    def _is_too_long(self, cells: list[Any]) -> bool:
        texts = [cell for cell in cells if isinstance(cell, str)]
        tokenizer = self.pipeline.tokenizer
        if not texts or tokenizer is None:
            return False
        positions = getattr(self.pipeline.model.config, "max_position_embeddings", None) or tokenizer.model_max_length
        return len(tokenizer(*texts[:2])["input_ids"]) > min(positions, tokenizer.model_max_length)
