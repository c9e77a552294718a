"""Runs what sentence-transformers saves with an embedder or a reranker: its prompts, its template and its modules."""
