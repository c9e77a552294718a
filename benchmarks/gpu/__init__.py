"""The parts of `python -m benchmarks.gpu`. They need no package but torch and transformers."""
