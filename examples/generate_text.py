"""Fills a prompt from two columns, and has a language model choose one of three answers."""

import sparkhf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

spark = sparkhf.spark_session()
mail = spark.createDataFrame(
    [("Invoice", "I was charged twice."), ("Parcel", "It has not arrived.")], "subject string, body string"
)

topic = sparkhf.predict_udf(
    MODEL,
    template="Subject: {subject}\n{body}\nIs this about billing, delivery or something else?",
    choices=["billing", "delivery", "something else"],
)
mail.select("subject", topic("subject", "body").text.alias("topic")).show()
