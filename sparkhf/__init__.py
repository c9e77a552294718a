"""Run and fine-tune Hugging Face models on Spark tables.

`predict_udf` adds a model's answers to a DataFrame, and `score_table` keeps them up to date in a Delta table.
`history` shows what its runs did. `chunk_udf` cuts long texts into chunks, and `retrieve` searches their embeddings.
`prepare`, `train`, `tune`, `evaluate` and `promote` lead from labelled rows to a model in MLflow's registry.
`compare` shows where two models differ, and `distill` has a small model answer for a large one where they agree.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sparkhf.errors import RunStopped, UsageError

if TYPE_CHECKING:
    from sparkhf.spark.api.chunk_udf import chunk_udf
    from sparkhf.spark.api.compare import compare
    from sparkhf.spark.api.distill import distill
    from sparkhf.spark.api.evaluate import evaluate
    from sparkhf.spark.api.history import history
    from sparkhf.spark.api.predict_udf import predict_udf
    from sparkhf.spark.api.prepare import prepare
    from sparkhf.spark.api.promote import promote
    from sparkhf.spark.api.retrieve import retrieve
    from sparkhf.spark.api.score_table import score_table
    from sparkhf.spark.api.train import train
    from sparkhf.spark.api.tune import tune
    from sparkhf.spark.cluster.session import spark_session
    from sparkhf.spark.jobs.compare.summary import CompareSummary
    from sparkhf.spark.jobs.distill.summary import DistillSummary
    from sparkhf.spark.jobs.evaluate import EvaluateSummary
    from sparkhf.spark.jobs.infer.outcome import ErrorCause
    from sparkhf.spark.jobs.infer.summary import PredictionSummary, ScoreSummary
    from sparkhf.spark.jobs.prepare.job import PrepareSummary
    from sparkhf.spark.jobs.promote import Promotion
    from sparkhf.spark.jobs.train.summary import TrainSummary
    from sparkhf.spark.jobs.tune import TrialSummary, TuneSummary
    from sparkhf.spark.ml import Estimator, Transformer

__all__ = [
    "CompareSummary",
    "DistillSummary",
    "ErrorCause",
    "Estimator",
    "EvaluateSummary",
    "PredictionSummary",
    "PrepareSummary",
    "Promotion",
    "RunStopped",
    "ScoreSummary",
    "TrainSummary",
    "Transformer",
    "TrialSummary",
    "TuneSummary",
    "UsageError",
    "chunk_udf",
    "compare",
    "distill",
    "evaluate",
    "history",
    "predict_udf",
    "prepare",
    "promote",
    "retrieve",
    "score_table",
    "spark_session",
    "train",
    "tune",
]

# The module of each name, in sparkhf.spark. It is imported on first use, so that `import sparkhf` loads neither torch
# nor Spark.
_MODULES = {
    "CompareSummary": "jobs.compare.summary",
    "DistillSummary": "jobs.distill.summary",
    "ErrorCause": "jobs.infer.outcome",
    "Estimator": "ml",
    "EvaluateSummary": "jobs.evaluate",
    "PredictionSummary": "jobs.infer.summary",
    "PrepareSummary": "jobs.prepare.job",
    "Promotion": "jobs.promote",
    "ScoreSummary": "jobs.infer.summary",
    "TrainSummary": "jobs.train.summary",
    "Transformer": "ml",
    "TrialSummary": "jobs.tune",
    "TuneSummary": "jobs.tune",
    "chunk_udf": "api.chunk_udf",
    "compare": "api.compare",
    "distill": "api.distill",
    "evaluate": "api.evaluate",
    "history": "api.history",
    "predict_udf": "api.predict_udf",
    "prepare": "api.prepare",
    "promote": "api.promote",
    "retrieve": "api.retrieve",
    "score_table": "api.score_table",
    "spark_session": "cluster.session",
    "train": "api.train",
    "tune": "api.tune",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'sparkhf' has no attribute {name!r}")
    return getattr(import_module(f"sparkhf.spark.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
