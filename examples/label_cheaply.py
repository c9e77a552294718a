"""Has a small model answer for a large one wherever the two are proven to agree, and labels a table with both."""

import sparkhf

MODEL = "google/flan-t5-base"
STUDENT = "sentence-transformers/all-MiniLM-L6-v2"

spark = sparkhf.spark_session()
forms = ["I was charged twice for order {}.", "Parcel {} has not arrived.", "The app crashes with error {}."]
tickets = spark.createDataFrame([(n, forms[n % 3].format(n)) for n in range(2000)], "id long, body string")

teacher = {"model": MODEL, "labels": ["billing", "delivery", "software"]}
run = sparkhf.distill(**teacher, student=STUDENT, input=tickets, column="body", rows=300, register="labeller")
print(f"The student answers {run.student_share:.0%}, and the agreement is at least {run.agreement_bound:.1%}.")

summary = sparkhf.score_table(run.model_uri, input=tickets, output="./topics", key="id", audit=0.01)
print(f"Audited {summary.audited} rows. The agreement is {summary.audit_agreement}.")
spark.read.format("delta").load("./topics").groupBy("prediction.label", "prediction.answered_by").count().show()
