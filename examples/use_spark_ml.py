"""Uses a model as a stage of a Spark ML pipeline, and saves and loads that pipeline."""

from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.feature import SQLTransformer

import sparkhf

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

spark = sparkhf.spark_session()
reviews = spark.createDataFrame([("  A wonderful film. ",), ("A dull sequel.",)], "body string")

cleaner = SQLTransformer(statement="SELECT *, trim(body) AS text FROM __THIS__")
classifier = sparkhf.Transformer(MODEL, inputCols="text", outputCol="sentiment")
Pipeline(stages=[cleaner, classifier]).fit(reviews).write().overwrite().save("./sentiment_pipeline")

PipelineModel.load("./sentiment_pipeline").transform(reviews).select("text", "sentiment.label").show()
