"""Benchmarks of indexing documents and of searching the index: `python -m benchmarks.documents`."""
