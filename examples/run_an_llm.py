"""Starts a server for a language model on the node, and has it answer a prompt for each row of a table."""

import sparkhf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

spark = sparkhf.spark_session()
tickets = [(1, "I was charged twice."), (2, "My parcel has not arrived.")]
spark.createDataFrame(tickets, "id int, body string").write.format("delta").mode("overwrite").save("./tickets")

summary = sparkhf.score_table(
    MODEL,
    server="transformers",
    input="./tickets",
    output="./tickets_answered",
    key="id",
    template="Write a short reply to this customer: {body}",
    generation={"max_new_tokens": 20},
    max_tokens_to_spend=10_000,
)
print(f"Scored {summary.scored} rows, with {summary.input_tokens} tokens in and {summary.output_tokens} out.")
spark.read.format("delta").load("./tickets_answered").select("body", "prediction.text").show(truncate=60)
