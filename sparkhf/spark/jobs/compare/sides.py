"""The two sides of a comparison. Each is a model with its own settings, and its results have a column of its name."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError, prefixed_errors
from sparkhf.log import log_warnings
from sparkhf.settings.base import fields_of
from sparkhf.settings.judging import CompareSettings
from sparkhf.settings.remote import RemoteSettings
from sparkhf.spark.cluster.resources import present_slots
from sparkhf.spark.io.cells import default_columns, input_cells
from sparkhf.spark.io.tables import Input
from sparkhf.spark.labels.model_run import ModelRun
from sparkhf.spark.labels.readers.embedders import EmbedderReader
from sparkhf.spark.labels.readers.pairs import PAIR_COLUMNS
from sparkhf.spark.udf.models import DeployedModel
from sparkhf.spark.udf.predict import deploy_model
from sparkhf.tasks.options import TASK_OPTIONS, split_settings

MODEL = "model"
CANDIDATE = "candidate"
# Each task slot scores this many rows before the clock starts, so that neither side is timed while it warms up.
WARM_UP_ROWS = 8


@dataclass(frozen=True)
class Side:
    """One of the two models. `name` is MODEL or CANDIDATE, and `columns` are those of the table that it reads."""

    name: str
    model: DeployedModel
    columns: list[str]

    @property
    def result_column(self) -> str:
        return f"{self.name}_result"

    @property
    def embeds(self) -> bool:
        return "embedding" in self.model.task.fields

    @property
    def has_pairs(self) -> bool:
        """Whether it is a text embedder that was given queries too, by which it can be measured without labels."""
        task_columns = self.model.task.columns
        return self.embeds and task_columns.medium == "text" and not task_columns.by_name and len(self.columns) > 1

    def cells(self, source: Input) -> list[Column]:
        """Returns what the model is run on. Of an embedder's pairs, that is the documents."""
        return input_cells(source, self.columns[1:2] if self.has_pairs else self.columns, self.model.task.columns)


@dataclass(frozen=True)
class SideRun:
    """How a side's run on the sample went."""

    errors: int
    first_error: str | None
    rows_per_second: float
    precision: str
    warnings: list[str]


def settings_of_sides(settings: CompareSettings, given: Mapping[str, Any]) -> dict[str, tuple[RemoteSettings, dict]]:
    """Returns each side's model settings and task options. A null of its own takes back a shared setting."""
    shared = {name: value for name, value in given.items() if name in TASK_OPTIONS or name in fields_of(RemoteSettings)}
    shared.pop("seed", None)  # That is the sample's seed. A model that samples takes its own among its own settings.
    own_settings = {
        MODEL: settings.model_settings or {},
        CANDIDATE: {
            **({} if settings.candidate is None else {"model": settings.candidate}),
            **(settings.candidate_settings or {}),
        },
    }
    if not any(own_settings.values()):
        raise UsageError('There is nothing to compare "model" with. Give "candidate", or "candidate_settings".')
    sides = {}
    for side, own in own_settings.items():
        own = {name.replace("-", "_"): value for name, value in own.items()}
        values = {name: value for name, value in {**shared, **own}.items() if value is not None}
        if "threshold" not in values and "positive_label" not in own:
            values.pop("positive_label", None)  # It then only says what the metrics are about.
        with prefixed_errors(f'In "{side}_settings": ' if getattr(settings, f"{side}_settings") else ""):
            sides[side] = split_settings(RemoteSettings, values)
    return sides


def open_side(
    spark: SparkSession, name: str, own: tuple[RemoteSettings, dict], settings: CompareSettings, source: Input
) -> Side:
    """Sends a side's model to the executors, and checks the columns that it is to read."""
    model_settings, options = own
    with prefixed_errors(f"The {name}: "):
        model = deploy_model(spark, model_settings, options)
        task = model.task
        if "column" in settings.model_fields_set:
            columns = task.columns.completed(settings.column)
        else:
            columns = default_columns(source, [*task.columns.usual, model.defaults.get("column")])
        side = Side(name, model, columns)
        if side.has_pairs:
            PAIR_COLUMNS.check(task.name, len(columns))
            # With this prompt, the documents' vectors serve the metrics too.
            model = model.with_options(prefix=EmbedderReader(task).prompts.document, prompt_name=None)
        else:
            task.columns.check(task.name, len(columns), task.trained_columns)
    if "top_k" in options and "scores" in task.fields:
        warnings = log_warnings(['The scores of all labels are compared, so "top_k" has no effect.'])
        model = replace(model, warnings=[*model.warnings, *warnings])
    return replace(side, model=model)


def run_side(side: Side, sample: DataFrame, cleanup: ExitStack) -> tuple[DataFrame, SideRun]:
    """Adds the side's results to the sample, which has its cells in the struct "_model" or "_candidate"."""
    cells = [sql.col(f"_{side.name}.{field}") for field in sample.schema[f"_{side.name}"].dataType.names]  # type: ignore[attr-defined]
    slots = present_slots(sample.sparkSession)
    if not side.model.is_remote:
        with ExitStack() as warm_up_cleanup:
            warm_up = ModelRun(side.model, warm_up_cleanup, title=f"Loading the {side.name}")
            warm_up.add_results(sample.limit(WARM_UP_ROWS * slots), lambda counter: warm_up.predict(cells, counter))
    run = ModelRun(side.model, cleanup, title=f"Scoring with the {side.name}")
    scored = run.add_results(sample, lambda accumulator: run.predict(cells, accumulator))
    rows, errors, first_error = scored.agg(
        sql.count("*"), sql.count("result.error"), sql.min("result.error")
    ).collect()[0]
    # A server's speed depends on how many requests are in flight, so only the clock on the wall can tell it.
    worker_seconds = run.worker_metrics.counts["microseconds"] / 1e6 / min(slots, rows)
    seconds = run.seconds if side.model.is_remote else worker_seconds or run.seconds
    precision = "+".join(sorted(run.worker_metrics.precisions)) or side.model.predictor.spec.precision
    warnings = [*side.model.warnings, *log_warnings(sorted(run.worker_metrics.warnings))]
    return scored.withColumnRenamed("result", side.result_column), SideRun(
        errors, first_error, rows / seconds, precision, warnings
    )
