"""The loader module of MLflow's pyfunc flavor for a cascade, which serves it on the CPU and without Spark.

Registered models name this module in their MLmodel file, so it must keep its path.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from sparkhf.engine.cascade.record import CASCADE_FIELDS, CascadeRecord
from sparkhf.engine.cascade.scorer import CascadeScorer
from sparkhf.engine.pyfunc import score_frame
from sparkhf.engine.remote.limits import Limiter, Limits
from sparkhf.engine.remote.login import find_endpoint
from sparkhf.engine.remote.scorer import RemoteScorer
from sparkhf.engine.remote.specify import build_remote_spec, describe_endpoint_model
from sparkhf.engine.scorer import Cells, Scorer
from sparkhf.engine.specify import build_spec
from sparkhf.errors import UsageError
from sparkhf.models import resolve_model
from sparkhf.models.cascade_files import STUDENT_FOLDER
from sparkhf.settings.distilling import settings_of_student, settings_of_teacher
from sparkhf.tasks.base import Result, Task
from sparkhf.tasks.remote.base import RemoteTask


class CascadePyfunc:
    """Serves the cascade in a folder. An endpoint's key comes from the environment."""

    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        record = CascadeRecord.read(folder)
        if record.needs_server_command or "server" in record.settings:
            raise UsageError("The cascade's teacher runs in a server on each node. Score with it on Spark.")
        values = record.settings_to_run(folder, {"trust_remote_code": trust_remote_code})
        # The models' files last as long as this object.
        self._files = ExitStack()
        student_settings = settings_of_student(folder / STUDENT_FOLDER, values)
        student = self._files.enter_context(resolve_model(student_settings))
        self.student = Scorer(student.folder, build_spec(student, student_settings, {})[0])
        self.settings = settings_of_teacher(values)
        self.task: Task
        if self.settings.endpoint:
            self.teacher = describe_endpoint_model(self.settings)
            self.spec, self.task = build_remote_spec(self.teacher, self.settings, record.options)
        else:
            self.teacher = self._files.enter_context(resolve_model(self.settings))
            self.spec, self.task = build_spec(self.teacher, self.settings, record.options)

    def predict(self, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        """Returns a row of results for each row of `model_input`. `params` is part of MLflow's interface."""
        return score_frame(model_input, self.task.columns, self._score, [*self.task.fields, *CASCADE_FIELDS])

    def _score(self, rows: Sequence[Cells]) -> list[Result]:
        scorer = CascadeScorer(self.student, self._load_teacher, self.spec.options, self.settings.is_remote)
        return [result for results in scorer.stream([rows], Counter()) for result in results]

    def _load_teacher(self) -> Scorer | RemoteScorer:
        if not isinstance(self.task, RemoteTask):
            return self._local_teacher
        threads = int(self._limiter.limits.concurrency)
        endpoint = find_endpoint(self.settings)
        return RemoteScorer(self.task, endpoint, self._limiter, "endpoint", threads, self.settings.request_timeout)

    @cached_property
    def _local_teacher(self) -> Scorer:
        return Scorer(self.teacher.folder, self.spec)

    @cached_property
    def _limiter(self) -> Limiter:
        return Limiter(Limits.of_settings(self.settings))


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> CascadePyfunc:
    """Returns the cascade at `path`. `mlflow.pyfunc.load_model` calls this function by its name."""
    return CascadePyfunc(Path(path), trust_remote_code=(model_config or {}).get("trust_remote_code") is True)
