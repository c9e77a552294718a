"""The schemas that users give for a result, as Spark types or as JSON Schema."""
