"""A model as a pandas UDF."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import Column, SparkSession
from pyspark.sql.functions import pandas_udf

from sparkhf.engine.spec import specify
from sparkhf.errors import UsageError
from sparkhf.models import resolve
from sparkhf.settings import ModelSettings, UdfSettings
from sparkhf.spark.broadcast import ship
from sparkhf.spark.session import spark_session
from sparkhf.spark.worker import Predictor
from sparkhf.tasks import split_settings
from sparkhf.tasks.base import Task

COMMON_FIELDS = {"truncated": "boolean", "error": "string"}


def predict_udf(model: Any, task: str | None = None, **options: Any) -> Callable[..., Column]:
    """An iterator pandas UDF that runs `model`, a hub id, folder, MLflow URI or pipeline, on text columns.

    Call it with column names or Columns, or register it for SQL. It gives a struct that ends in `truncated` and
    `error`. The options are those of `sparkhf infer --help` that concern the model, and `deterministic`.
    """
    settings, task_options = split_settings(UdfSettings, {"model": model, "task": task, **options})
    return ship_model(spark_session(), settings, task_options).udf(settings.deterministic)


@dataclass(frozen=True)
class ShippedModel:
    name: str
    task: Task
    defaults: Mapping[str, Any]
    result_type: str
    predictor: Predictor

    def udf(self, deterministic: bool, tally: Any = None) -> Callable[..., Column]:
        predictor = replace(self.predictor, tally=tally)

        # Spark reads the kind of UDF from these annotations. With several columns, a batch is a tuple of Series.
        def predict(batches: Iterator[pd.Series]) -> Iterator[pd.DataFrame]:
            return predictor.predict(batches)

        udf = pandas_udf(predict, self.result_type)  # type: ignore[call-overload]
        udf = udf if deterministic else udf.asNondeterministic()

        # `wraps` carries over the attributes by which spark.udf.register knows a pandas UDF.
        @functools.wraps(udf)
        def checked(*columns: Column | str) -> Column:
            predictor.check_column_count(len(columns))
            return udf(*columns)

        return checked


def ship_model(spark: SparkSession, settings: ModelSettings, task_options: Mapping[str, Any]) -> ShippedModel:
    with resolve(settings) as bundle:
        spec, task = specify(bundle, settings, task_options)
        shipment = ship(spark.sparkContext, bundle)
    fields = {**task.fields, **COMMON_FIELDS}
    result_type = ", ".join(f"{name} {kind}" for name, kind in fields.items())
    predictor = Predictor(
        spec, shipment, tuple(fields), task.max_columns, task.trained_columns, settings.on_error == "fail"
    )
    return ShippedModel(bundle.name, task, bundle.defaults, f"struct<{result_type}>", predictor)


@contextmanager
def workers_usage_errors() -> Iterator[None]:
    """Raises a mistake that only a worker could see as itself, without the traces that Spark wraps it in."""
    try:
        yield
    except (PySparkException, Py4JJavaError) as error:
        if found := re.search(r"^sparkhf\.errors\.UsageError: (.*)$", str(error), re.MULTILINE):
            raise UsageError(found[1]) from None
        raise
