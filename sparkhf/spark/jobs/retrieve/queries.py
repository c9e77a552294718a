"""Opens the queries of a search, and gives each a vector: one that its row has already, or a new one."""

from contextlib import ExitStack
from dataclasses import dataclass

from pyspark.sql import Column, SparkSession
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError
from sparkhf.log import log_warnings
from sparkhf.settings.documents import RetrieveSettings
from sparkhf.settings.scoring import InferSettings
from sparkhf.spark.cluster.resources import task_count, task_slots
from sparkhf.spark.cluster.work_dir import scratch_folder
from sparkhf.spark.io.cells import default_columns, input_cells
from sparkhf.spark.io.columns import exact_column, have_same_names, visible_names
from sparkhf.spark.io.readers.for_scoring import open_input
from sparkhf.spark.io.tables import Input
from sparkhf.spark.jobs.infer.hashing import DIGEST_BYTES
from sparkhf.spark.jobs.retrieve.index import Index
from sparkhf.spark.udf.models import CheckedModel
from sparkhf.spark.udf.vector_search import Vectors

USUAL_COLUMNS = ("query", "question", "text")
# A result has these after the columns of its query.
RESULT_COLUMNS = ("rank", "score", "match")


@dataclass(frozen=True)
class Queries:
    """The queries of a search. All columns are expressions on `source`.

    Attributes:
        columns: The columns that each result repeats.
        id: What the rows with the same vector share. It is null for a row that can have none.
        text: What a reranker reads of a query, if there is a reranker.
        vectors: The vector of each id.
        is_the_index: Whether they are rows of the index, which are not to match themselves.
    """

    source: Input
    columns: list[Column]
    id: Column
    text: Column | None
    vectors: Vectors
    is_the_index: bool = False


def open_source(spark: SparkSession, settings: RetrieveSettings, cleanup: ExitStack) -> Input:
    """Opens the "input", or makes one of the texts in "query". `cleanup` removes any converted files."""
    if settings.query:
        return Input(spark.createDataFrame([(text,) for text in settings.query], "query string"), "the queries")
    header_column = settings.column or USUAL_COLUMNS[0]
    as_for_scoring = InferSettings.model_construct(input=settings.input, output="", column=[header_column])
    scratch = scratch_folder(spark, settings.work_dir, "input-")
    source = open_input(spark, as_for_scoring, lambda: cleanup.enter_context(scratch))
    if source.files:
        raise UsageError(
            f'{source.name} has documents to parse. Score them into a table, and give that as the "input".'
        )
    return source


def open_queries(source: Input, index: Index, model: CheckedModel, settings: RetrieveSettings) -> Queries:
    """Returns the queries. `model` is the index's own. Raises UsageError if their columns do not suit the search."""
    record = index.vectors.record
    asks_for_new_vectors = settings.prefix is not None or settings.prompt_name or settings.precision
    is_the_index = _reads_table(source, index.source)
    means_stored_text = settings.column is None or (is_the_index and have_same_names([settings.column], record.column))
    if means_stored_text and not asks_for_new_vectors and index.vectors.is_in(source):
        queries = _with_stored_vectors(source, index, model, settings, is_the_index)
    else:
        log_warnings(index.prompt_warnings(model))
        queries = _with_new_vectors(source, index.for_queries(model), settings)
    for name in source.rows.select(*queries.columns).columns:
        if name.lower() in RESULT_COLUMNS:
            raise UsageError(f'{source.name} has a column "{name}", and so has the result. Rename it, as in a view.')
    return queries


def _with_stored_vectors(
    source: Input, index: Index, model: CheckedModel, settings: RetrieveSettings, is_the_index: bool
) -> Queries:
    stored = index.vectors
    count, _ = stored.count(source, model, index.for_queries(model))
    query_id = sql.when(stored.has_vector, index.row_id(source))
    rows = source.rows.where(stored.has_vector).select(query_id.alias("id"), stored.field("embedding").alias("vector"))
    text = None if settings.rerank is None else index.text(source)
    vectors = Vectors(rows.dropDuplicates(["id"]), count)
    return Queries(source, index.other_columns(source), query_id, text, vectors, is_the_index)


def _with_new_vectors(source: Input, model: CheckedModel, settings: RetrieveSettings) -> Queries:
    """Embeds each distinct query once."""
    spark = source.rows.sparkSession
    columns = model.task.columns.filled
    usual_names = [[name] for name in USUAL_COLUMNS] if columns.medium == "text" else columns.usual
    names = [settings.column] if settings.column else default_columns(source, usual_names)
    (cell,) = input_cells(source, names, columns)
    query_id = sql.substring(sql.unhex(sql.sha2(cell, 256)), 1, DIGEST_BYTES)
    count = len(settings.query) or source.rows.count()
    distinct = source.rows.select(query_id.alias("id"), cell.alias("cell")).dropna().dropDuplicates(["id"])
    embed = model.deploy(spark).udf(deterministic=False)
    embedded = distinct.repartition(task_count(count, task_slots(spark))).select("id", embed("cell").alias("result"))
    # A query that the model cannot read stops the search, which would otherwise seem to have found nothing for it.
    error = sql.concat(sql.lit("sparkhf: a query cannot be embedded. "), "result.error")
    vector = sql.when(sql.col("result.error").isNull(), sql.col("result.embedding")).otherwise(sql.raise_error(error))
    vectors = Vectors(embedded.select("id", vector.alias("vector")), count)
    return Queries(source, list(map(exact_column, visible_names(source))), query_id, cell, vectors)


def _reads_table(source: Input, table: Input) -> bool:
    """Returns whether the source is that table, or a DataFrame that reads it."""
    if source.table and table.table:
        return source.table.detail.id == table.table.detail.id
    path = (table.location or "").removeprefix("file:")
    return bool(path) and any(f"{each.removeprefix('file:')}/".startswith(f"{path}/") for each in source.folders())
