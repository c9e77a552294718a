"""Benchmarks of large language models: at an endpoint, at full size in the worker, and as classifiers."""
