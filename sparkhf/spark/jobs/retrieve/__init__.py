"""The retrieve job, which gives each query its nearest rows in a table of embeddings.

Start with job.py. index.py opens the table and its model, and queries.py gives each query a vector.
`sparkhf.spark.udf.vector_search` finds the nearest rows.
"""
