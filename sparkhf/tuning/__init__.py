"""Hyperparameter search with Optuna: the search space, and which trials run and stop."""
