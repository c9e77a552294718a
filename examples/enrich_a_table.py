"""Keeps several models' predictions in one table."""

import sparkhf

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NER = "dslim/bert-base-NER"

spark = sparkhf.spark_session()
rows = [(1, "Thank you", "Maria Lopez solved it at once."), (2, "Still broken", "Nobody has called me back.")]
tickets = spark.createDataFrame(rows, "id int, subject string, body string")
tickets.write.format("delta").option("delta.enableChangeDataFeed", "true").mode("overwrite").save("./tickets")

predictions = {
    "sentiment": {"model": MODEL, "template": "{subject}\n{body}"},
    "people": {"model": NER, "column": "body", "redact": ["PER"]},
}
summary = sparkhf.score_table(input="./tickets", output="./tickets_enriched", key="id", predictions=predictions)
print({name: prediction.scored for name, prediction in summary.predictions.items()})

enriched = spark.read.format("delta").load("./tickets_enriched")
enriched.select("id", "sentiment.label", "people.redacted").show(truncate=False)
