# Databricks notebook source
# MAGIC %md
# MAGIC # Score across Horovod ranks, with DeepSpeed
# MAGIC This notebook brings a table of predictions up to date, on a Dedicated cluster.
# MAGIC When you run it again, it scores only the rows that are new.
# MAGIC
# MAGIC The cluster needs sparkhf's wheel as a library, and Horovod from the init script. See docs/databricks.md.

# COMMAND ----------

import sparkhf

dbutils.widgets.text("schema", "main.sparkhf", "Catalog and schema")
dbutils.widgets.text("model", "models:/main.sparkhf.classifier@champion", "The model")
dbutils.widgets.text("workers", "2", "The number of workers (ranks)")
dbutils.widgets.text("work_dir", "/Volumes/main/sparkhf/sparkhf/work", "A folder that all nodes share")
schema = dbutils.widgets.get("schema")
model = dbutils.widgets.get("model")
workers = dbutils.widgets.get("workers")
work_dir = dbutils.widgets.get("work_dir")

# COMMAND ----------

summary = sparkhf.score_table(
    model,
    input=f"{schema}.labelled_validation",
    output=f"{schema}.scored_horovod_deepspeed",
    launcher="horovod",
    backend="deepspeed",
    workers=workers,
    work_dir=work_dir,
)
print(summary)

# COMMAND ----------

display(spark.table(summary.output).select("text", "prediction.*"))
