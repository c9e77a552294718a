"""The soak test, which kills the scoring job's processes at random moments: `python -m benchmarks.soak`."""
