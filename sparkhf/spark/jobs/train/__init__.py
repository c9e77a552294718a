"""The training job: it reads and shards the data, launches the ranks, and measures and registers the model."""
