"""Makes a small Delta table, scores it with the scoring job, and shows the results."""

import json
import tempfile
from dataclasses import asdict

import sparkhf

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
REVIEWS = [
    "Set up in five minutes, and it has worked perfectly ever since.",
    "The handle came off in my hand on the first day.",
    "A small, clever film with a wonderful last scene.",
    "Two dull hours, and not one good joke.",
    "Not cheap, but worth every penny.",
    "The soup was cold and the waiter was colder.",
    None,
    "A gripping book, beautifully written. " * 200,
]

if __name__ == "__main__":
    spark = sparkhf.spark_session()
    with tempfile.TemporaryDirectory(prefix="sparkhf-demo-") as folder:
        reviews = f"{folder}/reviews"
        scored = f"{folder}/scored"
        spark.createDataFrame(enumerate(REVIEWS), "id int, text string").write.format("delta").save(reviews)
        summary = sparkhf.score_table(model=MODEL, input=reviews, output=scored, column="text")
        fields = ["id", "text", "prediction.label", "prediction.score", "prediction.truncated"]
        spark.read.format("delta").load(scored).orderBy("id").select(fields).show(truncate=64)
    print(json.dumps(asdict(summary)))
