"""Keeps a table of predictions up to date, and scores only what has changed."""

import sparkhf

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

spark = sparkhf.spark_session()
reviews = spark.createDataFrame([(1, "A wonderful film."), (2, "A dull sequel.")], "id int, text string")
reviews.write.format("delta").option("delta.enableChangeDataFeed", "true").mode("overwrite").save("./reviews")

summary = sparkhf.score_table(MODEL, input="./reviews", output="./reviews_scored", key="id")
print(f"Scored {summary.scored} rows, read from the {summary.read}.")

new_review = spark.createDataFrame([(3, "Worth every penny.")], "id int, text string")
new_review.write.format("delta").mode("append").save("./reviews")

summary = sparkhf.score_table(MODEL, input="./reviews", output="./reviews_scored", key="id")
print(f"Scored {summary.scored} row, read from the {summary.read}.")
spark.read.format("delta").load("./reviews_scored").select("id", "text", "prediction.label").show()
