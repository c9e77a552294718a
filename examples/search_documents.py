"""Turns a folder of documents into an index of chunks, and searches it."""

from pathlib import Path

import sparkhf

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"

Path("handbook").mkdir(exist_ok=True)
Path("handbook/leave.md").write_text("# Leave\n\nEveryone has 30 days of paid holiday a year.")
Path("handbook/travel.html").write_text("<h1>Travel</h1><p>Take the train for any trip of under five hours.</p>")

sparkhf.score_table(EMBEDDER, input="./handbook", output="./index", key="path", chunk_tokens=256, chunk_overlap=32)

questions = sparkhf.spark_session().createDataFrame([("How long is my vacation?",)], "question string")
matches = sparkhf.retrieve(index="./index", input=questions, column="question", k=1)
matches.select("question", "rank", "score", "match.chunk_text").show(truncate=False)
