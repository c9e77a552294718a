# Databricks notebook source
# MAGIC %md
# MAGIC # Prepare data
# MAGIC This notebook turns files with the columns `text` and `label` into Delta tables for training and validation.
# MAGIC
# MAGIC The cluster needs sparkhf's wheel as a library. See docs/databricks.md.

# COMMAND ----------

import sparkhf

dbutils.widgets.text("schema", "main.sparkhf", "Catalog and schema")
dbutils.widgets.text("files", "/Volumes/main/sparkhf/sparkhf/labelled", "Labelled files, or a hub dataset")
dbutils.widgets.text("work_dir", "/Volumes/main/sparkhf/sparkhf/work", "A folder that all nodes share")
schema = dbutils.widgets.get("schema")
files = dbutils.widgets.get("files")
work_dir = dbutils.widgets.get("work_dir")

# COMMAND ----------

prepared = sparkhf.prepare(input=files, output=f"{schema}.labelled", work_dir=work_dir)

# COMMAND ----------

display(spark.table(prepared.tables["train"]).groupBy("label").count())
