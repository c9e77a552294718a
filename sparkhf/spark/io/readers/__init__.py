"""Reads input that is not a table yet: CSV, JSON and Parquet files, folders of documents, and hub datasets."""
