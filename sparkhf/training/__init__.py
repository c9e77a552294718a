"""The part of a fine-tuning run that each rank executes. Nothing in this package imports Spark."""
