"""Fine-tunes a classifier, registers it in MLflow, and scores with the registered version."""

import sparkhf

MODEL = "distilbert/distilbert-base-uncased"

spark = sparkhf.spark_session()
rows = [(f"You have won prize number {number}!", "spam") for number in range(12)]
rows += [(f"The meeting has moved to room {number}.", "ham") for number in range(12)]
mail = spark.createDataFrame(rows, "text string, label string")

run = sparkhf.train(MODEL, input=mail, validation_fraction=0.25, batch_size=4, learning_rate=1e-4, register="spam")
print(run.model_uri, run.metrics)

is_spam = sparkhf.predict_udf(run.model_uri)
mail.select("text", is_spam("text").label.alias("predicted")).show(3, truncate=False)
