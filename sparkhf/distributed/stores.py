"""Connects Python to the object store that a URI names, through pyarrow, and with the S3 settings that Spark has."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

S3_SCHEMES = ("s3", "s3a", "s3n")
# For each argument of pyarrow's S3FileSystem, this is the setting of Hadoop's S3A, after "fs.s3a.".
S3A_SETTINGS = {
    "endpoint_override": "endpoint",
    "region": "endpoint.region",
    "access_key": "access.key",
    "secret_key": "secret.key",
    "session_token": "session.token",
}


def is_uri(reference: str) -> bool:
    return bool(re.match(r"[A-Za-z][\w+.-]+:/", reference))


def open_store(uri: str, hadoop_setting: Callable[[str], str | None]) -> tuple[Any, str]:
    """Returns the pyarrow file system that serves a URI, and the path within it. The file system can be pickled.

    `hadoop_setting` gives the value of one of the session's Hadoop settings. What those leave open, pyarrow takes from
    the environment and from the machine's role, on each node. Raises ValueError or OSError if it knows no such store.
    """
    from pyarrow import fs

    scheme, _, path = uri.partition("://")
    if scheme.lower() not in S3_SCHEMES:
        return fs.FileSystem.from_uri(uri)
    bucket = path.partition("/")[0]

    def s3a_setting(name: str) -> str | None:
        return hadoop_setting(f"fs.s3a.bucket.{bucket}.{name}") or hadoop_setting(f"fs.s3a.{name}")

    arguments = {argument: value for argument, name in S3A_SETTINGS.items() if (value := s3a_setting(name))}
    endpoint = arguments.get("endpoint_override") or os.environ.get("AWS_ENDPOINT_URL", "")
    if endpoint:
        default_scheme = "http" if s3a_setting("connection.ssl.enabled") == "false" else "https"
        arguments["endpoint_override"] = endpoint if "://" in endpoint else f"{default_scheme}://{endpoint}"
    host = urlsplit(arguments.get("endpoint_override", "https://s3.amazonaws.com")).hostname or ""
    if "region" not in arguments and host.endswith(".amazonaws.com"):
        arguments["region"] = fs.resolve_s3_region(bucket)
    return fs.S3FileSystem(**arguments), path
