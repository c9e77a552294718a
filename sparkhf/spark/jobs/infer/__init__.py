"""The scoring job: it finds what changed, scores what has no result yet, and publishes in one commit."""
