"""The body of the pandas UDF for a model in a server. Only a cascade's student makes its worker import torch."""

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from pyspark import TaskContext

from sparkhf.engine.remote.connection import Endpoint, Target
from sparkhf.engine.remote.limit_sharing import SharedLimits
from sparkhf.engine.remote.node_server import NodeServer
from sparkhf.engine.remote.scorer import NOT_SENT, RemoteScorer
from sparkhf.engine.remote.server_commands import ServerCommand
from sparkhf.engine.spec import ModelSpec
from sparkhf.spark.cluster.resources import task_gpus
from sparkhf.spark.udf.worker import Predictor
from sparkhf.tasks.base import Result
from sparkhf.tasks.remote.base import RemoteTask


@dataclass(frozen=True, kw_only=True)
class RemotePredictor(Predictor):
    """Sends a Spark task's rows to a server. `RemoteScorer` describes `timeout`, `seconds` and `keeps_results`.

    Attributes:
        task: The task, as the driver built it.
        server: The endpoint, or how to start the node's server.
        application: What tells this Spark application from others on the node.
        limits: How the task keeps within the job's limits.
    """

    task: RemoteTask
    server: Endpoint | ServerCommand
    application: str
    limits: SharedLimits
    timeout: float
    seconds: float = math.inf
    keeps_results: bool = False
    is_remote: ClassVar[bool] = True

    def load_scorer(self, partner: ModelSpec | None = None) -> RemoteScorer:  # type: ignore[override]
        """Returns a new scorer for the running task. It holds no weights, so a worker keeps none."""
        context = TaskContext.get()
        threads = self.limits.limits.concurrency
        target: Target
        if isinstance(self.server, Endpoint):
            target = self.server
        else:
            if threads == math.inf:
                threads = self.server.requests_per_task(task_gpus())
            # A worker's parent is PySpark's daemon or the executor, and either ends with the application.
            identity = f"{self.application}-{self.spec.files}"
            target = NodeServer(self.server, self.broadcast.fetch_to_node, identity, task_gpus(), os.getppid())
        permits, warnings = self.limits.open(context.partitionId() if context else 0)
        return RemoteScorer(
            self.task,
            target,
            permits,
            backend=self.spec.backend,
            threads=int(threads),
            timeout=self.timeout,
            seconds=self.seconds,
            keeps_results=self.keeps_results,
            fail_on_error=self.fail_on_error,
            warnings=warnings,
        )

    def with_options(self, changes: Mapping[str, Any]) -> "RemotePredictor":
        spec = super().with_options(changes).spec
        task_class = type(self.task)
        return replace(self, spec=spec, task=task_class(task_class.Options(**spec.options)))

    def count(self, results: Sequence[Result], counts: Counter[str]) -> None:
        """Counts the rows that were "not_sent" apart. The scorer counts tokens, and fails on an error if it should."""
        errors = [result["error"] for result in results if "error" in result]
        not_sent = errors.count(NOT_SENT)
        counts.update(rows=len(results) - not_sent, errors=len(errors) - not_sent, not_sent=not_sent)
