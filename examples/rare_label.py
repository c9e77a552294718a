"""Fine-tunes a classifier for a label that few rows have, and lists its most confident mistakes."""

import sparkhf

MODEL = "distilbert/distilbert-base-uncased"

spark = sparkhf.spark_session()
rows = [(f"Where is order {number}?", "web", "normal") for number in range(54)]
rows += [(f"My lawyer will call about order {number}.", "mail", "escalate") for number in range(6)]
tickets = spark.createDataFrame(rows, "text string, channel string, label string")

goal = {"positive_label": "escalate", "threshold": "best_f1", "required_score": 0.6}
run = sparkhf.train(MODEL, input=tickets, validation_fraction=0.4, register="tickets", promote="champion", **goal)
print(f"At {run.threshold:.2f}, the f1 is {run.metrics['f1']:.2f}. Promoted: {run.promotion.promoted}.")

report = sparkhf.evaluate(run.model_uri, input=tickets, by="channel", rows_output="./judged")
print(report.interval, report.confusion["escalate"], report.slices["mail"]["recall"])
judged = spark.read.format("delta").load("./judged")
judged.where("NOT correct").orderBy("prediction.score", ascending=False).select("text", "prediction.label").show(5)
