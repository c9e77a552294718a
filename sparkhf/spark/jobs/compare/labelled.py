"""Measures both sides on the sample's labels, and tests whether their difference is more than chance."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError, prefixed_errors
from sparkhf.settings.judging import CompareSettings
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.compare.sides import Side
from sparkhf.spark.labels.findings import UNIT
from sparkhf.spark.labels.labelled import (
    LabelledRows,
    open_labelled,
    select_labelled,
    with_model_labels,
    with_task_defaults,
)
from sparkhf.spark.labels.measure import Question, ScoredRows, measure, plan_measuring
from sparkhf.spark.labels.outcomes import collect_records
from sparkhf.spark.labels.readers.helpers import map_values
from sparkhf.tasks import check_has_metrics
from sparkhf.tasks.objectives.baseline import count_true_labels, majority_warnings
from sparkhf.tasks.objectives.classification import LabelObjective
from sparkhf.tasks.objectives.metrics import Metrics
from sparkhf.tasks.objectives.uncertainty import PairedTest, paired_test


@dataclass(frozen=True)
class LabelledComparison:
    """Each side's metrics, and the test of one of them."""

    metrics: dict[str, Metrics]
    metric: str
    positive_label: str | None
    test: PairedTest
    warnings: list[str]


def settle_question(sample: DataFrame, sides: Sequence[Side], settings: CompareSettings, table_name: str) -> Question:
    """Returns the metric and the positive label for both sides. It makes every check before a row is paid for."""
    question = Question(settings.metric, settings.positive_label, settings.query_prefix)
    for side in sides:
        with ExitStack() as cleanup, prefixed_errors(f"The {side.name}: "):
            labelled = _open_labelled(sample, side, settings, table_name, cleanup)
            _, objective, matches, _ = plan_measuring(labelled, side.model, question)
        # What the first side takes by default holds for the second, which may have its labels in another order.
        table_labels = {model_label: table_label for table_label, model_label in matches.items()}
        positive_label = objective.positive_label and table_labels.get(
            objective.positive_label, objective.positive_label
        )
        question = Question(question.metric or objective.main_metric, positive_label, settings.query_prefix)
    return question


def _open_labelled(
    sample: DataFrame, side: Side, settings: CompareSettings, table_name: str, cleanup: ExitStack
) -> LabelledRows:
    task = side.model.task
    check_has_metrics(task.name)
    carried = [name for name in sample.columns if name in (UNIT, side.result_column)]
    source = Input(sample.select("_row.*", sql.struct(*carried).alias("_carried")), table_name)
    own = settings.model_copy(update={"column": side.columns, "label": settings.label or ""})
    own = with_model_labels(with_task_defaults(own, source, task, {}), task)
    selected = select_labelled(source, own, task, carried=[sql.col("_carried")[name].alias(name) for name in carried])
    return cleanup.enter_context(open_labelled(selected, own, task, table_name))


def compare_on_labels(
    sample: DataFrame, sides: Sequence[Side], settings: CompareSettings, question: Question, table_name: str
) -> LabelledComparison:
    """Measures the results that the `sample` has. An embedder has seen no query yet, and embeds those now."""
    metric = str(question.metric)
    warnings = []
    scored_by_side = {}
    with ExitStack() as cleanup:
        for side in sides:
            labelled = _open_labelled(sample, side, settings, table_name, cleanup)
            # Both sides may be one model, so messages name the side.
            model = replace(side.model, name=f"The {side.name}")
            scored = cleanup.enter_context(measure(labelled, model, question, sql.col(side.result_column)))
            scored_by_side[side.name] = scored
            warnings += [*labelled.labels.warnings, *scored.warnings]
        first, second = scored_by_side.values()
        test = _test_difference(first, second, metric)
        metrics = {name: scored.findings.metrics for name, scored in scored_by_side.items()}
    positive_label = first.objective.positive_label
    warnings += majority_warnings(positive_label, count_true_labels(first.findings.confusion))
    return LabelledComparison(metrics, metric, positive_label, test, warnings)


def _test_difference(first: ScoredRows, second: ScoredRows, metric: str) -> PairedTest:
    """Tests the metric on the units that both have scored."""
    objective = first.objective
    if type(objective).record is not type(second.objective).record:
        raise UsageError("The two are measured in different ways, so their difference cannot be tested.")
    first_records = dict(collect_records(first.units(), objective, metric))
    second_records = dict(collect_records(_in_terms_of(first, second), objective, metric))
    units = [unit for unit in first_records if unit in second_records]
    if not units:
        return PairedTest(None, None, None)
    records = [side_records[unit] for side_records in (first_records, second_records) for unit in units]
    return paired_test(objective.weighted_metric(metric, records), len(units))


def _in_terms_of(first: ScoredRows, second: ScoredRows) -> DataFrame:
    """Returns the second's units with the first's names for the classes, since the test swaps results between them."""
    units = second.units()
    if not isinstance(second.objective, LabelObjective):
        return units
    names: dict[str, Any] = {name: name for name in second.objective.names}
    names |= _by_folded_name(second.objective.names, first.objective.names)
    names |= {second.matches[table_label]: name for table_label, name in first.matches.items()}
    renamed = {
        "true": second.reader.rename_classes(sql.col("true"), names),
        "label": map_values(sql.col("label"), names),
        "scores": sql.transform_keys("scores", lambda name, _: map_values(name, names)),
    }
    if "labels" in units.columns:
        renamed["labels"] = second.reader.rename_classes(sql.col("labels"), names)
    return units.withColumns(renamed)


def _by_folded_name(names: Sequence[str], others: Sequence[str]) -> Mapping[str, str]:
    """Returns, for each name that one of the others equals but for its letter case, that other."""
    other_by_folded_name = {other.casefold(): other for other in others}
    return {
        name: other_by_folded_name[name.casefold()]
        for name in names
        if name not in others and name.casefold() in other_by_folded_name
    }
