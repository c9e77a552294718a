"""The retrieve job: searches an index for each query, reranks what it finds, and returns, writes or prints that."""

import atexit
import time
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError
from sparkhf.log import log_warnings
from sparkhf.settings.base import parse_settings
from sparkhf.settings.documents import RetrieveSettings
from sparkhf.settings.model import ModelSettings
from sparkhf.spark.cluster.resources import task_count, task_slots
from sparkhf.spark.io.output import Output, check_storable
from sparkhf.spark.io.readers.for_scoring import resolve_bare_file_name
from sparkhf.spark.io.tables import job_session
from sparkhf.spark.jobs.infer.documents.plan import ERROR_COLUMN, KEY_COLUMN
from sparkhf.spark.jobs.retrieve.index import Index, uses_cosine
from sparkhf.spark.jobs.retrieve.queries import Queries, open_queries, open_source
from sparkhf.spark.udf.models import CheckedModel
from sparkhf.spark.udf.predict import deploy_model
from sparkhf.spark.udf.vector_search import Vectors, find_nearest
from sparkhf.spark.udf.worker_errors import unwrap_worker_errors
from sparkhf.tasks.builtin.text_ranking import TextRanking

# A printed match leaves out these columns, which say nothing to a reader.
UNPRINTED_COLUMNS = {
    "chunk_id",
    "chunk_index",
    "chunk_start",
    "chunk_end",
    "size",
    "modified",
    KEY_COLUMN,
    ERROR_COLUMN,
}
PRINTED_CHARACTERS = 300


@dataclass(frozen=True)
class RetrieveSummary:
    """What `sparkhf retrieve` prints as JSON: the number of result rows, and where they were written, if anywhere."""

    rows: int
    output: str | None
    seconds: float


def run_retrieve(**given: Any) -> DataFrame:
    """Runs the job with the settings that the user gave. `sparkhf.retrieve` describes them."""
    settings = parse_settings(RetrieveSettings, given)
    with ExitStack() as cleanup:
        results = _retrieve(settings, cleanup)
        if not settings.output:
            # The DataFrame may be read at any later time, and then needs the files that were converted for it.
            atexit.register(cleanup.pop_all().close)
        return results


def print_matches(**given: Any) -> RetrieveSummary:
    """Runs the job for the command line, and prints the matches of each "query"."""
    started = time.monotonic()
    settings = parse_settings(RetrieveSettings, given)
    if not (settings.query or settings.output):
        raise UsageError('The matches of an "input" go to a table. Name it with --output.')
    results = run_retrieve(**given)
    if not settings.query:
        return RetrieveSummary(results.count(), settings.output, round(time.monotonic() - started, 1))
    with unwrap_worker_errors():
        rows = sorted(results.collect(), key=lambda row: row["rank"])
    for query in dict.fromkeys(settings.query):
        matches = {row["rank"]: row for row in rows if row["query"] == query}
        print(query, *map(_describe_match, matches.values()), sep="\n")
        print("" if matches else "    No match.\n")
    return RetrieveSummary(len(rows), settings.output, round(time.monotonic() - started, 1))


def _describe_match(row: Any) -> str:
    values = {name: value for name, value in row["match"].asDict().items() if name not in UNPRINTED_COLUMNS}
    lines = [
        f"{name}: {' '.join(str(value).split())[:PRINTED_CHARACTERS]}"
        for name, value in values.items()
        if not isinstance(value, bytes | bytearray | None)
    ]
    return f"{row['rank']:>3}. {row['score']:.3f}  " + f"\n{'':12}".join(lines)


def _retrieve(settings: RetrieveSettings, cleanup: ExitStack) -> DataFrame:
    spark = job_session(resolve_bare_file_name(settings.input), settings.index, settings.output)
    index = Index(spark, settings)
    source = open_source(spark, settings, cleanup)
    output = Output(spark, settings.output) if settings.output else None
    if output:
        output.check_is_not_input(index.source)
        output.check(source, settings.overwrite, job="retrieve")
    with index.open_model() as model:
        queries = open_queries(source, index, model, settings)
        matches = _find_matches(queries, index, model, settings)
    if settings.rerank is not None:
        matches = _rerank(spark, matches, queries, settings)
    results = _join_with_queries(matches, queries, settings.k)
    if output is None:
        return results
    check_storable(results.schema, output.name)
    added_columns = output.ownership.columns_added_by_others(results.columns)
    log_warnings([*output.check_added_columns(added_columns, settings.overwrite), *output.ownership.edit_warnings()])
    record = {"job": "retrieve", "index": index.source.location, "index_version": index.source.version}
    with unwrap_worker_errors():
        output.replace(results, record)
    return Output(spark, output.name).read().rows


def _find_matches(queries: Queries, index: Index, model: CheckedModel, settings: RetrieveSettings) -> DataFrame:
    """Returns `query`, `row`, `score` and `match` for each query's nearest rows, and their `text` for a reranker."""
    source = index.source
    row_count, error_count = index.vectors.count(source, model)
    if error_count:
        log_warnings([f"{error_count:,} row(s) of {source.name} have an error and no vector, so none can match."])
    if not row_count:
        log_warnings([f'No row of {source.name} that "index_where" allows has a vector, so nothing can match.'])
    is_cosine = uses_cosine(model)
    if is_cosine and (settings.min_similarity or 0) > 1:
        raise UsageError(f'"min_similarity" is {settings.min_similarity}, and a cosine is at most 1.')
    row_id = index.row_id(source)
    vectors = index.searched_rows.select(row_id.alias("id"), index.vectors.field("embedding").alias("vector"))
    (dimensions,) = vectors.select(sql.size("vector")).first() or (0,)
    nearest = find_nearest(
        # Without a row to compare with, no query is embedded.
        queries.vectors if row_count else Vectors(vectors, 0),
        Vectors(vectors, row_count),
        dimensions,
        k=settings.nearest_count + queries.is_the_index,
        is_cosine=is_cosine,
        min_similarity=settings.min_similarity,
    )
    if queries.is_the_index:
        nearest = _without_self(nearest)
    nearest = nearest.withColumn("rank", _rank()).where(sql.col("rank") <= settings.nearest_count)

    text = [] if settings.rerank is None else [index.text(source).alias("text")]
    rows = index.searched_rows.select(
        row_id.alias("row"), sql.struct(*index.other_columns(source)).alias("match"), *text
    )
    return nearest.join(rows if index.key else rows.dropDuplicates(["row"]), "row")


def _without_self(nearest: DataFrame) -> DataFrame:
    """Leaves out each query's own row. In a table without a key, its copies have the same id, and they stay."""
    is_self = sql.col("query") == sql.col("row")
    number = sql.row_number().over(Window.partitionBy("query").orderBy(is_self.desc()))
    return nearest.withColumn("number", number).where(~is_self | (sql.col("number") > 1)).drop("number")


def _rank() -> Column:
    return sql.row_number().over(Window.partitionBy("query").orderBy(sql.desc_nulls_last("score"), "row"))


def _rerank(spark: SparkSession, matches: DataFrame, queries: Queries, settings: RetrieveSettings) -> DataFrame:
    """Returns the matches with the reranker's `score`, and the `rank` that follows from it."""
    assert queries.text is not None
    shared = {name: getattr(settings, name) for name in ("token", "trust_remote_code", "work_dir")}
    own = {"model": settings.rerank, "task": TextRanking.name, "precision": settings.precision or "exact"}
    reranker = deploy_model(spark, parse_settings(ModelSettings, {**shared, **own, "on_error": "fail"}), {})
    texts = queries.source.rows.select(queries.id.alias("query"), queries.text.alias("query_text"))
    pairs = matches.join(texts.dropDuplicates(["query"]), "query")
    pairs = pairs.repartition(task_count(queries.vectors.count * settings.nearest_count, task_slots(spark)))
    scored = pairs.withColumn("score", reranker.udf(deterministic=False)("query_text", "text")["score"])
    return scored.select("query", "row", "score", "match").withColumn("rank", _rank())


def _join_with_queries(matches: DataFrame, queries: Queries, k: int) -> DataFrame:
    """Returns a row for each query and match. A query that is null has one row, with nulls."""
    # These two get names that no column of the queries can have.
    id_name, found_name = (f"{name}_{uuid.uuid4().hex}" for name in ("query", "found"))
    best = (
        matches.where(sql.col("rank") <= k)
        .select("query", sql.struct("rank", "score", "match"))
        .toDF(id_name, found_name)
    )
    rows = queries.source.rows.select(*queries.columns, queries.id.alias(id_name)).join(best, id_name, "left")
    rows = rows.where(sql.col(found_name).isNotNull() | sql.col(id_name).isNull())
    return rows.select(*queries.columns, f"{found_name}.*")
