"""Adds a model's predictions to a DataFrame, in Python and in SQL."""

import sparkhf

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

spark = sparkhf.spark_session()
reviews = spark.createDataFrame([(1, "A wonderful film."), (2, "A dull sequel."), (3, None)], "id int, text string")

sentiment = sparkhf.predict_udf(MODEL)
scored = reviews.withColumn("prediction", sentiment("text"))
scored.select("id", "prediction.label", "prediction.score", "prediction.error").show()

spark.udf.register("sentiment", sentiment)
spark.sql("SELECT sentiment('A lovely film').label AS label").show()
