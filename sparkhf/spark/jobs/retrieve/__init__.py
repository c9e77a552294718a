"""The retrieve job, which gives each query its nearest rows in a table of embeddings.

Start with job.py. index.py opens the table and its model, queries.py gives each query a vector, and search.py finds
the nearest rows.
"""
