"""The steps of docs/tutorial.md as one script. It writes its tables and MLflow's store into the working directory."""

import sparkhf

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

spark = sparkhf.spark_session()
reviews = spark.createDataFrame(
    [(1, "A wonderful film."), (2, "A dull, lifeless sequel."), (3, None)], "id int, text string"
)
reviews.write.format("delta").mode("overwrite").save("./reviews")

sentiment = sparkhf.predict_udf(MODEL)
reviews.withColumn("prediction", sentiment("text")).select("text", "prediction.label", "prediction.score").show()

first = sparkhf.score_table(MODEL, input="./reviews", output="./reviews_scored", key="id")
print(f"The first run scored {first.scored} of {first.rows} rows.")

new_review = spark.createDataFrame([(4, "Worth every penny.")], "id int, text string")
new_review.write.format("delta").mode("append").save("./reviews")
second = sparkhf.score_table(MODEL, input="./reviews", output="./reviews_scored", key="id")
print(f"The second run scored {second.scored} of {second.rows} rows.")

SENTENCES = {"billing": "I was charged twice for the {}.", "delivery": "The {} has still not arrived."}
PRODUCTS = ["lamp", "chair", "kettle", "desk", "rug", "phone", "book", "clock", "coat", "mirror", "sofa", "fan"]
tickets = spark.createDataFrame(
    [(product, sentence.format(product), topic) for topic, sentence in SENTENCES.items() for product in PRODUCTS],
    "product string, text string, label string",
)
run = sparkhf.train(
    MODEL,
    input=tickets.where("product NOT IN ('sofa', 'fan')"),
    validation=tickets.where("product IN ('sofa', 'fan')"),
    batch_size=4,
    learning_rate=1e-4,
    register="topics",
    promote="champion",
)
print(f"{run.model_uri} has an accuracy of {run.metrics['accuracy']:.0%}.")

topic = sparkhf.predict_udf("models:/topics@champion")
inbox = spark.createDataFrame([("My parcel has not arrived.",)], "text string")
inbox.select("text", topic("text").label.alias("topic")).show(truncate=False)
