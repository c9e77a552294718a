"""The settings for cutting documents into chunks, and for searching the index that is made of them."""

from typing import Any

from pydantic import Field, SecretStr, model_validator

from sparkhf.settings.base import TOKEN_HELP, Location, Names, OutputLocation, Reference, Settings
from sparkhf.settings.model import MODEL_HELP, WORK_DIR_HELP, ModelChoice, Precision
from sparkhf.settings.remote import API_KEY_HELP, Endpoint, Server

CHUNK_TOKENS_HELP = "cut each text into chunks of at most this many tokens, with the model's prompt and special tokens"
MAX_MATCHES = 1000
DEFAULT_CANDIDATES = 50


class ChunkSettings(Settings):
    """The settings that the scoring job and `chunk_udf` share."""

    chunk_tokens: int | None = Field(None, gt=0, description=f"{CHUNK_TOKENS_HELP}; each chunk is a row")
    chunk_overlap: int = Field(0, ge=0, description="how many tokens of the chunk before it a chunk may repeat")

    @model_validator(mode="after")
    def _check_overlap(self) -> "ChunkSettings":
        if self.chunk_overlap and not self.chunk_tokens:
            raise ValueError('"chunk_overlap" needs "chunk_tokens".')
        return self


class ChunkUdfSettings(ChunkSettings, ModelChoice):
    """The settings of `chunk_udf`."""

    chunk_tokens: int = Field(gt=0, description=CHUNK_TOKENS_HELP)
    work_dir: Reference = Field(None, description=WORK_DIR_HELP)


class RetrieveSettings(Settings):
    """Gives each query its nearest rows in a table of embeddings that the scoring job wrote."""

    model: Reference = Field(None, description=f"{MODEL_HELP}; by default the index's own")
    index: OutputLocation = Field(min_length=1, description="the table to search: a catalog name, or a path")
    input: Location = Field(
        None, description="the queries: a table, files of rows or, in Python, a DataFrame; it may be the index itself"
    )
    column: str | None = Field(
        None, description="the column of the queries; by default their stored vectors, or else query, question or text"
    )
    query: Names = Field([], description='one or more texts to search for, in place of an "input"')
    k: int = Field(10, gt=0, le=MAX_MATCHES, description="how many matches each query gets")
    min_similarity: float | None = Field(
        None, allow_inf_nan=False, description="leave out the matches whose vectors are less similar than this"
    )
    index_where: str | None = Field(
        None, min_length=1, description="a SQL condition; only the index's rows that meet it are searched"
    )
    index_column: str | None = Field(None, description="the prediction to search, if the index has several embeddings")
    rerank: Reference = Field(None, description="a reranker, which orders each query's nearest rows anew")
    candidates: int | None = Field(
        None,
        gt=0,
        le=MAX_MATCHES,
        description=f"how many rows the reranker reads for each query; by default {DEFAULT_CANDIDATES}, or k if more",
    )
    prefix: str | None = Field(None, description="a text to put before each query; by default the model's query prompt")
    prompt_name: str | None = Field(None, description="the name of the model's saved prompt to put before each query")
    output: OutputLocation | None = Field(None, description="a Delta table to write the matches to")
    overwrite: bool = Field(False, description="allow the job to replace an output that others wrote")
    precision: Precision | None = Field(
        None, description='that of both models; by default the index\'s for queries, and "exact" for the reranker'
    )
    revision: str | None = Field(None, description="the branch, tag or commit of a hub model; by default the index's")
    token: SecretStr | None = Field(None, description=TOKEN_HELP)
    tokenizer: Reference = Field(None, description="the tokenizer that the index was made with, if not the model's own")
    trust_remote_code: bool = Field(False, description="run the Python code that comes with the models")
    work_dir: Reference = Field(None, description=WORK_DIR_HELP)
    endpoint: Endpoint | None = Field(None, description="the endpoint that embeds the queries, if one made the index")
    api_key: SecretStr | None = Field(None, description=API_KEY_HELP)
    server: Server | None = Field(None, description='the "server" that the index was made with, if any')

    @property
    def nearest_count(self) -> int:
        """How many of the nearest rows are looked for."""
        return self.k if self.rerank is None else self.candidates or max(self.k, DEFAULT_CANDIDATES)

    @model_validator(mode="before")
    @classmethod
    def _check_index_is_named(cls, values: dict[str, Any]) -> dict[str, Any]:
        if hasattr(values.get("index"), "sparkSession"):
            raise ValueError('"index" takes a table\'s name or path, and no DataFrame. Filter it with "index_where".')
        return values

    @model_validator(mode="after")
    def _check_combinations(self) -> "RetrieveSettings":
        if (self.input is None) == (not self.query):
            raise ValueError('Give either "input" or "query".')
        if self.query and self.column:
            raise ValueError('"column" names a column of the "input", and does not go with "query".')
        if self.candidates and self.rerank is None:
            raise ValueError('"candidates" needs "rerank".')
        if self.nearest_count < self.k:
            raise ValueError(f'"candidates" must be at least "k", which is {self.k}.')
        return self
