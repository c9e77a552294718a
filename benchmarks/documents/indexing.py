"""Indexes a folder with sparkhf and with the pipeline that a user would write, in one warm session."""

import html
import random
import statistics
import time
from functools import cache, partial

import pandas as pd

import sparkhf
from benchmarks import EMBEDDER, common, data
from sparkhf.documents.parsing import parse
from tests.helpers.documents import docx_of, html_of, pdf_of

FILES = ["imdb/test.parquet"]
HEADER = [
    "Contender",
    "Chunks",
    "Seconds",
    "Speed over the peer",
    "Rerun after 1% changed, s",
    "Share of the first run",
]
CHUNK_TOKENS = 256
SPECIAL_TOKENS = 2
REVIEWS_PER_DOCUMENT = 3
WARM_UP_DOCUMENTS = 100
BATCH_SIZES = (4, 8, 16, 32)
RERUNS = 3
WRITERS = {
    "pdf": lambda title, texts: pdf_of([title, *map(html.escape, texts)]),
    "html": lambda title, texts: html_of(title, map(html.escape, texts)),
    "docx": docx_of,
    "md": lambda title, texts: "\n\n".join([f"# {title}", *texts]).encode(),
}


def write_documents(folder, numbers, reviews):
    """Writes a file for each number, of the next few reviews. The kinds of file take turns."""
    folder.mkdir(exist_ok=True)
    for number in numbers:
        suffix = list(WRITERS)[number % len(WRITERS)]
        texts = [text for _ in range(REVIEWS_PER_DOCUMENT) for text in next(reviews).split("<br /><br />")]
        printable_texts = ["".join(filter(str.isprintable, text)) for text in texts]
        (folder / f"{number}.{suffix}").write_bytes(WRITERS[suffix](f"Reviews {number}", printable_texts))


@cache
def load_peer():
    from semantic_text_splitter import TextSplitter
    from sentence_transformers import SentenceTransformer
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(EMBEDDER)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    splitter = TextSplitter.from_huggingface_tokenizer(tokenizer, CHUNK_TOKENS - SPECIAL_TOKENS)
    return splitter, SentenceTransformer(EMBEDDER, device="cpu")


def embed_files(batches, batch_size):
    """Is the peer's UDF. sentence-transformers sorts all chunks of a task by length, so it pads next to nothing."""
    splitter, model = load_peer()
    for files in batches:
        rows = [
            (path, text)
            for path, content in zip(files.path, files.content, strict=True)
            for text in splitter.chunks(parse(content).text)
        ]
        chunks = pd.DataFrame(rows, columns=["path", "text"])
        yield chunks.assign(embedding=list(model.encode(chunks.text.tolist(), batch_size=batch_size)))


def run_peer(spark, folder, output, batch_size):
    # A task for each core, which gets every other file.
    files = spark.read.format("binaryFile").load(str(folder)).repartition(spark.sparkContext.defaultParallelism)
    embed = partial(embed_files, batch_size=batch_size)
    chunks = files.mapInPandas(embed, "path string, text string, embedding array<float>")
    chunks.write.format("delta").mode("overwrite").save(str(output))


def run_sparkhf(folder, output, precision):
    start = time.perf_counter()
    summary = sparkhf.score_table(EMBEDDER, input=folder, output=output, chunk_tokens=CHUNK_TOKENS, precision=precision)
    seconds = time.perf_counter() - start
    if summary.errors or summary.truncated:
        raise SystemExit(f"Some chunks are missing or cut short: {summary}")
    common.log_progress(
        f"{precision}, {summary.precision}: {summary.parsed} files, {summary.scored} chunks, {seconds:.1f} s"
    )
    return seconds, summary


def tune_peer(spark, folder, output):
    run_peer(spark, folder, output, BATCH_SIZES[0])
    seconds = {size: common.time_call(run_peer, spark, folder, output, size) for size in BATCH_SIZES}
    common.log_progress("The peer's seconds by batch size:", seconds)
    return min(seconds, key=seconds.get)


def run(spark, scratch, options):
    reviews = iter(data.read_distinct_texts(options.data / FILES[0], "text", rows=None))
    warm_up = scratch / "warm-up"
    folder = scratch / "documents"
    write_documents(warm_up, range(WARM_UP_DOCUMENTS), reviews)
    write_documents(folder, range(options.documents), reviews)
    batch_size = tune_peer(spark, warm_up, scratch / "peer")
    peer_seconds = common.time_call(run_peer, spark, folder, scratch / "peer", batch_size)
    peer_chunks = spark.read.format("delta").load(str(scratch / "peer")).count()
    common.log_progress(f"peer: {peer_chunks} chunks, {peer_seconds:.1f} s")

    first_runs = {}
    for precision in ("exact", "fast"):
        run_sparkhf(warm_up, scratch / f"warm-up-{precision}", precision)
        first_runs[precision] = run_sparkhf(folder, scratch / precision, precision)
    reruns = {precision: [] for precision in first_runs}
    for repeat in range(RERUNS):
        changed = random.Random(repeat).sample(range(options.documents), max(1, options.documents // 100))
        write_documents(folder, changed, reviews)
        for precision in reruns:
            reruns[precision].append(run_sparkhf(folder, scratch / precision, precision)[0])

    table = [[f"Hand-written, batch {batch_size}", f"{peer_chunks:,}", f"{peer_seconds:.0f}", "", "", ""]]
    for precision, (seconds, summary) in first_runs.items():
        rerun = statistics.median(reruns[precision])
        figures = [f"{seconds:.0f}", f"{peer_seconds / seconds:.2f}x", f"{rerun:.1f}", f"{rerun / seconds:.1%}"]
        table.append([f"sparkhf `{precision}`", f"{summary.rows:,}", *figures])
    common.print_table(HEADER, table)
