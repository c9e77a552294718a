# Databricks notebook source
# MAGIC %md
# MAGIC # Train with Horovod and DeepSpeed
# MAGIC This notebook fine-tunes a classifier on a Dedicated cluster, and registers it.
# MAGIC The new version gets the alias `champion` if it beats the version that has that alias.
# MAGIC If the cell is stopped, run it again: training resumes from its last checkpoint.
# MAGIC ZeRO-2 shards the optimizer state and the gradients over the ranks.
# MAGIC
# MAGIC The cluster needs sparkhf's wheel as a library, and Horovod from the init script. See docs/databricks.md.

# COMMAND ----------

import sparkhf

dbutils.widgets.text("schema", "main.sparkhf", "Catalog and schema")
dbutils.widgets.text("base_model", "distilbert/distilbert-base-uncased", "The model to fine-tune")
dbutils.widgets.text("workers", "2", "The number of workers (ranks)")
dbutils.widgets.text("work_dir", "/Volumes/main/sparkhf/sparkhf/work", "A folder that all nodes share")
schema = dbutils.widgets.get("schema")
base_model = dbutils.widgets.get("base_model")
workers = dbutils.widgets.get("workers")
work_dir = dbutils.widgets.get("work_dir")

# COMMAND ----------

run = sparkhf.train(
    base_model,
    input=f"{schema}.labelled_train",
    validation=f"{schema}.labelled_validation",
    launcher="horovod",
    deepspeed="zero2",
    workers=workers,
    work_dir=work_dir,
    register=f"{schema}.classifier",
    promote="champion",
)

# COMMAND ----------

print(run.model_uri, run.metrics, run.promotion)
