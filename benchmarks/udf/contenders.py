"""The UDFs that are compared: sparkhf's, and its peers from transformers, Spark, MLflow, ONNX Runtime and OpenVINO."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pandas as pd
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import SparkSession
from pyspark.sql.functions import pandas_udf
from pyspark.sql.types import StringType

from benchmarks import CLASSIFIER, EMBEDDER
from benchmarks.udf import graph_peers

# These batch sizes were the fastest in a sweep, by the length of the texts.
PIPELINE_BATCH_SIZES = {"short": 8, "long": 1}
SENTENCE_TRANSFORMERS_BATCH_SIZES = {"short": 16, "long": 8}
# sentence-transformers truncates this embedder's texts to this many tokens.
EMBEDDER_MAX_LENGTH = 256


@dataclass(frozen=True)
class Contender:
    """A UDF to measure.

    Attributes:
        build: Returns a function from a text column to a column of labels or embeddings. It takes the folder that
            `export_peer_models` filled, and the length of the texts: "short" or "long".
        embeds: Whether the UDF gives embeddings, and not labels.
        precision: The value of sparkhf's setting "precision". It is None for a peer.
    """

    name: str
    build: Callable
    embeds: bool = False
    precision: str | None = None

    @property
    def is_sparkhf(self):
        return self.precision is not None


def export_peer_models(folder, calibration_texts):
    """Exports, saves and downloads the peers' models. A user does that once, ahead of any job, so it is not timed."""
    import mlflow.transformers

    for model, embeds in ((CLASSIFIER, False), (EMBEDDER, True)):
        exported = _export_folder(folder, embeds)
        exported.mkdir()
        graph_peers.export_onnx(model, embeds, exported)
        graph_peers.export_openvino(model, embeds, exported, calibration_texts)
    for length, batch_size in PIPELINE_BATCH_SIZES.items():
        mlflow.transformers.save_model(
            _load_pipeline(),
            str(folder / f"mlflow-{length}"),
            model_config={"batch_size": batch_size, "truncation": True},
            signature=mlflow.models.infer_signature(["text"], pd.DataFrame({"label": ["a"], "score": [0.5]})),
            pip_requirements=[],
        )
    _load_sentence_transformer()


def _export_folder(folder, embeds):
    return folder / ("embedder" if embeds else "classifier")


@cache
def _load_pipeline():
    from transformers import pipeline

    return pipeline("text-classification", CLASSIFIER, device="cpu")


@cache
def _load_sentence_transformer():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(EMBEDDER, device="cpu")


def _classify(texts, batch_size):
    return [result["label"] for result in _load_pipeline()(list(texts), batch_size=batch_size, truncation=True)]


def _embed(texts, batch_size):
    return list(_load_sentence_transformer().encode(texts, batch_size=batch_size))


def _wrap_in_pandas_udf(function, result_type="string"):
    """Returns the iterator pandas UDF that a user would write around a function of a list of texts."""

    def predict(batches: Iterator[pd.Series]) -> Iterator[pd.Series]:
        for texts in batches:
            yield pd.Series(function(texts.tolist()))

    return pandas_udf(predict, result_type)


def _build_pipeline_udf(folder, length, batch_size):
    """Without a `batch_size`, it takes the fastest for that length."""
    return _wrap_in_pandas_udf(partial(_classify, batch_size=batch_size or PIPELINE_BATCH_SIZES[length]))


def _build_predict_batch_udf(folder, length):
    def make_function():
        return lambda texts: np.array(_classify(texts.tolist(), PIPELINE_BATCH_SIZES[length]))

    return predict_batch_udf(make_function, return_type=StringType(), batch_size=1024)


def _build_mlflow_udf(folder, length):
    import mlflow.pyfunc

    udf = mlflow.pyfunc.spark_udf(
        SparkSession.getActiveSession(), str(folder / f"mlflow-{length}"), "label string, score double"
    )
    return lambda column: udf(column)["label"]


def _make_graph_contender(name, file_name, embeds=False):
    def build(folder, length):
        file = _export_folder(folder, embeds) / file_name
        if embeds:
            return _wrap_in_pandas_udf(partial(graph_peers.embed, EMBEDDER, file, EMBEDDER_MAX_LENGTH), "array<float>")
        return _wrap_in_pandas_udf(partial(graph_peers.classify, CLASSIFIER, file))

    return Contender(f"{name}, embeddings" if embeds else name, build, embeds)


def _build_sentence_transformers_udf(folder, length):
    embed = partial(_embed, batch_size=SENTENCE_TRANSFORMERS_BATCH_SIZES[length])
    return _wrap_in_pandas_udf(embed, result_type="array<float>")


def _make_sparkhf_contender(precision, embeds):
    def build(folder, length):
        import sparkhf

        udf = sparkhf.predict_udf(EMBEDDER if embeds else CLASSIFIER, precision=precision)
        return lambda column: udf(column)["embedding" if embeds else "label"]

    name = f"sparkhf {precision}, embeddings" if embeds else f"sparkhf {precision}"
    return Contender(name, build, embeds=embeds, precision=precision)


# The first classifier and the first embedder are the references that the others' results are compared with.
CONTENDERS = [
    Contender("pipeline UDF, best batch", partial(_build_pipeline_udf, batch_size=None)),
    Contender("pipeline UDF, batch 32", partial(_build_pipeline_udf, batch_size=32)),
    Contender("predict_batch_udf", _build_predict_batch_udf),
    Contender("mlflow.pyfunc.spark_udf", _build_mlflow_udf),
    _make_graph_contender("ONNX Runtime fp32", "fp32.onnx"),
    _make_graph_contender("OpenVINO fp32", "fp32.xml"),
    _make_sparkhf_contender("exact", embeds=False),
    _make_graph_contender("ONNX Runtime int8", "int8.onnx"),
    _make_graph_contender("ONNX Runtime int8, by channel", "int8-by-channel.onnx"),
    _make_graph_contender("OpenVINO int8", "int8.xml"),
    _make_sparkhf_contender("fast", embeds=False),
    Contender("sentence-transformers UDF", _build_sentence_transformers_udf, embeds=True),
    _make_graph_contender("OpenVINO fp32", "fp32.xml", embeds=True),
    _make_sparkhf_contender("exact", embeds=True),
    _make_graph_contender("ONNX Runtime int8, by channel", "int8-by-channel.onnx", embeds=True),
    _make_graph_contender("OpenVINO int8", "int8.xml", embeds=True),
    _make_sparkhf_contender("fast", embeds=True),
]
