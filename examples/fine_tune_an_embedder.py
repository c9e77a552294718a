"""Fine-tunes an embedder on questions and the passages that answer them."""

import sparkhf

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"

spark = sparkhf.spark_session()
systems = {"Falcon": "invoices", "Birch": "holidays", "Quartz": "passwords", "Otter": "parcels", "Tango": "salaries"}
questions = ["What is {}?", "Who runs {}?", "Is {} down?", "Where is {}?", "How do I open {}?", "Help with {}"]
rows = [(text.format(name), f"This system handles {topic}.") for text in questions for name, topic in systems.items()]
training, held_out = (spark.createDataFrame(part, ["question", "passage"]) for part in (rows[:-5], rows[-5:]))
job = {"task": "feature-extraction", "column": ["question", "passage"]}

before = sparkhf.evaluate(EMBEDDER, input=held_out, **job)
run = sparkhf.train(EMBEDDER, input=training, validation=held_out, learning_rate=2e-4, register="search", **job)
print(f"{run.model_uri} has an MRR of {run.metrics['mrr']:.2f}, and had {before.metrics['mrr']:.2f}.")
