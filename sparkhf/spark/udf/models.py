"""A model on the driver, from when it is checked until its UDF is made.

A CheckedModel's `deploy` sends the files to the executors, and gives a DeployedModel, whose `udf` makes the UDF.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import pandas as pd
from pyspark.sql import Column, SparkSession
from pyspark.sql.functions import col, pandas_udf

from sparkhf.engine.backends import BACKENDS
from sparkhf.engine.backends.likelihood import LikelihoodBackend
from sparkhf.engine.cascade.record import CASCADE_FIELDS
from sparkhf.engine.spec import ModelSpec
from sparkhf.engine.worker_metrics import WorkerMetrics
from sparkhf.errors import UsageError
from sparkhf.log import log_warnings
from sparkhf.models import ResolvedModel
from sparkhf.spark.cluster.executors import run_on_executors
from sparkhf.spark.cluster.resources import gpu_share, node_cores
from sparkhf.spark.udf.arrow_limits import limit_arrow_batches
from sparkhf.spark.udf.broadcast import BroadcastModel, broadcast_model
from sparkhf.spark.udf.metrics import METRICS_FIELD, ConnectAccumulator
from sparkhf.spark.udf.struct_types import struct_type
from sparkhf.spark.udf.worker import Predictor
from sparkhf.tasks.base import Task
from sparkhf.tasks.remote.base import RemoteTask

# Every result has these fields after those of its task. The values are Spark SQL types.
COMMON_FIELDS = {"truncated": "boolean", "error": "string"}

Checked = TypeVar("Checked", bound="CheckedModel")


@dataclass(frozen=True)
class DeployedModel:
    """A model whose files the executors can get, so that UDFs can be made for it.

    Attributes:
        name: The model's name, for messages.
        task: The task that the model performs, as the driver built it.
        defaults: The default settings that came with the model.
        result_type: The Spark SQL type of a result, as "struct<...>".
        predictor: The object that is pickled for the Python workers, and runs the model there.
        warnings: The warnings about the model that were logged when it was opened.
    """

    name: str
    task: Task
    defaults: Mapping[str, Any]
    result_type: str
    predictor: Predictor
    warnings: Sequence[str] = ()

    @property
    def is_remote(self) -> bool:
        """Whether a server runs the model or, in a cascade, the teacher."""
        return isinstance(self.task, RemoteTask)

    def check_on_executor(self, spark: SparkSession, worker_metrics: Any) -> None:
        """Has an executor look for the GPU or try the backend that the model must have. Raises UsageError if it fails.

        Only an executor can tell whether those work, and this check spares the user the stack trace of a failed query.
        What that executor reports is added to the accumulator `worker_metrics`.
        """
        predictor = self.predictor
        backend = BACKENDS.get(predictor.spec.backend)
        needs_trial_load = backend is not None and backend.needs_trial_load
        if not (predictor.spec.device == "cuda" or needs_trial_load):
            return

        def try_to_load(_: int) -> Any:
            """Returns the worker's metrics as JSON, or the message of the UsageError."""
            try:
                return predictor.try_out(loads_model=needs_trial_load).as_json()
            except UsageError as error:
                return str(error)

        outcome = run_on_executors(spark, try_to_load)[0]
        if isinstance(outcome, str):
            raise UsageError(outcome)
        worker_metrics.add(WorkerMetrics.from_json(outcome))

    def with_options(self, **changes: Any) -> "DeployedModel":
        """Returns this model with other task options, which must change nothing that the driver has read off `task`.

        An option that is set to None is left out.
        """
        return replace(self, predictor=self.predictor.with_options(changes))

    def for_likelihood(self) -> "DeployedModel":
        """Returns this generative model, set to give the loss of a target text. The target is an extra, last column."""
        spec = replace(self.predictor.spec, backend=LikelihoodBackend.name)
        predictor = replace(self.predictor, spec=spec, result_fields=("loss", "tokens", *COMMON_FIELDS))
        result_type = "struct<loss:double,tokens:long,truncated:boolean,error:string>"
        return replace(self, predictor=predictor, result_type=result_type)

    def udf(
        self, deterministic: bool, worker_metrics: Any = None, extra_columns: int = 0, warns_of_columns: bool = False
    ) -> Callable[..., Column]:
        """Returns the pandas UDF that runs the model. When it is called, it checks the number of its columns.

        Args:
            deterministic: Whether Spark's optimizer may repeat or move calls. It never may if the task can give
                different results for equal inputs.
            worker_metrics: An accumulator from `metrics_accumulator`, or None if the metrics are not needed.
            extra_columns: How many columns sparkhf passes after the user's.
            warns_of_columns: Whether a call logs the task's warnings about its columns. A job logs those itself.
        """
        metrics_in_rows = isinstance(worker_metrics, ConnectAccumulator)
        predictor = replace(
            self.predictor,
            accumulator=None if metrics_in_rows else worker_metrics,
            metrics_in_rows=metrics_in_rows,
            extra_columns=extra_columns,
        )
        result_type = self.result_type
        if metrics_in_rows:
            result_type = f"{result_type.removesuffix('>')},{METRICS_FIELD}:string>"

        # Spark infers the UDF's type from these annotations. With several columns, a batch is a tuple of Series.
        def predict(batches: Iterator[pd.Series]) -> Iterator[pd.DataFrame]:
            return predictor.predict(batches)

        udf = pandas_udf(predict, result_type)  # type: ignore[call-overload]
        if not (deterministic and self.task.repeats):
            udf = udf.asNondeterministic()

        # `wraps` carries over the attributes by which spark.udf.register knows a pandas UDF.
        @functools.wraps(udf)
        def check_and_call(*columns: Column | str) -> Column:
            if predictor.columns.by_name and not extra_columns:
                template_columns = predictor.columns.ordered(predictor.columns.completed(columns))
                predictor.check_column_count(len(template_columns))
                return udf(*map(_to_text_bytes, template_columns))
            predictor.check_column_count(len(columns))
            if warns_of_columns:
                log_warnings(self.task.column_warnings(len(columns)))
            return udf(*columns)

        return check_and_call


def _to_text_bytes(column: Column | str) -> Column:
    """Returns a column of any type as the bytes of its text, which is how a prompt template takes its values."""
    if isinstance(column, str):
        column = col(column)
    return column.cast("string").cast("binary")


@dataclass(frozen=True)
class Cascade:
    """What makes a model the teacher of a cascade: its student, and the agreement that the two are proven to have."""

    student: "CheckedModel"
    agreement: float


@dataclass(frozen=True)
class CheckedModel:
    """A model that is resolved and checked on the driver, and not yet sent anywhere.

    Attributes:
        resolved: The model's files on the driver.
        spec: What a worker needs, besides the files, to load and run the model.
        task: The task that the model performs.
        fail_on_error: Whether a row that cannot be scored fails the query, instead of getting an "error" field.
        work_dir: The setting "work_dir", through which the files can be sent on Spark Connect.
        warnings: The warnings about the model that were logged when it was opened.
        cascade: The student, if the model is a cascade. The other attributes then describe its teacher.
    """

    resolved: ResolvedModel
    spec: ModelSpec
    task: Task
    fail_on_error: bool
    work_dir: Any = None
    warnings: Sequence[str] = ()
    cascade: Cascade | None = None

    @property
    def is_remote(self) -> bool:
        """Whether a server runs the model or, in a cascade, the teacher."""
        return isinstance(self.task, RemoteTask)

    def without_student(self: Checked) -> Checked:
        """Returns the teacher of a cascade."""
        return replace(self, spec=replace(self.spec, student=None), cascade=None)

    @property
    def fields(self) -> dict[str, str]:
        """The Spark SQL type of each field of a result, by name."""
        return {**self.task.fields, **(CASCADE_FIELDS if self.cascade else {}), **COMMON_FIELDS}

    @property
    def result_type(self) -> str:
        """The Spark SQL type of a result, as "struct<...>"."""
        return struct_type(self.fields)

    def deploy(self, spark: SparkSession, broadcast: BroadcastModel | None = None) -> DeployedModel:
        """Makes the model ready for UDFs. Its files are sent to the executors, unless `broadcast` has them already."""
        broadcast = broadcast or broadcast_model(spark, self.resolved, self.work_dir)
        if self.task.columns.medium != "text":
            limit_arrow_batches(spark)
        predictor = Predictor(
            spec=self.spec,
            broadcast=broadcast,
            result_fields=tuple(self.fields),
            columns=self.task.columns.filled,
            trained_columns=self.task.trained_columns,
            fail_on_error=self.fail_on_error,
            gpu_share=gpu_share(spark),
            node_cores=node_cores(spark),
            student=self.cascade.student.deploy(spark).predictor if self.cascade else None,
        )
        return DeployedModel(
            name=self.resolved.name,
            task=self.task,
            defaults=self.resolved.defaults,
            result_type=self.result_type,
            predictor=predictor,
            warnings=self.warnings,
        )
