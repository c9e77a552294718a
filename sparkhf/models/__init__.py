"""Turns a model reference into a local folder of just the files that scoring needs, and a fingerprint."""

from sparkhf.models.resolved import ResolvedModel, resolve_model

__all__ = ["ResolvedModel", "resolve_model"]
