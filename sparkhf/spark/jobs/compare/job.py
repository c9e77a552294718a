"""The compare job, step by step."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError
from sparkhf.log import log_warnings, logger
from sparkhf.settings.judging import CompareSettings
from sparkhf.spark.cluster.caching import cached_step
from sparkhf.spark.io.columns import find_column
from sparkhf.spark.io.report_table import ReportTable, pack_row
from sparkhf.spark.io.tables import Input, job_session, read_input
from sparkhf.spark.jobs.compare.agreement import Agreement, choose_comparison
from sparkhf.spark.jobs.compare.labelled import LabelledComparison, compare_on_labels, settle_question
from sparkhf.spark.jobs.compare.sample import draw_sample
from sparkhf.spark.jobs.compare.sides import CANDIDATE, MODEL, Side, SideRun, open_side, run_side, settings_of_sides
from sparkhf.spark.jobs.compare.summary import CompareSummary
from sparkhf.spark.labels.findings import UNIT
from sparkhf.tasks.objectives.metrics import describe_metric
from sparkhf.tasks.objectives.uncertainty import CONFIDENCE, describe_estimate
from sparkhf.tasks.options import TASK_OPTIONS, split_settings

# The rows that differ have these columns after the input's.
OWN_COLUMNS = ("model_result", "candidate_result", "distance")
# Without "rows_output", the rows that differ pass through the driver, and so only this many are kept.
MAX_RETURNED_ROWS = {"text": 1000, "image": 100, "audio": 100}
# These settings mean something only where the two are measured.
MEASURING_SETTINGS = ("metric", "label_names", "problem", "minus_one", "query_prefix")


def run_compare(**given: Any) -> CompareSummary:
    """Runs the job with the settings that the user gave. `sparkhf.compare` describes them."""
    started = time.monotonic()
    settings, _ = split_settings(CompareSettings, given, TASK_OPTIONS.keys() - CompareSettings.model_fields.keys())
    own_settings = settings_of_sides(settings, given)
    spark = job_session(settings.input, settings.rows_output)
    source = read_input(spark, settings.input)
    report = None
    if settings.rows_output:
        report = ReportTable(spark, settings.rows_output, "compare", source, settings.overwrite)
    sides = [open_side(spark, name, own, settings, source) for name, own in own_settings.items()]
    first, second = sides
    comparison = choose_comparison(first, second)
    is_measured = _is_measured(settings, first)

    with ExitStack() as cleanup:
        sample = cleanup.enter_context(cached_step(_draw_rows(source, sides, settings)))
        if sample.isEmpty():
            raise UsageError(f"No row of {source.name} has an input{' and a label' if settings.label else ''}.")
        question = settle_question(sample, sides, settings, source.name) if is_measured else None
        runs = {}
        for side in sides:
            sample, runs[side.name] = run_side(side, sample, cleanup)
        has_both = sql.coalesce(*(sql.col(side.result_column)["error"] for side in sides)).isNull()
        row_count = sample.where(has_both).count()
        if not row_count:
            raise UsageError(
                f"No row could be scored by both. {runs[MODEL].first_error or runs[CANDIDATE].first_error}"
            )
        agreement = comparison(sample.where(has_both), first, second, cleanup)
        differences, warnings = _keep_differences(sample, agreement, sides, source, report)
        labelled = question and compare_on_labels(sample, sides, settings, question, source.name)

    warnings += [*_error_warnings(runs), *agreement.warnings, *(labelled.warnings if labelled else ())]
    earlier_warnings = [*(report.warnings if report else ()), *runs[MODEL].warnings, *runs[CANDIDATE].warnings]
    summary = CompareSummary(
        agreement=agreement.value,
        interval=agreement.interval,
        agreement_of=agreement.of,
        transitions=agreement.transitions,
        differences=differences,
        rows=row_count,
        models={side.name: side.model.name for side in sides},
        errors={name: run.errors for name, run in runs.items()},
        rows_per_second={name: round(run.rows_per_second, 1) for name, run in runs.items()},
        precisions={name: run.precision for name, run in runs.items()},
        speedup=round(runs[CANDIDATE].rows_per_second / runs[MODEL].rows_per_second, 2),
        seconds=round(time.monotonic() - started, 1),
        warnings=list(dict.fromkeys([*earlier_warnings, *log_warnings(warnings)])),
    )
    logger.info(
        f"The agreement of their {agreement.of} is {describe_estimate(agreement.value, agreement.interval)} on "
        f"{row_count:,} rows. The candidate, in {runs[CANDIDATE].precision}, has {summary.speedup:g} times the speed "
        f"of the model, in {runs[MODEL].precision}."
    )
    return _with_test(summary, labelled) if labelled else summary


def compare_for_cli(**given: Any) -> CompareSummary:
    """Runs the job for the command line, whose summary is JSON and so has no DataFrame."""
    summary = run_compare(**given)
    if not given.get("rows_output"):
        logger.info("To see the rows that differ, name a table for them with --rows-output.")
    return replace(summary, differences=None)


def _is_measured(settings: CompareSettings, first: Side) -> bool:
    """Returns whether the rows have labels. An embedder's pairs are their own."""
    if settings.label or first.has_pairs:
        return True
    if unused := [name for name in MEASURING_SETTINGS if name in settings.model_fields_set and getattr(settings, name)]:
        raise UsageError(f'"{unused[0]}" applies only with "label".')
    return False


def _draw_rows(source: Input, sides: Sequence[Side], settings: CompareSettings) -> DataFrame:
    """Returns a sample of the rows that have an input and any label that is asked for, with each side's cells."""
    needed = [cell for side in sides for cell in side.cells(source)]
    if settings.label:
        needed.append(find_column(source, settings.label))
    rows = source.rows
    for column in needed:
        rows = rows.where(column.isNotNull())
    drawn = draw_sample(rows, sides[0].cells(source), settings.rows, settings.seed)
    sample = Input(drawn.select("_row.*", sql.struct(*drawn.columns).alias("_drawn")), source.name)
    cells = [
        sql.struct(*(cell.alias(f"cell{index}") for index, cell in enumerate(side.cells(sample)))).alias(
            f"_{side.name}"
        )
        for side in sides
    ]
    return sample.rows.select("_drawn.*", *cells)


def _keep_differences(
    sample: DataFrame, agreement: Agreement, sides: Sequence[Side], source: Input, report: ReportTable | None
) -> tuple[DataFrame, list[str]]:
    """Returns the rows that differ in a DataFrame that outlasts the job, and warnings. Errors come last."""
    rows = sample.join(agreement.verdicts, UNIT, "left").where(sql.coalesce("differs", sql.lit(True)))
    results = [(sql.col(side.result_column).dropFields("embedding")).alias(side.result_column) for side in sides]
    flat = Input(rows.select("_row.*", sql.struct(*results, "distance", UNIT).alias("_own")), source.name)
    row, warnings = pack_row(source, OWN_COLUMNS)
    packed = flat.rows.select(row.alias("_row"), "_own.*")
    most_first = sql.desc_nulls_last("distance")
    if report:
        models = {side.name: side.model.name for side in sides}
        return report.replace(packed.select("_row.*", *OWN_COLUMNS), models).orderBy(most_first), warnings
    most_rows = MAX_RETURNED_ROWS[sides[0].model.task.columns.medium]
    kept = packed.orderBy(most_first, UNIT).limit(most_rows + 1).select("_row.*", *OWN_COLUMNS)
    kept_rows = kept.collect()
    if len(kept_rows) > most_rows:
        logger.info(f'"differences" has the {most_rows:,} rows that differ most. "rows_output" would get all.')
    return sample.sparkSession.createDataFrame(kept_rows[:most_rows], kept.schema), warnings


def _error_warnings(runs: Mapping[str, SideRun]) -> list[str]:
    return [
        f"The {name} could not score {run.errors:,} row(s), which are left out of the agreement. {run.first_error}"
        for name, run in runs.items()
        if run.errors
    ]


def _with_test(summary: CompareSummary, labelled: LabelledComparison) -> CompareSummary:
    test = labelled.test
    is_significant = None if test.p_value is None else test.p_value < 1 - CONFIDENCE
    scores = [describe_estimate(labelled.metrics[name][labelled.metric], None) for name in (MODEL, CANDIDATE)]
    verdict = "more than chance" if is_significant else "within chance"
    logger.info(
        f"{describe_metric(labelled.metric, labelled.positive_label)}: {scores[0]} for the model and {scores[1]} for "
        f"the candidate. The difference, {describe_estimate(test.difference, test.interval)}, is {verdict}."
    )
    return replace(
        summary,
        metrics=labelled.metrics,
        metric=labelled.metric,
        positive_label=labelled.positive_label,
        difference=test.difference,
        difference_interval=test.interval,
        p_value=test.p_value,
        is_significant=is_significant,
    )
