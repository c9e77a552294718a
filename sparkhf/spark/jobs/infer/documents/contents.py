"""Reads documents on the executors, and keeps what was parsed in a staging table until the run has published.

The *contents* of a document are its `id`, and the `text`, `chunks`, `error` and `warning` of `DocumentReader`.
"""

from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from sparkhf.documents.parsed import MAX_FILE_BYTES
from sparkhf.spark.cluster.planning import Planner
from sparkhf.spark.cluster.resources import task_count, task_slots
from sparkhf.spark.io.output import Output
from sparkhf.spark.jobs.infer.documents import stamps
from sparkhf.spark.jobs.infer.documents.plan import DocumentRows
from sparkhf.spark.jobs.infer.staging import STAGING_SUFFIX, read_staging_table
from sparkhf.spark.udf.arrow_limits import limit_arrow_batches
from sparkhf.spark.udf.chunks import deploy_chunking
from sparkhf.spark.udf.documents import DocumentReader

# Fewer files than this are parsed again sooner than a staging table is made and removed.
MIN_FILES_TO_STAGE = 100
# Up to this many files are named to Spark, which then opens no others.
MAX_NAMED_FILES = 50_000


def read_contents(rows: DocumentRows, wanted: DataFrame, count: int, planner: Planner) -> DataFrame:
    """Returns the contents and the `source` stamp of `count` documents. `wanted` has `id`, `source` and `location`."""
    plan = rows.plan
    source = rows.documents
    spark = source.rows.sparkSession
    document_id = stamps.document_id(source, plan).alias("id")
    if source.files:
        locations = [each for (each,) in wanted.select("location").collect()] if count <= MAX_NAMED_FILES else None
        files = source.files.read(locations, MAX_FILE_BYTES)
        suffix = sql.regexp_extract(sql.lower("path"), r"\.\w+$", 0)
        cells = files.select(document_id, sql.col("content").alias("cell"), suffix.alias("suffix"))
    else:
        # One byte past the limit makes the document an error, and no more of a huge cell need travel.
        cell = sql.substring(plan.cell(source), 1, MAX_FILE_BYTES + 1)
        cells = source.rows.select(document_id, cell.alias("cell"), sql.lit(None).cast("string").alias("suffix"))
    cells = planner.look_up(cells, wanted.select("id", "source"), count, "id", "inner")

    limit_arrow_batches(spark)
    chunking = deploy_chunking(spark, plan.chunk_readers, plan.settings) if plan.settings.chunk_tokens else None
    reader = DocumentReader(plan.parses, plan.keeps_text, chunking)
    contents = reader.as_column(sql.col("id"), sql.col("cell"), sql.col("suffix"))
    cells = cells.repartition(task_count(count, task_slots(spark)))
    return cells.select("id", "source", contents.alias("contents")).select("id", "source", "contents.*")


class ContentsStaging:
    """A Delta table of parsed files, so that a run which is killed or stopped while it scores need not parse again.

    Its columns are the contents, and the `source` stamp.

    Attributes:
        rows: All that is staged, or None if nothing is.
    """

    def __init__(self, output: Output, read_only: bool) -> None:
        self.spark = output.spark
        self.name = output.sibling_name(f"{STAGING_SUFFIX}_documents")
        self.rows = read_staging_table(Output(self.spark, self.name), read_only)

    def append(self, contents: DataFrame) -> None:
        Output(self.spark, self.name).append(contents, {"job": "staging"})
        self.rows = Output(self.spark, self.name).read().rows

    def remove(self) -> None:
        if self.rows is not None:
            Output(self.spark, self.name).remove()
