"""Checks on a sample of a table whether a faster precision keeps a model's answers."""

import sparkhf

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

spark = sparkhf.spark_session()
texts = [(f"Part {number} was {word}.",) for number in range(50) for word in ("wonderful", "dull")]
reviews = spark.createDataFrame(texts, "text string")

report = sparkhf.compare(MODEL, input=reviews, rows=80, candidate_settings={"precision": "fast"})
print(f"They agree on {report.agreement:.0%} of {report.rows} rows, and on at least {report.interval[0]:.0%} of all.")
print(report.transitions, report.rows_per_second)
report.differences.select("text", "model_result.label", "candidate_result.label").show(5)
