"""Searches stored vectors with `sparkhf.retrieve`, and the same vectors in memory with FAISS's flat index."""

import os
import statistics
import time

import numpy as np
import pandas as pd

import sparkhf
from benchmarks import EMBEDDER, common

FILES = ["imdb/test.parquet"]
HEADER = [
    "Queries",
    "Vectors",
    "FAISS, s",
    "sparkhf, s",
    "Time over FAISS's",
    "Equal matches",
    "Largest gap in a score",
]
K = 10
WORDS_PER_TEXT = 10
REPEATS = 3
# The two libraries add up a product's terms in other orders, so rows whose scores are this near may swap.
TOLERANCE = 1e-5


def save_static_embedder(folder):
    """Saves MiniLM's table of token vectors as a model. It is as wide, and makes the vectors in seconds."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding
    from transformers import AutoModel, AutoTokenizer

    weights = AutoModel.from_pretrained(EMBEDDER).get_input_embeddings().weight.detach()
    tokenizer = AutoTokenizer.from_pretrained(EMBEDDER)
    SentenceTransformer(modules=[StaticEmbedding(tokenizer, weights)]).save(str(folder), create_model_card=False)
    return folder


def list_texts(path, count):
    words = " ".join(pd.read_parquet(path).text).split()
    texts = dict.fromkeys(
        " ".join(words[start : start + WORDS_PER_TEXT]) for start in range(0, len(words), WORDS_PER_TEXT)
    )
    if len(texts) < count:
        raise SystemExit(f"{path} gives only {len(texts):,} distinct texts.")
    return list(texts)[:count]


def embed(spark, model, texts, output):
    """Writes the texts' embeddings to a table, and returns them in the order of their ids."""
    rows = spark.createDataFrame(pd.DataFrame({"id": range(len(texts)), "text": texts}))
    sparkhf.score_table(model, input=rows, output=output, key="id", normalize=True)
    table = spark.read.format("delta").load(str(output)).select("id", "prediction.embedding").toArrow().sort_by("id")
    return table["embedding"].combine_chunks().flatten().to_numpy().reshape(len(texts), -1)


def search_with_faiss(queries, vectors):
    import faiss

    faiss.omp_set_num_threads(os.cpu_count())
    index = faiss.IndexFlatIP(vectors.shape[1])
    index.add(vectors)
    return index.search(queries, K)


def search_with_sparkhf(scratch):
    matches = sparkhf.retrieve(index=scratch / "index", input=scratch / "queries", k=K)
    columns = matches.select("id", "rank", "score", matches.match.id.alias("match")).toArrow()
    columns = columns.sort_by([("id", "ascending"), ("rank", "ascending")])
    return columns["score"].to_numpy().reshape(-1, K), columns["match"].to_numpy().reshape(-1, K)


def run(spark, scratch, options):
    model = save_static_embedder(scratch / "model")
    texts = list_texts(options.data / FILES[0], options.vectors + options.queries)
    vectors = embed(spark, model, texts[: options.vectors], scratch / "index")
    queries = embed(spark, model, texts[options.vectors :], scratch / "queries")
    contenders = {"faiss": lambda: search_with_faiss(queries, vectors), "sparkhf": lambda: search_with_sparkhf(scratch)}
    seconds = {name: [] for name in contenders}
    results = {}
    for repeat in range(REPEATS):
        for name in common.order_for_repeat(contenders, repeat):
            start, start_of_cpu = time.perf_counter(), time.process_time()
            results[name] = contenders[name]()
            seconds[name].append(time.perf_counter() - start)
            common.log_progress(
                f"{name}: {seconds[name][-1]:.1f} s, {time.process_time() - start_of_cpu:.1f} s of CPU here"
            )

    (their_scores, their_ids), (scores, ids) = results["faiss"], results["sparkhf"]
    true_scores = np.einsum("qd,qkd->qk", queries, vectors[ids])
    gap = max(np.abs(scores - their_scores).max(), np.abs(true_scores - their_scores).max())
    if gap > TOLERANCE:
        raise SystemExit(f"The matches differ from FAISS's by {gap} in a score.")
    theirs, ours = (statistics.median(seconds[name]) for name in contenders)
    figures = [
        f"{theirs:.1f}",
        f"{ours:.1f}",
        f"{ours / theirs:.2f}x",
        f"{(ids == their_ids).mean():.2%}",
        f"{gap:.0e}",
    ]
    common.print_table(HEADER, [[f"{len(queries):,}", f"{len(vectors):,}", *figures]])
