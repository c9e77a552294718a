"""`sparkhf.retrieve`. `make api` writes its parameters and their descriptions from the settings."""

from typing import Any, Literal

from pyspark.sql import DataFrame

from sparkhf.spark.api.declaring import ModelLike, Names, PathLike, TableLike, implemented_by
from sparkhf.spark.jobs.retrieve.job import run_retrieve


@implemented_by(run_retrieve)
def retrieve(
    model: ModelLike | None = None,
    *,
    index: PathLike,
    input: TableLike | None = None,
    column: str | None = None,
    query: Names = (),
    k: int = 10,
    min_similarity: float | None = None,
    index_where: str | None = None,
    index_column: str | None = None,
    rerank: ModelLike | None = None,
    candidates: int | None = None,
    prefix: str | None = None,
    prompt_name: str | None = None,
    output: PathLike | None = None,
    overwrite: bool = False,
    precision: Literal["exact", "fast", "fp32", "bf16", "fp16", "int8"] | None = None,
    revision: str | None = None,
    token: str | None = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
    work_dir: PathLike | None = None,
    endpoint: str | None = None,
    api_key: str | None = None,
    server: str | None = None,
) -> DataFrame:
    """Gives each query its nearest rows in a table of embeddings that `score_table` wrote. The search is exact.

    This is the job behind `sparkhf retrieve`.

    Args:
        model: A hub id, a model folder, an MLflow URI (models:/name@alias, runs:/...) or, in Python, a pipeline; by
            default the index's own.
        index: The table to search: a catalog name, or a path.
        input: The queries: a table, files of rows or, in Python, a DataFrame; it may be the index itself.
        column: The column of the queries; by default their stored vectors, or else query, question or text.
        query: One or more texts to search for, in place of an "input".
        k: How many matches each query gets.
        min_similarity: Leave out the matches whose vectors are less similar than this.
        index_where: A SQL condition; only the index's rows that meet it are searched.
        index_column: The prediction to search, if the index has several embeddings.
        rerank: A reranker, which orders each query's nearest rows anew.
        candidates: How many rows the reranker reads for each query; by default 50, or k if more.
        prefix: A text to put before each query; by default the model's query prompt.
        prompt_name: The name of the model's saved prompt to put before each query.
        output: A Delta table to write the matches to.
        overwrite: Allow the job to replace an output that others wrote.
        precision: That of both models; by default the index's for queries, and "exact" for the reranker.
        revision: The branch, tag or commit of a hub model; by default the index's.
        token: A Hugging Face hub token; by default HF_TOKEN or the saved login.
        tokenizer: The tokenizer that the index was made with, if not the model's own.
        trust_remote_code: Run the Python code that comes with the models.
        work_dir: The path or URI of a folder that all nodes share; on a cluster, launchers and CSV files need one.
        endpoint: The endpoint that embeds the queries, if one made the index.
        api_key: The endpoint's key; by default OPENAI_API_KEY on the driver or, for Databricks, the session's login.
        server: The "server" that the index was made with, if any.

    Returns:
        A row for each query and match, in no order: the query's columns, `rank` from 1, `score`, and `match`, a struct
        of the index's row without its vector. Unless there is an `output`, each action on it runs the search again.

    Raises:
        UsageError: A setting is wrong, or the model is not the one that made the index.

    Example:
        >>> matches = sparkhf.retrieve(index="./index", input=questions, column="question", k=3)
        >>> matches.select("question", "rank", "match.path", "match.chunk_text").show()
    """
