"""What `mlflow.pyfunc.load_model` opens for a model that sparkhf trained for entities, answers or pictures."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from sparkhf.engine.scorer import Scorer
from sparkhf.engine.spec import ModelSpec
from sparkhf.models.resolved import fingerprint_folder
from sparkhf.tasks import task_of
from sparkhf.tasks.parts import ModelParts


class Pyfunc:
    def __init__(self, folder: Path) -> None:
        kind = task_of(ModelParts(folder, trust_remote_code=False))
        self.scorer = Scorer(folder, ModelSpec(fingerprint_folder(folder), kind.name, {}, max_length=0))

    def predict(self, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        """The result's fields, with arrays and maps as JSON."""
        rows = [tuple(None if pd.isna(cell) else cell for cell in row) for row in model_input.itertuples(index=False)]
        results = self.scorer.score([tuple(bytes(c) if isinstance(c, bytearray) else c for c in row) for row in rows])
        flat = [
            {name: json.dumps(v) if isinstance(v, list | dict) else v for name, v in one.items()} for one in results
        ]
        return pd.DataFrame(flat, columns=[*self.scorer.task.fields, "truncated", "error"])


def _load_pyfunc(path: str) -> Pyfunc:
    return Pyfunc(Path(path))
