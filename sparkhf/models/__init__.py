"""Turns a model reference into a local folder of just the files that scoring needs, and a fingerprint."""

from sparkhf.models.bundle import Bundle, resolve

__all__ = ["Bundle", "resolve"]
