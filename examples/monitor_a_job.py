"""Shows what each run of a scoring job did, and logs the runs that did nothing."""

import sparkhf

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

spark = sparkhf.spark_session()
job = {"input": "./reviews", "output": "./reviews_scored", "key": "id", "run_log": "./runs"}

mixed = spark.range(100).selectExpr("id", "if(id % 2 = 0, 'A wonderful film.', 'A dull sequel.') AS text")
mixed.write.format("delta").mode("overwrite").save("./reviews")
sparkhf.score_table(MODEL, **job)
sparkhf.score_table(MODEL, **job)  # There is nothing to do.

# A fault upstream puts the same text into every new row.
broken = spark.range(100, 200).selectExpr("id", "'Error 500' AS text")
broken.write.format("delta").mode("append").save("./reviews")
print(sparkhf.score_table(MODEL, **job).warnings)

sparkhf.history("./reviews_scored").select("version", "scored", "reused", "label_shares").show(truncate=False)
spark.read.format("delta").load("./runs").orderBy("time").select("time", "status", "scored").show()
