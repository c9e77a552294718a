"""Scores a folder of text files, with a row for each file."""

from pathlib import Path

import sparkhf

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

Path("letters").mkdir(exist_ok=True)
Path("letters/praise.txt").write_text("Thank you for the wonderful service.")
Path("letters/complaint.txt").write_text("The parcel arrived late, and the lamp was broken.")

sparkhf.score_table(MODEL, input="./letters", output="./letters_scored", key="path", long_text="window")

scored = sparkhf.spark_session().read.format("delta").load("./letters_scored")
scored.select("path", "prediction.label").show(truncate=False)
