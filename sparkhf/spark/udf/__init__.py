"""Runs a model as a pandas UDF: how its files reach the workers, what runs there, and what they report back."""
