"""The parts of `python -m benchmarks`, which compares sparkhf's UDF with other UDFs around the same model."""
