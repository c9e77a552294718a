"""Trains with two learning rates side by side, and logs the better model."""

import sparkhf

MODEL = "distilbert/distilbert-base-uncased"

spark = sparkhf.spark_session()
rows = [(f"You have won prize number {number}!", "spam") for number in range(12)]
rows += [(f"The meeting has moved to room {number}.", "ham") for number in range(12)]
mail = spark.createDataFrame(rows, "text string, label string")

search = {"learning_rate": [1e-6, 1e-4]}
run = sparkhf.tune(MODEL, input=mail, validation_fraction=0.25, batch_size=4, epochs=2, search=search)
for trial in run.trials:
    print(trial.settings, trial.status, trial.score)
print(f"The best trial had {run.best}, and its model is {run.model_uri}.")
