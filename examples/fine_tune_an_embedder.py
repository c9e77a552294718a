"""Fine-tunes an embedder on questions and the passages that answer them."""

import sparkhf

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"

spark = sparkhf.spark_session()
rows = [(f"What does E{number} mean?", f"Valve {number} is blocked.") for number in range(60)]
pairs = spark.createDataFrame(rows, "question string, passage string")
job = {"task": "feature-extraction", "column": ["question", "passage"]}
training, held_out = pairs.where("question NOT LIKE '%7%'"), pairs.where("question LIKE '%7%'")

before = sparkhf.evaluate(EMBEDDER, input=held_out, **job)
run = sparkhf.train(EMBEDDER, input=training, validation=held_out, batch_size=32, register="search", **job)
print(f"{run.model_uri} has an MRR of {run.metrics['mrr']:.2f}, and had {before.metrics['mrr']:.2f}.")
