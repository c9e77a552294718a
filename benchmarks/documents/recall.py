"""Measures how often a SQuAD question finds its own passage among all passages."""

import time

import pandas as pd

import sparkhf
from benchmarks import EMBEDDER, common

FILES = ["squad/train.parquet", "squad/validation.parquet"]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
HEADER = ["Search", "Passages", "Questions", "Recall at 1", "Recall at 10", "Seconds"]


def run(spark, scratch, options):
    squad = pd.concat(pd.read_parquet(options.data / file) for file in FILES)
    squad["passage"], texts = pd.factorize(squad.context)
    passages = spark.createDataFrame(list(enumerate(texts)), "passage long, text string")
    sparkhf.score_table(
        EMBEDDER, input=passages, output=scratch / "index", key="passage", chunk_tokens=256, chunk_overlap=32
    )
    questions = spark.createDataFrame(squad.sample(options.questions, random_state=0)[["id", "question", "passage"]])
    table = []
    for name, rerank in {"Embeddings": None, "Reranked, 50 candidates": RERANKER}.items():
        start = time.perf_counter()
        matches = sparkhf.retrieve(index=scratch / "index", input=questions, k=10, rerank=rerank)
        rows = matches.selectExpr("id", "rank", "passage = match.passage AS is_right").toPandas()
        seconds = time.perf_counter() - start
        recalls = [rows[rows.is_right & (rows["rank"] <= k)].id.nunique() / options.questions for k in (1, 10)]
        table.append(
            [name, f"{len(texts):,}", options.questions, *(f"{each:.1%}" for each in recalls), f"{seconds:.0f}"]
        )
    common.print_table(HEADER, table)
