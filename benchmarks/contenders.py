"""The ways to run a model on Spark. Each builds a function from a text column to a label or embedding column."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pandas as pd
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import SparkSession
from pyspark.sql.functions import pandas_udf
from pyspark.sql.types import StringType

from benchmarks import CLASSIFIER, EMBEDDER, onnx_peer

# The quickest of a sweep, for the peers whose batch size is free.
PIPELINE_BATCH = {"short": 8, "long": 1}
SENTENCE_BATCH = {"short": 16, "long": 8}


@dataclass(frozen=True)
class Contender:
    name: str
    build: Callable  # from the folder that `prepare` filled, and "short" or "long"
    embeds: bool = False
    precision: str | None = None  # sparkhf's setting, for its own entries


def prepare(folder):
    """What peers do once, ahead of any job. It is not timed."""
    import mlflow.transformers

    onnx_peer.export(CLASSIFIER, folder)
    for length, batch_size in PIPELINE_BATCH.items():
        settings = {"batch_size": batch_size, "truncation": True}
        mlflow.transformers.save_model(
            _pipeline(),
            str(folder / f"mlflow-{length}"),
            model_config=settings,
            signature=mlflow.models.infer_signature(["text"], pd.DataFrame({"label": ["a"], "score": [0.5]})),
            pip_requirements=[],
        )
    _sentence_transformer()


@cache
def _pipeline():
    from transformers import pipeline

    return pipeline("text-classification", CLASSIFIER, device="cpu")


@cache
def _sentence_transformer():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(EMBEDDER, device="cpu")


def _classify(texts, batch_size):
    return [result["label"] for result in _pipeline()(list(texts), batch_size=batch_size, truncation=True)]


def _embed(texts, batch_size):
    return list(_sentence_transformer().encode(texts, batch_size=batch_size))


def _hand_written(function, result_type="string"):
    def predict(batches: Iterator[pd.Series]) -> Iterator[pd.Series]:
        for texts in batches:
            yield pd.Series(function(texts.tolist()))

    return pandas_udf(predict, result_type)


def _pipeline_udf(batch_size, folder, length):
    return _hand_written(partial(_classify, batch_size=batch_size))


def _predict_batch(folder, length):
    def make_function():
        return lambda texts: np.array(_classify(texts.tolist(), PIPELINE_BATCH[length]))

    return predict_batch_udf(make_function, return_type=StringType(), batch_size=1024)


def _mlflow(folder, length):
    import mlflow.pyfunc

    udf = mlflow.pyfunc.spark_udf(
        SparkSession.getActiveSession(), str(folder / f"mlflow-{length}"), "label string, score double"
    )
    return lambda column: udf(column)["label"]


def _onnx(precision, folder, length):
    return _hand_written(partial(onnx_peer.classify, CLASSIFIER, str(folder / f"{precision}.onnx")))


def _sentences(folder, length):
    return _hand_written(partial(_embed, batch_size=SENTENCE_BATCH[length]), "array<float>")


def _ours(precision, embeds):
    def build(folder, length):
        import sparkhf

        udf = sparkhf.predict_udf(EMBEDDER if embeds else CLASSIFIER, precision=precision)
        return lambda column: udf(column)["embedding" if embeds else "label"]

    return Contender(f"sparkhf {precision}{', embeddings' * embeds}", build, embeds, precision)


# The first of each kind is the reference for agreement.
CONTENDERS = [
    Contender("pipeline UDF, batch 1", partial(_pipeline_udf, 1)),
    Contender("pipeline UDF, batch 32", partial(_pipeline_udf, 32)),
    Contender("predict_batch_udf", _predict_batch),
    Contender("mlflow.pyfunc.spark_udf", _mlflow),
    Contender("ONNX Runtime fp32", partial(_onnx, "fp32")),
    _ours("exact", embeds=False),
    Contender("ONNX Runtime int8", partial(_onnx, "int8")),
    Contender("ONNX Runtime int8, by channel", partial(_onnx, "int8-by-channel")),
    _ours("fast", embeds=False),
    Contender("sentence-transformers UDF", _sentences, embeds=True),
    _ours("exact", embeds=True),
    _ours("fast", embeds=True),
]
