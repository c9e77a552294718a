"""Scores a CSV file through a folder that all nodes share. Give it that folder: `run_on_a_cluster.py /mnt/shared`."""

import sys
from pathlib import Path

import sparkhf

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

shared = Path(sys.argv[1] if len(sys.argv) > 1 else ".").absolute()
reviews = shared / "reviews.csv"
reviews.write_text("id,text\n1,A wonderful film.\n2,A dull sequel.\n")
settings = {"input": reviews, "output": shared / "cluster_scores", "key": "id", "work_dir": shared / "work"}

estimate = sparkhf.score_table(MODEL, **settings, dry_run=True)
print(f"{estimate.to_score} inputs to score, in about {estimate.estimated_seconds} s.")
summary = sparkhf.score_table(MODEL, **settings)
print(f"Scored {summary.scored} inputs on the {summary.device}.")
