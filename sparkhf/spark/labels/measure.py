"""Scores labelled rows with a model, and gives its metrics. Training, evaluation and promotion all measure so."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError, quote_names
from sparkhf.spark.labels.findings import SLICE, UNIT, WHOLE, Findings
from sparkhf.spark.labels.labelled import LabelledRows
from sparkhf.spark.labels.matching import describe_guess, match_labels
from sparkhf.spark.labels.model_run import ModelRun
from sparkhf.spark.labels.readers import label_reader_for
from sparkhf.spark.labels.readers.base import LabelReader
from sparkhf.spark.udf.models import DeployedModel
from sparkhf.tasks import check_has_metrics
from sparkhf.tasks.objectives.base import Objective
from sparkhf.tasks.objectives.baseline import baseline_warnings
from sparkhf.tasks.objectives.classification import Classes
from sparkhf.tasks.positive_label import Threshold


@dataclass(frozen=True)
class Question:
    """What is to be found out about a model.

    Attributes:
        metric: A metric that the model must have. That is checked before any row is scored.
        positive_label: The label that "f1" is about, as the table or the model spells it. By default the model decides.
        query_prefix: An embedder's prompt for queries. By default the model decides.
        may_guess: Whether the model's labels may match the table's by nothing but their order.
    """

    metric: str | None = None
    positive_label: str | None = None
    query_prefix: str | None = None
    may_guess: bool = True


@dataclass(frozen=True)
class ScoredRows:
    """Labelled rows with a model's results, from which its metrics are computed.

    Attributes:
        rows: The labelled rows with two more columns: "true", the label in the model's terms, and "result".
        objective: The objective whose metrics these are.
        model_name: What messages call the model.
        matches: For labels that are made of classes, the model's name for each of the table's.
        count: The rows that were scored.
        errors: The rows that could not be scored.
        scoring_warnings: The warnings about how labels were matched, and those of the workers.
    """

    rows: DataFrame
    reader: LabelReader
    objective: Objective
    model_name: str
    matches: Mapping[str, str]
    count: int
    errors: int
    truncated: int
    scoring_warnings: list[str]

    def units(self, by_slice: bool = False) -> DataFrame:
        """Returns the units of findings.py. Unless they are wanted `by_slice`, all are in the slice WHOLE."""
        rows = self.rows.where(sql.col("result.error").isNull())
        unit = sql.col(UNIT) if UNIT in rows.columns else sql.col("split_hash")
        slice_name = sql.col(SLICE) if by_slice else sql.lit(WHOLE)
        return self.reader.to_units(
            rows.select(slice_name.alias(SLICE), unit.alias(UNIT), "true", "result.*"), self.objective
        )

    @cached_property
    def findings(self) -> Findings:
        """The metrics of all rows that were scored."""
        return self.reader.compute_metrics(self.units(), self.objective)[WHOLE]

    @property
    def warnings(self) -> list[str]:
        """The warnings of scoring, and any about a classifier that is no better than a constant answer."""
        if not isinstance(self.objective, Classes):
            return self.scoring_warnings
        return [
            *self.scoring_warnings,
            *baseline_warnings(self.findings.confusion, self.model_name, self.objective.positive_label),
        ]

    def describe_size(self) -> str:
        """Returns what the metrics are of, as in "120 rows of 30 queries"."""
        queries = f" of {self.units().count():,} queries" if self.objective.measures_queries else ""
        return f"{self.count:,} rows{queries}"

    def with_threshold(self, threshold: Threshold) -> "ScoredRows":
        """Returns the rows with the labels that the model gives under this threshold. Nothing is scored again."""
        result = sql.col("result")
        is_positive = result["scores"][threshold.positive].cast("double") >= threshold.value
        label = sql.when(is_positive, threshold.positive).otherwise(threshold.negative)
        relabelled = result.withField("label", label).withField("score", result["scores"][label])
        return replace(self, rows=self.rows.withColumn("result", relabelled))


@contextmanager
def measure(
    labelled: LabelledRows, model: DeployedModel, question: Question, known_results: Column | None = None
) -> Iterator[ScoredRows]:
    """Scores the rows with the model. The results last while the block runs.

    If the rows have the model's results already, `known_results` is their column.
    """
    reader, objective, matches, warnings = plan_measuring(labelled, model, question)
    true_label = reader.rename_classes(sql.col("label"), matches) if matches else sql.col("label")
    with ExitStack() as cleanup:
        run = ModelRun(model, cleanup, known_results)
        rows = reader.score(labelled.rows.withColumn("true", true_label), labelled.input_columns, run, objective)
        counts = rows.agg(sql.count("*"), sql.count("result.error"), sql.count_if("result.truncated"))
        total, errors, truncated = counts.collect()[0]
        if errors == total:
            raise UsageError(f"No row could be scored. {rows.take(1)[0].result.error}")
        warnings += [*reader.warnings, *sorted(run.worker_metrics.warnings)]
        yield ScoredRows(rows, reader, objective, model.name, matches, total - errors, errors, truncated, warnings)


def plan_measuring(
    labelled: LabelledRows, model: DeployedModel, question: Question
) -> tuple[LabelReader, Objective, dict[str, str], list[str]]:
    """Makes every check that needs no results. Returns the reader, the objective, the matches and any warnings."""
    check_has_metrics(model.task.name)
    reader = label_reader_for(model.task)
    if question.query_prefix is not None:
        reader.set_query_prefix(question.query_prefix)
    problem = labelled.labels.problem
    if reader.model_problem() not in (problem, None):
        raise UsageError(f"{model.name} is for {reader.model_problem()}, and the labels are for {problem}.")
    objective = reader.objective_of_model(problem)
    matches, warnings = _match_classes(labelled, model, reader, question)
    if question.positive_label is not None:
        positive_label = labelled.labels.name_of(question.positive_label)
        objective.set_positive_label(matches.get(positive_label, positive_label))
    if question.metric is not None:
        objective.check_metric(question.metric, problem, reader.model_labels)
    return reader, objective, matches, warnings


def _match_classes(
    labelled: LabelledRows, model: DeployedModel, reader: LabelReader, question: Question
) -> tuple[dict[str, str], list[str]]:
    """Returns the model's name for each of the table's classes, and warnings about how the two were matched."""
    if labelled.labels.classes is None:
        reader.check_model_labels(labelled.labels, model.name)
        return {}, []
    warnings = []
    chosen_label = question.positive_label or getattr(model.task, "saved_positive_label", None)
    matches = match_labels(labelled.labels, list(labelled.class_counts), reader.model_labels, chosen_label)
    if guess := describe_guess(labelled.labels, matches):
        if not question.may_guess:
            raise UsageError(f'{model.name} has other labels, and it is a guess if {guess}. Give "label_names".')
        warnings.append(f'No label has the name of one of the model\'s, so {guess}. If not, give "label_names".')
    if unknown := [name for name in matches.values() if name not in reader.model_labels]:
        warnings.append(f"{model.name} has no label {quote_names(unknown)}, so those rows count as wrong.")
    return matches, warnings
