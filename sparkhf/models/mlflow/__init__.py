"""Models that MLflow holds: the connection, the registry's versions and aliases, and a logged model's files."""
