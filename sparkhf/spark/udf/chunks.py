"""Sets chunking up on the driver, for `sparkhf.chunk_udf` and for the scoring job."""

from collections.abc import Callable, Sequence
from typing import Any

from pyspark.sql import Column, SparkSession

from sparkhf.documents.chunking import SPLITTER_PACKAGE
from sparkhf.documents.token_budget import ChunkReader, TokenBudget
from sparkhf.errors import UsageError, require
from sparkhf.settings.documents import ChunkSettings, ChunkUdfSettings
from sparkhf.settings.model import ModelSettings
from sparkhf.spark.cluster.session import spark_session
from sparkhf.spark.udf.arrow_limits import limit_arrow_batches
from sparkhf.spark.udf.broadcast import broadcast_model
from sparkhf.spark.udf.documents import Chunking, ChunkingModel, users_chunk_udf
from sparkhf.spark.udf.models import CheckedModel
from sparkhf.spark.udf.predict import open_model
from sparkhf.spark.udf.remote import RemoteModel
from sparkhf.tasks.options import split_settings


def build_chunk_udf(**given: Any) -> Callable[..., Column]:
    """Returns the UDF for the settings that the user gave. `sparkhf.chunk_udf` describes them."""
    settings, task_options = split_settings(ChunkUdfSettings, given)
    spark = spark_session()
    model_settings = {name: value for name, value in settings if name in ModelSettings.model_fields}
    with open_model(ModelSettings(**model_settings), task_options) as model:
        check_budget([model], settings)
        limit_arrow_batches(spark)
        return users_chunk_udf(deploy_chunking(spark, [model], settings))


def check_budget(models: Sequence[CheckedModel], settings: ChunkSettings) -> TokenBudget:
    """Returns what fits into a chunk for these models. Raises UsageError if the settings do not suit them."""
    assert settings.chunk_tokens
    require(SPLITTER_PACKAGE, '"chunk_tokens"', extra="documents")
    if any(isinstance(model, RemoteModel) for model in models):
        raise UsageError(
            '"chunk_tokens" needs the tokenizer of a model in the worker. For a server, make rows of chunks with '
            "chunk_udf and the model's hub id first, and score those."
        )
    readers = [ChunkReader(model.task, model.task.columns.template) for model in models]
    return TokenBudget(readers, settings.chunk_tokens, settings.chunk_overlap)


def deploy_chunking(spark: SparkSession, models: Sequence[CheckedModel], settings: ChunkSettings) -> Chunking:
    """Sends the models' files to the executors, where scoring finds them too."""
    assert settings.chunk_tokens
    deployed = [
        ChunkingModel(model.spec, model.task.columns.template, broadcast_model(spark, model.resolved, model.work_dir))
        for model in models
    ]
    return Chunking(tuple(deployed), settings.chunk_tokens, settings.chunk_overlap)
