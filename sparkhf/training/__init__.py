"""One process's share of a fine-tuning run. Nothing here knows of Spark."""
