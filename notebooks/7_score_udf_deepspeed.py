# Databricks notebook source
# MAGIC %md
# MAGIC # Score with the UDF and DeepSpeed
# MAGIC This notebook scores a column with the DeepSpeed backend.
# MAGIC On a GPU, DeepSpeed's kernels are injected if they give the same results as the plain model.
# MAGIC
# MAGIC The cluster needs sparkhf's wheel as a library. See docs/databricks.md.

# COMMAND ----------

import sparkhf

dbutils.widgets.text("schema", "main.sparkhf", "Catalog and schema")
dbutils.widgets.text("model", "models:/main.sparkhf.classifier@champion", "The model")
schema = dbutils.widgets.get("schema")
model = dbutils.widgets.get("model")

# COMMAND ----------

classify = sparkhf.predict_udf(model, backend="deepspeed")

# COMMAND ----------

texts = spark.table(f"{schema}.labelled_validation")
display(texts.withColumn("prediction", classify("text")).select("text", "prediction.*"))
