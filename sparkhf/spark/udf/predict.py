"""A model as a pandas UDF."""

import functools
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from pyspark.errors import PySparkException
from pyspark.sql import Column, SparkSession
from pyspark.sql.functions import col, pandas_udf
from pyspark.sql.types import DataType

from sparkhf.engine.backends import BACKENDS
from sparkhf.engine.backends.likelihood import LikelihoodBackend
from sparkhf.engine.spec import ModelSpec
from sparkhf.engine.specify import build_spec, requested_backend
from sparkhf.engine.worker_metrics import WorkerMetrics
from sparkhf.errors import UsageError, first_line
from sparkhf.models import ResolvedModel, resolve_model
from sparkhf.models.in_memory import GENERATION_TASKS, builtin_task_for
from sparkhf.settings.model import ModelSettings, UdfSettings
from sparkhf.spark.cluster import compat
from sparkhf.spark.cluster.executors import on_executors
from sparkhf.spark.cluster.resources import gpu_share
from sparkhf.spark.cluster.session import spark_session
from sparkhf.spark.udf.arrow_limits import limit_arrow_batches
from sparkhf.spark.udf.broadcast import BroadcastModel, broadcast_model
from sparkhf.spark.udf.counting import METRICS_FIELD, ConnectAccumulator, metrics_accumulator
from sparkhf.spark.udf.worker import Predictor
from sparkhf.tasks.base import Task
from sparkhf.tasks.builtin.any_pipeline import AnyPipeline
from sparkhf.tasks.options import split_settings

COMMON_FIELDS = {"truncated": "boolean", "error": "string"}


def build_udf(**given: Any) -> Callable[..., Column]:
    """Returns the UDF for the settings that the user gave. `sparkhf.predict_udf` describes them."""
    return udf_and_task(given)[0]


def udf_and_task(options: dict[str, Any]) -> tuple[Callable[..., Column], Task]:
    settings, task_options = split_settings(UdfSettings, options)
    spark = spark_session()
    shipped = deploy_model(spark, settings, task_options)
    counter = metrics_accumulator(spark)
    shipped.check_on_executor(spark, counter)
    return shipped.udf(
        settings.deterministic, None if isinstance(counter, ConnectAccumulator) else counter
    ), shipped.task


@dataclass(frozen=True)
class DeployedModel:
    name: str
    task: Task
    defaults: Mapping[str, Any]
    result_type: str
    predictor: Predictor

    def check_on_executor(self, spark: SparkSession, worker_metrics: Any) -> None:
        """Only an executor can tell whether DeepSpeed or a GPU works. This spares the user a failed query's trace."""
        predictor = self.predictor

        def load(_: int) -> Any:
            try:
                return predictor.scorer().report(Counter()).as_json()
            except UsageError as error:
                return str(error)

        if (
            predictor.spec.backend in BACKENDS and BACKENDS[predictor.spec.backend].needs_trial_load
        ) or predictor.spec.device == "cuda":
            if isinstance(report := on_executors(spark, load)[0], str):
                raise UsageError(report)
            worker_metrics.add(WorkerMetrics.from_json(report))

    def for_likelihood(self) -> "DeployedModel":
        """Of a generating model. It takes the target as one more column."""
        spec = replace(self.predictor.spec, backend=LikelihoodBackend.name)
        fields = ("loss", "tokens", *COMMON_FIELDS)
        predictor = replace(self.predictor, spec=spec, fields=fields)
        return replace(
            self, predictor=predictor, result_type="struct<loss:double,tokens:long,truncated:boolean,error:string>"
        )

    def udf(self, deterministic: bool, worker_metrics: Any = None, extra_columns: int = 0) -> Callable[..., Column]:
        in_rows = isinstance(worker_metrics, ConnectAccumulator)
        predictor = replace(
            self.predictor, worker_metrics=None if in_rows else worker_metrics, extra_columns=extra_columns
        )
        predictor = replace(predictor, metrics_in_rows=in_rows)
        result_type = f"{self.result_type[:-1]},{METRICS_FIELD}:string>" if in_rows else self.result_type

        # Spark reads the kind of UDF from these annotations. With several columns, a batch is a tuple of Series.
        def predict(batches: Iterator[pd.Series]) -> Iterator[pd.DataFrame]:
            return predictor.predict(batches)

        udf = pandas_udf(predict, result_type)  # type: ignore[call-overload]
        udf = udf if deterministic and self.task.repeats else udf.asNondeterministic()

        # `wraps` carries over the attributes by which spark.udf.register knows a pandas UDF.
        @functools.wraps(udf)
        def checked(*columns: Column | str) -> Column:
            predictor.check(len(columns))
            if predictor.columns.by_name and not extra_columns:
                named = predictor.columns.ordered(columns)
                return udf(*(_as_text(col(one) if isinstance(one, str) else one) for one in named))
            return udf(*columns)

        return checked


def _as_text(column: Column) -> Column:
    return column.cast("string").cast("binary")


@dataclass(frozen=True)
class CheckedModel:
    """A model that is resolved and checked on the driver, and not yet sent anywhere."""

    resolved: ResolvedModel
    spec: ModelSpec
    task: Task
    fail_on_error: bool  # on a row that cannot be scored
    work_dir: Any = None

    @property
    def fields(self) -> dict[str, str]:
        return {**self.task.fields, **COMMON_FIELDS}

    @property
    def result_type(self) -> str:
        return f"struct<{','.join(f'{name}:{kind}' for name, kind in self.fields.items())}>"

    def deploy(self, spark: SparkSession, broadcast: BroadcastModel | None = None) -> DeployedModel:
        broadcast = broadcast or broadcast_model(spark, self.resolved, self.work_dir)
        columns = self.task.columns
        trained = self.task.trained_columns
        if columns.medium != "text":
            limit_arrow_batches(spark)
        predictor = Predictor(
            self.spec, broadcast, tuple(self.fields), columns, trained, self.fail_on_error, gpu_share(spark)
        )
        return DeployedModel(self.resolved.name, self.task, self.resolved.defaults, self.result_type, predictor)


@contextmanager
def open_model(settings: ModelSettings, task_options: Mapping[str, Any]) -> Iterator[CheckedModel]:
    if "schema" in task_options:
        task_options = {**task_options, "schema": _as_json(task_options["schema"])}
    is_object = settings.task is None and not isinstance(settings.model, str)
    if is_object and (
        "arguments" in task_options
        or ("schema" in task_options and builtin_task_for(settings.model) not in GENERATION_TASKS)
    ):
        settings = settings.model_copy(update={"task": AnyPipeline.name})
    requested_backend(settings)  # This refuses settings that do not suit the backend before any file is fetched.
    with resolve_model(settings) as resolved:
        yield CheckedModel(
            resolved, *build_spec(resolved, settings, task_options), settings.on_error == "fail", settings.work_dir
        )


def _as_json(schema: Any) -> str:
    """A Spark type, from itself or from DDL, in the form that code without Spark can read; or a JSON Schema."""
    try:
        if isinstance(schema, dict) or str(schema).lstrip().startswith("{"):
            return json.dumps(schema if isinstance(schema, dict) else json.loads(schema))
        return (schema if isinstance(schema, DataType) else compat.parse_ddl(str(schema))).json()
    except (PySparkException, ValueError) as error:
        raise UsageError(
            f'"schema" is no JSON Schema and no Spark type, such as "label string, score float": {first_line(error)}'
        ) from None


def deploy_model(spark: SparkSession, settings: ModelSettings, task_options: Mapping[str, Any]) -> DeployedModel:
    with open_model(settings, task_options) as model:
        return model.deploy(spark)
