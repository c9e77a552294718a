"""Measures a registered model on labelled rows, and gives it the alias that scoring jobs read."""

import sparkhf

MODEL = "distilbert/distilbert-base-uncased"

spark = sparkhf.spark_session()
rows = [(f"You have won prize number {number}!", "spam") for number in range(12)]
rows += [(f"The meeting has moved to room {number}.", "ham") for number in range(12)]
mail = spark.createDataFrame(rows, "text string, label string")
mail.write.format("delta").mode("overwrite").save("./labelled_mail")
run = sparkhf.train(MODEL, input="./labelled_mail", validation_fraction=0.25, epochs=1, register="mail")

report = sparkhf.evaluate(run.model_uri, input="./labelled_mail")
print(f"On {report.rows} rows, the accuracy is {report.metrics['accuracy']:.0%}.")

promotion = sparkhf.promote("mail", version=run.version, alias="champion")
print(f"Version {promotion.version} was promoted: {promotion.promoted}.")
