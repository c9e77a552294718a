"""The loader module of MLflow's pyfunc flavor, for models that sparkhf trained for any task but text classification.

Registered models name this module in their MLmodel file, so it must keep its path.
"""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from sparkhf.engine.scorer import Cells, Scorer
from sparkhf.engine.spec import ModelSpec
from sparkhf.models.resolved import fingerprint_folder
from sparkhf.tasks import task_of
from sparkhf.tasks.base import Columns, Result
from sparkhf.tasks.inputs.template import TEMPLATE_ENTRY
from sparkhf.tasks.parts import ModelParts


class Pyfunc:
    """Serves the model in a folder on the CPU and without Spark, with the default options of its task."""

    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        parts = ModelParts(folder, trust_remote_code)
        task_class = task_of(parts)
        spec = ModelSpec(
            fingerprint_folder(folder), task_class.name, options={}, max_length=0, trust_remote_code=trust_remote_code
        )
        self.scorer = Scorer(folder, spec)
        template = getattr(parts.config, TEMPLATE_ENTRY, None)
        self.columns = task_class.columns.with_template(template) if template else task_class.columns

    def predict(self, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        """Returns a row of results for each row of `model_input`, with a column for each field of the result.

        Arrays and maps are given as JSON text. `params` is part of MLflow's interface, and is ignored.
        """
        return score_frame(model_input, self.columns, self.scorer.score, self.scorer.task.fields)


def score_frame(
    model_input: pd.DataFrame, columns: Columns, score: Callable[[list[Cells]], list[Result]], fields: Iterable[str]
) -> pd.DataFrame:
    """Returns what `score` gives for the rows, with a column for each of the `fields`, "truncated" and "error"."""
    template = columns.template
    if template:
        model_input = model_input[list(columns.usual[0])]
    rows = [tuple(map(_to_cell, row)) for row in model_input.itertuples(index=False)]
    results = score(list(map(template.fill, rows)) if template else rows)
    flat_results = [{name: _to_scalar(value) for name, value in result.items()} for result in results]
    return pd.DataFrame(flat_results, columns=[*fields, "truncated", "error"])


def _to_cell(value: Any) -> Any:
    """Returns a value from pandas as the scorer takes it: None if it is missing, and bytes for a bytearray."""
    if pd.isna(value):
        return None
    return bytes(value) if isinstance(value, bytearray) else value


def _to_scalar(value: Any) -> Any:
    """Returns a list or a dict as JSON text, and any other value as it is."""
    return json.dumps(value) if isinstance(value, list | dict) else value


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> Pyfunc:
    """Returns the model at `path`. `mlflow.pyfunc.load_model` calls this function by its name.

    `model_config` has "trust_remote_code" as it was in training, unless the caller of `load_model` has changed it.
    """
    return Pyfunc(Path(path), trust_remote_code=(model_config or {}).get("trust_remote_code") is True)
