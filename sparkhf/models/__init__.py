"""Turns a model reference into a local folder of just the files that scoring needs, and a fingerprint."""

from sparkhf.models.resolved import Bundle, resolve

__all__ = ["Bundle", "resolve"]
