"""Run and fine-tune Hugging Face models on Spark tables."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sparkhf.errors import RunStopped, UsageError

if TYPE_CHECKING:
    from sparkhf.spark.cluster.session import spark_session
    from sparkhf.spark.jobs.evaluate import evaluate
    from sparkhf.spark.jobs.infer.job import score_table
    from sparkhf.spark.jobs.prepare.job import prepare
    from sparkhf.spark.jobs.promote import promote
    from sparkhf.spark.jobs.train.job import train
    from sparkhf.spark.jobs.tune import tune
    from sparkhf.spark.ml import Estimator, Transformer
    from sparkhf.spark.udf.predict import predict_udf

__all__ = [
    "Estimator",
    "RunStopped",
    "Transformer",
    "UsageError",
    "evaluate",
    "predict_udf",
    "prepare",
    "promote",
    "score_table",
    "spark_session",
    "train",
    "tune",
]

# Imported on first use, so that `import sparkhf` loads neither torch nor Spark.
_HOMES = {
    "Estimator": "spark.ml",
    "Transformer": "spark.ml",
    "predict_udf": "spark.udf.predict",
    "score_table": "spark.jobs.infer.job",
    "spark_session": "spark.cluster.session",
    **{job: f"spark.jobs.{job}" for job in ("tune", "evaluate", "promote")},
    **{job: f"spark.jobs.{job}.job" for job in ("prepare", "train")},
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'sparkhf' has no attribute {name!r}")
    return getattr(import_module(f"sparkhf.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
