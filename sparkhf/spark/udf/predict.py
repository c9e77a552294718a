"""Builds the pandas UDF for a model, on the driver.

`open_model` resolves and checks the model, and gives one of the objects in models.py, which make the UDF. The code that
runs on the executors is in worker.py, and in remote_worker.py for a model in a server.
"""

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from pyspark.errors import PySparkException
from pyspark.sql import Column, SparkSession
from pyspark.sql.types import DataType

from sparkhf.engine.remote.specify import describe_endpoint_model
from sparkhf.engine.specify import build_spec, requested_backend
from sparkhf.errors import UsageError, first_line
from sparkhf.log import log_warnings
from sparkhf.models import ResolvedModel, resolve_model
from sparkhf.models.in_memory import builtin_task_for
from sparkhf.models.pipeline_arguments import generates_text
from sparkhf.settings.model import ModelSettings
from sparkhf.settings.remote import RemoteSettings, UdfSettings
from sparkhf.spark.cluster import compat
from sparkhf.spark.cluster.remote_models import RemoteFolderSource
from sparkhf.spark.cluster.session import spark_session
from sparkhf.spark.udf.cascade import is_cascade, open_cascade
from sparkhf.spark.udf.metrics import ConnectAccumulator, metrics_accumulator
from sparkhf.spark.udf.models import CheckedModel, DeployedModel
from sparkhf.spark.udf.remote import check_remote_model
from sparkhf.tasks.base import Task
from sparkhf.tasks.builtin.any_pipeline import AnyPipeline
from sparkhf.tasks.options import split_settings


def build_udf(**given: Any) -> Callable[..., Column]:
    """Returns the UDF for the settings that the user gave. `sparkhf.predict_udf` describes them."""
    udf, _ = build_udf_and_task(given)
    return udf


def build_udf_and_task(options: dict[str, Any]) -> tuple[Callable[..., Column], Task]:
    """Returns the UDF for the user's settings and task options, and the task that it performs."""
    settings, task_options = split_settings(UdfSettings, options)
    spark = spark_session()
    model = deploy_model(spark, settings, task_options)
    # Only a job's summary shows the tip, and only a job fills a template before it calls the UDF.
    model = replace(model, predictor=replace(model.predictor, reports_tip=False, columns=model.task.columns))
    accumulator = metrics_accumulator(spark)
    model.check_on_executor(spark, accumulator)
    # On Spark Connect the metrics would be an extra field in the user's results, which nothing would collect.
    worker_metrics = None if isinstance(accumulator, ConnectAccumulator) else accumulator
    # A row that Spark's optimizer sends to a server twice is paid for twice.
    may_repeat = not model.is_remote or "deterministic" in settings.model_fields_set
    udf = model.udf(
        deterministic=settings.deterministic and may_repeat, worker_metrics=worker_metrics, warns_of_columns=True
    )
    if not may_repeat and model.task.repeats:
        udf = _sharing_equal_calls(udf)
    return udf, model.task


def _sharing_equal_calls(udf: Callable[..., Column]) -> Callable[..., Column]:
    """Returns a UDF that gives one Column for the same column names, since Spark runs it once for each Column.

    Otherwise `select(udf("text").label, udf("text").score)` would pay for each row twice.
    """
    cached_udf = functools.cache(udf)

    @functools.wraps(udf)
    def call(*columns: Column | str) -> Column:
        are_names = all(isinstance(column, str) for column in columns)
        return cached_udf(*columns) if are_names else udf(*columns)

    return call


@contextmanager
def open_model(settings: ModelSettings, task_options: Mapping[str, Any]) -> Iterator[CheckedModel]:
    """Resolves the model, and checks that the settings and the task options suit it. Its files last for the block."""
    if "schema" in task_options:
        task_options = {**task_options, "schema": _schema_to_json(task_options["schema"])}
    remote_settings = settings if isinstance(settings, RemoteSettings) and settings.is_remote else None
    if remote_settings and not isinstance(settings.model, str):
        raise UsageError('With "endpoint" or "server", "model" is a name, and no object.')
    if remote_settings and remote_settings.endpoint and not is_cascade(settings.model):
        remote_settings.check_all_apply()
        yield check_remote_model(describe_endpoint_model(remote_settings), remote_settings, task_options)
        return
    if _needs_generic_pipeline_task(settings, task_options):
        settings = settings.model_copy(update={"task": AnyPipeline.name})
    requested_backend(settings)  # This refuses settings that do not suit the backend before any file is fetched.
    with resolve_model(settings, RemoteFolderSource) as resolved:
        if resolved.cascade_folder:
            with open_cascade(resolved, settings, task_options, open_model) as cascade:
                yield cascade
            return
        if isinstance(settings, RemoteSettings):
            settings.check_all_apply()
        if remote_settings:
            yield check_remote_model(resolved, remote_settings, task_options)
        else:
            yield _check_local_model(resolved, settings, task_options)


def _check_local_model(resolved: ResolvedModel, settings: ModelSettings, options: Mapping[str, Any]) -> CheckedModel:
    spec, task = build_spec(resolved, settings, options)
    if task.columns.template and "template" in options:
        # The columns that the model was trained on must not stand in for one that the user's template misspells.
        resolved.defaults.pop("column", None)
    warnings = log_warnings([*resolved.warnings, *task.warnings])
    return CheckedModel(resolved, spec, task, settings.on_error == "fail", settings.work_dir, warnings)


def deploy_model(spark: SparkSession, settings: ModelSettings, task_options: Mapping[str, Any]) -> DeployedModel:
    """Resolves and checks the model, and sends its files to the executors."""
    with open_model(settings, task_options) as model:
        return model.deploy(spark)


def _needs_generic_pipeline_task(settings: ModelSettings, task_options: Mapping[str, Any]) -> bool:
    """Returns whether the user gave a model object and no task, with an option that only AnyPipeline has for it."""
    if settings.task is not None or isinstance(settings.model, str):
        return False
    if "arguments" in task_options:
        return True
    # The generation tasks have an option "schema" too.
    return "schema" in task_options and not generates_text(builtin_task_for(settings.model))


def _schema_to_json(schema: Any) -> str:
    """Returns the option "schema" as JSON text, which code without Spark can read.

    The user may give a JSON Schema, as a dict or as text, or a Spark type, as a DataType or as DDL.
    """
    try:
        if isinstance(schema, dict):
            return json.dumps(schema)
        if str(schema).lstrip().startswith("{"):
            return json.dumps(json.loads(schema))
        spark_type = schema if isinstance(schema, DataType) else compat.parse_ddl(str(schema))
        return spark_type.json()
    except (PySparkException, ValueError) as error:
        raise UsageError(
            f'"schema" is no JSON Schema and no Spark type, such as "label string, score float": {first_line(error)}'
        ) from None
