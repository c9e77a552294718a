"""Scores labelled rows with the engine, and adds up the metrics in Spark."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError, quote_names
from sparkhf.progress import progress
from sparkhf.spark.cluster.caching import cached
from sparkhf.spark.cluster.resources import task_count, task_slots
from sparkhf.spark.labels.classes import Labels, map_values
from sparkhf.spark.labels.labelled import NAMELESS, LabelledRows
from sparkhf.spark.labels.ranks import with_rank
from sparkhf.spark.udf.counting import collect_metrics, metrics_accumulator
from sparkhf.spark.udf.predict import DeployedModel
from sparkhf.spark.udf.worker_errors import unwrap_worker_errors
from sparkhf.tasks import trainable_task
from sparkhf.tasks.base import Task
from sparkhf.tasks.classifier import Classifier
from sparkhf.tasks.objectives import metrics
from sparkhf.tasks.objectives.generation import Texts, require_metrics
from sparkhf.tasks.objectives.metrics import FOUND, MISSED, WRONG, Counts, Metrics
from sparkhf.tasks.objectives.spans import Answers, Entities, SpanObjective

# Scores are float32, which rounds a probability nearer to 0 or 1 than these away.
LEAST_SCORE = 1e-38
LEAST_DOUBT = 2**-24


@dataclass(frozen=True)
class Measured:
    metrics: Metrics
    confusion: Counts
    rows: int
    errors: int
    truncated: int
    warnings: list[str]


def problem_of(task: Task) -> str:
    if isinstance(task, Classifier):
        return "multi-label" if task.multi_label else "regression" if len(task.labels) == 1 else "classification"
    return str(task.problem)


def measure(
    labelled: LabelledRows, model: DeployedModel, metric: str | None = None, may_guess: bool = True
) -> Measured:
    """`metric` is checked before any row is scored, and so is whether the labels can only be guessed at."""
    task = model.task
    problem = labelled.labels.problem
    trainable_task(task.name)
    if problem_of(task) != problem:
        raise UsageError(f"{model.name} is for {problem_of(task)}, and the labels are for {problem}.")
    rows = labelled.rows
    label = sql.col("label")
    warnings = []
    if problem not in NAMELESS:
        theirs = match_labels(labelled.labels, list(labelled.counts()), task.labels)
        if guess := _guess(labelled.labels, theirs):
            if not may_guess:
                raise UsageError(f'{model.name} has other labels, and it is a guess if {guess}. Give "label_names".')
            warnings.append(f'No label has the name of one of the model\'s, so {guess}. If not, give "label_names".')
        if unknown := [name for name in theirs.values() if name not in task.labels]:
            warnings.append(f"{model.name} has no label {quote_names(unknown)}, so those rows count as wrong.")
        label = _renamed(label, problem, theirs)
    if metric is not None:
        metrics.check_metric(metric, problem, task.labels)

    spark = rows.sparkSession
    total = rows.count()
    counter = metrics_accumulator(spark, shows_warnings=False)
    result = _results(model, labelled, counter)
    spread = rows.repartition(task_count(total, task_slots(spark)))
    with cached(spread.select(label.alias("true"), result.alias("result")).select("true", "result.*")) as scored:
        with progress("Evaluating", total, lambda: counter.value.counts["rows"]), unwrap_worker_errors():
            errors, truncated = scored.agg(sql.count("error"), sql.count_if("truncated")).collect()[0]
            collect_metrics(counter, scored)
        if errors == total:
            raise UsageError(f"No row could be scored. {scored.take(1)[0].error}")
        measured, confusion = ADD_UP[problem](scored.where(sql.col("error").isNull()), task.labels)
    return Measured(measured, confusion, total - errors, errors, truncated, warnings + sorted(counter.value.warnings))


def _results(model: DeployedModel, labelled: LabelledRows, counter: Any) -> Column:
    texts = list(map(sql.col, labelled.texts))
    problem = labelled.labels.problem
    if not model.task.generates:
        return model.udf(deterministic=False, worker_metrics=counter)(*texts)
    require_metrics(problem)
    writes = bool(metrics.OF_TEXTS[problem])
    likelihood = model.for_likelihood().udf(True, None if writes else counter, extra_columns=1)(
        *texts, sql.col("label")
    )
    return likelihood.withField("text", model.udf(False, counter)(*texts)["text"]) if writes else likelihood


def _renamed(label: Column, problem: str, names: Mapping[str, str]) -> Column:
    if problem == "entities":
        spans = sql.transform(label["spans"], lambda span: span.withField("label", map_values(span["label"], names)))
        return label.withField("spans", spans)
    return (
        sql.transform(label, lambda name: map_values(name, names))
        if problem == "multi-label"
        else map_values(label, names)
    )


def match_labels(labels: Labels, present: Sequence[str], known: Sequence[str]) -> dict[str, str]:
    """The model's name for each label of the table: by name, in any letter case, or else by number."""
    folded = {name.casefold(): name for name in known}
    by_name = {name: name if name in known else folded.get(name.casefold()) for name in present}
    ways: list[Mapping[str, str | None]] = [by_name]
    if all(name in labels.numbers for name in present):
        numbers = {name: labels.numbers[name] for name in present}
        ways.append({name: folded.get(str(number)) for name, number in numbers.items()})
        # Names that match in part show that the model's order is not to be trusted.
        if not any(match for way in ways for match in way.values()):
            ways.append({name: known[n] if 0 <= n < len(known) else None for name, n in numbers.items()})
            ways = ways if all(ways[-1].values()) else ways[:-1]
    best = max(ways, key=lambda way: sum(match is not None for match in way.values()))
    if present and not any(best.values()):
        raise UsageError(
            f"The table's labels ({quote_names(present)}) are not the model's ({quote_names(known)}). Rename them or, where they "
            'are numbers, give the model\'s name for each with "label_names".'
        )
    return {name: match or name for name, match in best.items()}


def _guess(labels: Labels, theirs: Mapping[str, str]) -> str | None:
    """In words, the matches that rest on nothing but the order of the model's labels."""
    guessed = [
        f"{name} as {match}"
        for name, match in sorted(theirs.items())
        if match.casefold() != name.casefold() and match.removeprefix("LABEL_") != str(labels.numbers[name])
    ]
    return f"they are read in the model's order, {quote_names(guessed, 4)}" if guessed else None


def _surprise(probability: Column, least: float) -> Column:
    return -sql.log(sql.greatest(probability.cast("double"), sql.lit(least)))


def _classes(scored: DataFrame, names: Sequence[str]) -> tuple[Metrics, Counts]:
    loss = _surprise(scored["scores"][scored["true"]], LEAST_SCORE)
    cells = scored.groupBy("true", "label").agg(sql.count("*"), sql.sum(loss)).collect()
    confusion = Counter({(true, predicted): count for true, predicted, count, _ in cells})
    return {
        "loss": sum(cell[3] for cell in cells) / confusion.total(),
        **metrics.class_metrics(confusion, names),
    }, confusion


def _label_sets(scored: DataFrame, names: Sequence[str]) -> tuple[Metrics, Counts]:
    true = scored["true"]
    given = scored["labels"]
    outcomes = {FOUND: sql.array_intersect(true, given), MISSED: sql.array_except(true, given)}
    outcomes[WRONG] = sql.array_except(given, true)
    counts = {
        (name, how): count
        for how, these in outcomes.items()
        for name, count in scored.select(sql.explode(these).alias("name")).groupBy("name").count().collect()
    }

    def add_loss(total: Column, entry: Column) -> Column:
        has_it = sql.when(sql.array_contains(true, entry["key"]), _surprise(entry["value"], LEAST_SCORE))
        return total + has_it.otherwise(_surprise(1 - entry["value"].cast("double"), LEAST_DOUBT))

    row_loss = sql.aggregate(sql.map_entries("scores"), sql.lit(0.0), add_loss) / len(names)
    all_right = (sql.size(outcomes[MISSED]) + sql.size(outcomes[WRONG]) == 0).cast("double")
    loss, accuracy = scored.agg(sql.avg(row_loss), sql.avg(all_right)).collect()[0]
    return {"loss": loss, **metrics.label_set_metrics(counts, names, accuracy)}, counts


def _numbers(scored: DataFrame, names: Sequence[str]) -> tuple[Metrics, Counts]:
    pairs = scored.select("true", sql.col("score").cast("double").alias("score"))
    ranked = with_rank(with_rank(pairs, "true", "true_rank"), "score", "score_rank")

    def correlation(one: str, other: str) -> Column:
        # Spark's own corr fails on a constant column in ANSI mode.
        return sql.try_divide(sql.covar_pop(one, other), sql.stddev_pop(one) * sql.stddev_pop(other))

    error = sql.col("true") - sql.col("score")
    sums = (sql.avg(error * error), sql.avg(sql.abs(error)))
    row = ranked.agg(*sums, correlation("true", "score"), correlation("true_rank", "score_rank")).collect()[0]
    return {"loss": row[0], **metrics.number_metrics(*row)}, {}


def _compared(scored: DataFrame, objective: SpanObjective | Texts) -> Counter[Any]:
    def count(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        outcomes = Counter[Any]()
        for row in (row for batch in batches for row in batch.to_pylist()):
            outcomes.update(objective.row_outcomes(row, row["true"]))
        yield pa.RecordBatch.from_pydict({"counts": [json.dumps(list(outcomes.items()))]})

    total = Counter[Any]()
    for part in scored.mapInArrow(count, "counts string").collect():
        total.update({key if isinstance(key, str) else tuple(key): n for key, n in json.loads(part.counts)})
    return total


def _entities(scored: DataFrame, names: Sequence[str]) -> tuple[Metrics, Counts]:
    outcomes = _compared(scored, Entities([]))
    return metrics.entity_metrics(outcomes, names), outcomes


def _answers(scored: DataFrame, names: Sequence[str]) -> tuple[Metrics, Counts]:
    return Answers().compute_metrics(_compared(scored, Answers()), scored.count()), {}


def _texts(problem: str, scored: DataFrame, names: Sequence[str]) -> tuple[Metrics, Counts]:
    return Texts(problem).compute_metrics(_compared(scored, Texts(problem)), 0), {}


ADD_UP: dict[str, Callable[[DataFrame, Sequence[str]], tuple[Metrics, Counts]]] = {
    **{problem: partial(_texts, problem) for problem in metrics.OF_TEXTS},
    "classification": _classes,
    "multi-label": _label_sets,
    "regression": _numbers,
    "entities": _entities,
    "answers": _answers,
}
