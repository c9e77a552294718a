"""Labelled rows in Spark: reading a label column, splitting and sharding the rows, and measuring a model on them."""
