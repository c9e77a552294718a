"""Scoring and training as stages of a pyspark.ml.Pipeline. A saved stage names this module and its class."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from pyspark import ml
from pyspark.ml.param import Param, TypeConverters
from pyspark.ml.param.shared import HasInputCols, HasLabelCol, HasOutputCol
from pyspark.ml.util import DefaultParamsReadable, DefaultParamsWritable
from pyspark.sql import DataFrame

from sparkhf.errors import UsageError
from sparkhf.spark.cluster import compat
from sparkhf.spark.io.columns import check_name_is_free, find_column, in_backticks
from sparkhf.spark.io.tables import Input

FORMAT_VERSION = 1
Stage = TypeVar("Stage", bound="_Stage")


def _as_reference(model: Any) -> str:
    if not isinstance(model, str | os.PathLike):
        raise UsageError("A stage is saved by its model's name. Give a hub id, a folder or an MLflow URI.")
    return os.fspath(model)


def _as_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    if "token" in settings:
        raise UsageError('A stage would save its "token". Set HF_TOKEN on the driver instead.')
    try:
        return json.loads(json.dumps(settings, default=os.fspath))
    except TypeError:
        raise UsageError(
            "A stage's settings are saved as JSON, so name tables and files, and give no objects."
        ) from None


class _Stage(HasInputCols, HasOutputCol, DefaultParamsReadable, DefaultParamsWritable):
    model: Param = Param(compat.param_placeholder(), "model", "a hub id, a folder or an MLflow URI", _as_reference)
    settings: Param = Param(compat.param_placeholder(), "settings", "sparkhf's other settings", _as_settings)
    format: Param = Param(compat.param_placeholder(), "format", "of the saved stage", TypeConverters.toInt)

    def _start(self, model: Any, columns: str | Sequence[str], output: str, settings: Mapping[str, Any]) -> None:
        for name in settings:
            if name.endswith(("Col", "Cols")):
                own = (param.name for param in self.params if "Col" in param.name)
                raise UsageError(f'A stage has no "{name}". Its columns are named by {", ".join(own)}.')
        given = dict(settings)
        compat.set_param_defaults(self, outputCol="prediction")
        self.setInputCols(columns).setOutputCol(output)
        compat.set_params(self, settings=_as_settings({**given.pop("settings", {}), **given}), format=FORMAT_VERSION)
        if model is not None:  # Spark makes a stage with no arguments, and then loads them
            compat.set_params(self, model=_as_reference(model))

    def setInputCols(self: Stage, value: str | Sequence[str]) -> Stage:
        return compat.set_params(self, inputCols=[value] if isinstance(value, str) else list(value))

    def setOutputCol(self: Stage, value: str) -> Stage:
        return compat.set_params(self, outputCol=value)

    def _arguments(self, dataset: DataFrame) -> dict[str, Any]:
        if (found := self.getOrDefault(self.format)) > FORMAT_VERSION:
            raise UsageError(f"The stage has format {found}, from a newer sparkhf. Upgrade this one.")
        if not self.isSet(self.model):
            raise UsageError('The setting "model" is required.')
        check_name_is_free(Input(dataset, "the DataFrame"), self.getOutputCol(), '"outputCol"')
        return {**self.getOrDefault(self.settings), "model": self.getOrDefault(self.model)}


class Transformer(_Stage, ml.Model):
    """Adds the column of `predict_udf(model, **settings)`."""

    def __init__(
        self,
        model: Any = None,
        *,
        inputCols: str | Sequence[str] = "text",
        outputCol: str = "prediction",
        **settings: Any,
    ) -> None:
        super().__init__()
        self._start(model, inputCols, outputCol, settings)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        from sparkhf.spark.io.cells import input_cells
        from sparkhf.spark.udf.predict import udf_and_task

        source = Input(dataset, "the DataFrame")
        names = self.getInputCols()
        for name in names:
            find_column(source, name)
        udf, task = udf_and_task(self._arguments(dataset))
        result = udf(*(in_backticks(name) if name in dataset.columns else name for name in names))
        input_cells(source, names, task.columns)  # refuses a wrong type here, and not from a worker
        return dataset.withColumn(self.getOutputCol(), result)


class Estimator(_Stage, HasLabelCol, ml.Estimator):
    """Runs `train(model, **settings)`, and gives a Transformer of the model that MLflow then holds."""

    def __init__(
        self,
        model: Any = None,
        *,
        inputCols: str | Sequence[str] = "text",
        labelCol: str = "label",
        outputCol: str = "prediction",
        **settings: Any,
    ) -> None:
        super().__init__()
        self._start(model, inputCols, outputCol, settings)
        self.setLabelCol(labelCol)

    def setLabelCol(self, value: str) -> "Estimator":
        return compat.set_params(self, labelCol=value)

    def _fit(self, dataset: DataFrame) -> Transformer:
        from sparkhf.spark.jobs.train.job import train

        arguments = self._arguments(dataset)
        columns = self.getInputCols()
        run = train(**{**arguments, "input": dataset, "column": columns, "label": self.getLabelCol()})
        scoring = {"trust_remote_code": True} if arguments.get("trust_remote_code") else {}
        return Transformer(run.model_uri, inputCols=columns, outputCol=self.getOutputCol(), **scoring)
