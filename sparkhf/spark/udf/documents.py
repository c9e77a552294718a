"""The pandas UDFs that parse files and cut texts into chunks: that of the scoring job, and `sparkhf.chunk_udf`."""

import functools
import hashlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from pyspark import TaskContext
from pyspark.sql import Column
from pyspark.sql import functions as sql

from sparkhf.documents.chunking import Chunker
from sparkhf.documents.parsed import TOO_LARGE_ERROR, Parsed
from sparkhf.documents.parsing import needs_parsing, parse
from sparkhf.documents.token_budget import ChunkReader, TokenBudget
from sparkhf.engine.runtime.process import gc_paused, set_up_process
from sparkhf.engine.spec import ModelSpec
from sparkhf.errors import RowError, UsageError
from sparkhf.spark.udf.broadcast import BroadcastModel
from sparkhf.spark.udf.struct_types import struct_type
from sparkhf.spark.udf.task_overhead import forget_zip_importers
from sparkhf.tasks import task_named
from sparkhf.tasks.inputs.template import Template
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.text import as_text

# The columns that describe a chunk in the job's output, with their types. Only parsed files have the last.
CHUNK_COLUMNS = {
    "chunk_id": "string",
    "chunk_index": "int",
    "chunk_text": "string",
    "chunk_start": "int",
    "chunk_end": "int",
    "chunk_page": "int",
}
CHUNK_ID_DIGITS = 32
CHUNKS_TYPE = f"array<{struct_type(CHUNK_COLUMNS)}>"
CONTENTS_FIELDS = {"text": "string", "chunks": CHUNKS_TYPE, "error": "string", "warning": "string"}
USERS_CHUNKS_TYPE = "array<struct<index:int,text:string,start:int,end:int>>"
# A worker sends results on once they hold this much text, since a batch of small files may unpack to far more.
MAX_PENDING_CHARACTERS = 16 << 20


@dataclass(frozen=True)
class ChunkingModel:
    """What a worker needs to count tokens as a model does. It loads the tokenizer, and no weights."""

    spec: ModelSpec
    template: Template | None
    # A worker keeps its chunkers by these objects, and the spec already tells the files.
    broadcast: BroadcastModel = field(compare=False)

    def open(self) -> ChunkReader:
        spec = self.spec
        parts = ModelParts(self.broadcast.fetch_to_node(), spec.trust_remote_code)
        task_class = task_named(spec.task).class_for(parts)
        return ChunkReader(task_class(parts, task_class.Options(**spec.options), spec.max_length), self.template)


@dataclass(frozen=True)
class Chunking:
    """How to cut texts: for these models, with the settings "chunk_tokens" and "chunk_overlap"."""

    models: tuple[ChunkingModel, ...]
    tokens: int
    overlap: int


@functools.lru_cache(maxsize=2)
@gc_paused()
def _open_chunker(chunking: Chunking) -> Chunker:
    context = TaskContext.get()
    set_up_process(threads=context.cpus() if context else 1)
    return Chunker(TokenBudget([model.open() for model in chunking.models], chunking.tokens, chunking.overlap))


def users_chunk_udf(chunking: Chunking) -> Callable[..., Column]:
    """Returns the UDF of `sparkhf.chunk_udf`."""

    def split(cell: str | bytes) -> list[dict[str, Any]]:
        if not isinstance(cell, str | bytes):
            raise UsageError(f"chunk_udf takes a column of text, and was given one of {type(cell).__name__}.")
        text = as_text(cell)
        spans = enumerate(_open_chunker(chunking).split(text))
        return [{"index": index, "text": text[start:end], "start": start, "end": end} for index, (start, end) in spans]

    def chunks(batches: Iterator[pd.Series]) -> Iterator[pd.Series]:
        for cells in batches:
            yield pd.Series([None if pd.isna(cell) is True else split(cell) for cell in cells], dtype=object)

    return sql.pandas_udf(chunks, USERS_CHUNKS_TYPE)  # type: ignore[call-overload]


@dataclass(frozen=True)
class DocumentReader:
    """The body of the job's UDF, which gives the `CONTENTS_FIELDS` of each document. A field may be null.

    Attributes:
        parses: Whether a cell holds a file. If not, it holds text.
        keeps_text: Whether the result has the whole text.
        chunking: How to cut the text, or None for no chunks.
    """

    parses: bool
    keeps_text: bool
    chunking: Chunking | None

    def as_column(self, document_id: Column, cell: Column, suffix: Column) -> Column:
        """Returns the UDF's result. `suffix` is that of the file's name, or null for a cell of a table."""

        def read(batches: Iterator[tuple[pd.Series, pd.Series, pd.Series]]) -> Iterator[pd.DataFrame]:
            for batch in batches:
                yield from self._read_batch(batch)
            forget_zip_importers()

        # Spark's optimizer may repeat a call of a deterministic UDF.
        udf = sql.pandas_udf(read, struct_type(CONTENTS_FIELDS)).asNondeterministic()  # type: ignore[call-overload]
        return udf(document_id, cell, suffix)

    def _read_batch(self, batch: Sequence[pd.Series]) -> Iterator[pd.DataFrame]:
        results = []
        characters = 0
        for document_id, cell, suffix in zip(*batch, strict=True):
            try:
                parsed = self._parse(None if pd.isna(cell) else cell, None if pd.isna(suffix) else suffix)
                error = None
            except RowError as row_error:
                parsed = None
                error = str(row_error)
            results.append(
                {
                    "text": parsed.text if parsed and self.keeps_text else None,
                    "chunks": self._list_chunks(document_id, parsed or Parsed("")),
                    "error": error,
                    "warning": parsed and parsed.warning,
                }
            )
            characters += len(parsed.text) if parsed else 0
            if characters > MAX_PENDING_CHARACTERS:
                yield pd.DataFrame(results, dtype=object)
                results = []
                characters = 0
        if results:
            yield pd.DataFrame(results, dtype=object)

    def _parse(self, cell: bytes | None, suffix: str | None) -> Parsed | None:
        if cell is None and suffix is not None:
            raise RowError(TOO_LARGE_ERROR)  # Spark was told not to read the file.
        if cell is None:
            return None
        if self.parses:
            return parse(cell, suffix)
        if needs_parsing(cell):
            raise RowError('The cell holds a file, such as a PDF, and no text. Set "parse" to read it.')
        return Parsed(as_text(cell))

    def _list_chunks(self, document_id: str, parsed: Parsed) -> list[dict[str, Any]]:
        """Returns the values of the `CHUNK_COLUMNS` for each chunk. A document without any still gets one row."""
        spans = _open_chunker(self.chunking).split(parsed.text) if self.chunking and parsed.text else []
        chunks = []
        copies = Counter[str]()
        for index, (start, end) in enumerate(spans):
            text = parsed.text[start:end]
            page = parsed.page_starts and bisect_right(parsed.page_starts, start)
            values = (chunk_id(document_id, text, copies[text]), index, text, start, end, page)
            chunks.append(dict(zip(CHUNK_COLUMNS, values, strict=True)))
            copies[text] += 1
        return chunks or [{**dict.fromkeys(CHUNK_COLUMNS), "chunk_id": chunk_id(document_id, "", 0)}]


def chunk_id(document_id: str, text: str, earlier_copies: int) -> str:
    """Returns the id of a chunk, which does not depend on its place. It is part of the output's format."""
    return hashlib.sha256(f"{document_id}:{earlier_copies}:{text}".encode()).hexdigest()[:CHUNK_ID_DIGITS]
