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

from sparkhf.engine.spec import Spec
from sparkhf.engine.specify import specify
from sparkhf.engine.worker_metrics import Tally
from sparkhf.errors import UsageError, first_line
from sparkhf.models import Bundle, resolve
from sparkhf.models.in_memory import GENERATING, own_task
from sparkhf.settings.model import ModelSettings, UdfSettings
from sparkhf.spark.cluster import compat
from sparkhf.spark.cluster.executors import on_executors
from sparkhf.spark.cluster.resources import gpu_share
from sparkhf.spark.cluster.session import spark_session
from sparkhf.spark.udf.arrow_limits import bound_arrow_batches
from sparkhf.spark.udf.broadcast import Shipment, ship
from sparkhf.spark.udf.counting import FIELD, RowCounter, tally_counter
from sparkhf.spark.udf.worker import Predictor
from sparkhf.tasks.base import Task
from sparkhf.tasks.builtin.any_pipeline import AnyPipeline
from sparkhf.tasks.options import split_settings

COMMON_FIELDS = {"truncated": "boolean", "error": "string"}


def predict_udf(model: Any, task: str | None = None, **options: Any) -> Callable[..., Column]:
    """An iterator pandas UDF that runs `model`, a hub id, folder, MLflow URI or pipeline, on text, images or audio.

    Call it with column names or Columns, or register it for SQL. It gives a struct that ends in `truncated` and
    `error`. The options are those of `sparkhf infer --help` that concern the model, and `deterministic`.
    """
    return udf_and_task({"model": model, "task": task, **options})[0]


def udf_and_task(options: dict[str, Any]) -> tuple[Callable[..., Column], Task]:
    settings, task_options = split_settings(UdfSettings, options)
    spark = spark_session()
    shipped, counter = ship_model(spark, settings, task_options), tally_counter(spark)
    shipped.try_out(spark, counter)
    return shipped.udf(settings.deterministic, None if isinstance(counter, RowCounter) else counter), shipped.task


@dataclass(frozen=True)
class ShippedModel:
    name: str
    task: Task
    defaults: Mapping[str, Any]
    result_type: str
    predictor: Predictor

    def try_out(self, spark: SparkSession, tally: Any) -> None:
        """Only an executor can tell whether DeepSpeed or a GPU works. This spares the user a failed query's trace."""
        predictor = self.predictor

        def load(_: int) -> Any:
            try:
                return predictor.scorer().report(Counter()).as_json()
            except UsageError as error:
                return str(error)

        if predictor.spec.backend == "deepspeed" or predictor.spec.device == "cuda":
            if isinstance(report := on_executors(spark, load)[0], str):
                raise UsageError(report)
            tally.add(Tally.from_json(report))

    def for_likelihood(self) -> "ShippedModel":
        """Of a generating model. It takes the target as one more column."""
        spec, fields = replace(self.predictor.spec, likelihood=True), ("loss", "tokens", *COMMON_FIELDS)
        predictor = replace(self.predictor, spec=spec, fields=fields)
        return replace(
            self, predictor=predictor, result_type="struct<loss:double,tokens:long,truncated:boolean,error:string>"
        )

    def udf(self, deterministic: bool, tally: Any = None, own_columns: int = 0) -> Callable[..., Column]:
        in_rows = isinstance(tally, RowCounter)
        predictor = replace(self.predictor, tally=None if in_rows else tally, own_columns=own_columns)
        predictor = replace(predictor, tallies_in_rows=in_rows)
        result_type = f"{self.result_type[:-1]},{FIELD}:string>" if in_rows else self.result_type

        # Spark reads the kind of UDF from these annotations. With several columns, a batch is a tuple of Series.
        def predict(batches: Iterator[pd.Series]) -> Iterator[pd.DataFrame]:
            return predictor.predict(batches)

        udf = pandas_udf(predict, result_type)  # type: ignore[call-overload]
        udf = udf if deterministic and self.task.repeats else udf.asNondeterministic()

        # `wraps` carries over the attributes by which spark.udf.register knows a pandas UDF.
        @functools.wraps(udf)
        def checked(*columns: Column | str) -> Column:
            predictor.check(len(columns))
            if predictor.columns.by_name and not own_columns:
                named = predictor.columns.ordered(columns)
                return udf(*(_as_text(col(one) if isinstance(one, str) else one) for one in named))
            return udf(*columns)

        return checked


def _as_text(column: Column) -> Column:
    return column.cast("string").cast("binary")


@dataclass(frozen=True)
class ReadyModel:
    """A model that is resolved and checked on the driver, and not yet sent anywhere."""

    bundle: Bundle
    spec: Spec
    task: Task
    fails: bool  # on a row that cannot be scored
    work_dir: Any = None

    @property
    def fields(self) -> dict[str, str]:
        return {**self.task.fields, **COMMON_FIELDS}

    @property
    def result_type(self) -> str:
        return f"struct<{','.join(f'{name}:{kind}' for name, kind in self.fields.items())}>"

    def ship(self, spark: SparkSession, shipment: Shipment | None = None) -> ShippedModel:
        shipment = shipment or ship(spark, self.bundle, self.work_dir)
        columns, trained = self.task.columns, self.task.trained_columns
        if columns.medium != "text":
            bound_arrow_batches(spark)
        predictor = Predictor(self.spec, shipment, tuple(self.fields), columns, trained, self.fails, gpu_share(spark))
        return ShippedModel(self.bundle.name, self.task, self.bundle.defaults, self.result_type, predictor)


@contextmanager
def ready_model(settings: ModelSettings, task_options: Mapping[str, Any]) -> Iterator[ReadyModel]:
    if "schema" in task_options:
        task_options = {**task_options, "schema": _as_json(task_options["schema"])}
    is_object = settings.task is None and not isinstance(settings.model, str)
    if is_object and (
        "arguments" in task_options or ("schema" in task_options and own_task(settings.model) not in GENERATING)
    ):
        settings = settings.model_copy(update={"task": AnyPipeline.name})
    with resolve(settings) as bundle:
        yield ReadyModel(
            bundle, *specify(bundle, settings, task_options), settings.on_error == "fail", settings.work_dir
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


def ship_model(spark: SparkSession, settings: ModelSettings, task_options: Mapping[str, Any]) -> ShippedModel:
    with ready_model(settings, task_options) as model:
        return model.ship(spark)
