"""Scores in a lower precision, on a GPU if there is one, and reports what really ran."""

import sparkhf

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

spark = sparkhf.spark_session()
reviews = spark.createDataFrame([(1, "A wonderful film."), (2, "A dull sequel.")], "id int, text string")

# In a scheduled job, set device="cuda", so that a missing GPU is an error.
summary = sparkhf.score_table(MODEL, input=reviews, output="./fast_scores", key="id", precision="fast", device="auto")
print(f"It ran on the {summary.device}, in {summary.precision}, with the backend {summary.backend}.")
