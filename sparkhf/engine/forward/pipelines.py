"""Runs a user's transformers pipeline object unchanged, when no task of sparkhf stands for it."""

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
    """Calls a pickled pipeline once for each row. It takes the place of the `BatchRunner` that other tasks have.

    Attributes:
        arguments: The keyword arguments for every call of the pipeline.
        takes_single_input: Whether a row's cells must be passed as one tuple, and not as separate arguments.
    """

    def __init__(self, model: LocalModel) -> None:
        from transformers import Pipeline

        # This import is late because the package `models` has dependencies that the engine does not need.
        from sparkhf.models.pickled_pipeline import unpickle_pipeline

        self.pipeline = unpickle_pipeline(model.parts.folder)
        self.arguments = model.spec.options.get("arguments", {})
        self.pipeline.device = model.device.torch_device
        self.pipeline.model.to(model.device.torch_device)
        # The `__call__` of the base class drops every positional argument but the first.
        self.takes_single_input = type(self.pipeline).__call__ is Pipeline.__call__

    def start(self, model_inputs: Sequence[PipelineCall]) -> Fetch:
        """Runs the pipeline on each model input, and returns a function that gives their outputs.

        Each output is an object array with a single element: what the pipeline returned, or a RowError.
        """
        outputs = np.empty((len(model_inputs), 1), object)
        with quiet_transformers():
            for index, model_input in enumerate(model_inputs):
                outputs[index, 0] = self._call_pipeline(model_input.arguments)
        return lambda: list(outputs)

    def _call_pipeline(self, cells: list[Any]) -> Any:
        """Returns the pipeline's result for a row, or a RowError if the row is at fault. Other errors are raised."""
        from transformers.pipelines.base import PipelineException

        inputs = [tuple(cells)] if self.takes_single_input and len(cells) > 1 else cells
        try:
            return self.pipeline(*inputs, **self.arguments)
        except (ValueError, LookupError, AssertionError, RuntimeError, PipelineException) as error:
            failed_functions = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
            if "preprocess" in failed_functions and not isinstance(error, RuntimeError):
                # The error's message is left out, because it may quote the row.
                return RowError(f"The pipeline's preprocess refused the row with {type(error).__name__}.")
            if PIPELINE_FORWARD_METHOD in failed_functions and self._is_too_long(cells):
                return RowError("The text has more tokens than the model reads, and the pipeline does not cut it.")
            raise

    def _is_too_long(self, cells: list[Any]) -> bool:
        """Returns whether the row's text, or pair of texts, has more tokens than the model or its tokenizer allows."""
        texts = [cell for cell in cells if isinstance(cell, str)]
        tokenizer = self.pipeline.tokenizer
        if not texts or tokenizer is None:
            return False
        positions = getattr(self.pipeline.model.config, "max_position_embeddings", None) or tokenizer.model_max_length
        token_count = len(tokenizer(*texts[:2])["input_ids"])
        return token_count > min(positions, tokenizer.model_max_length)
