"""Finds an endpoint's URL and key, on the driver. A key goes to the endpoint that it is meant for, and to no other."""

import os
from typing import Any
from urllib.parse import urlsplit

from sparkhf.engine.remote.connection import Endpoint
from sparkhf.errors import UsageError, first_line, require
from sparkhf.settings.remote import DATABRICKS, RemoteSettings

SERVING_PATH = "/serving-endpoints"


def find_endpoint(settings: RemoteSettings) -> Endpoint:
    """Returns the endpoint that the settings name. A Databricks login expires, so a long job calls this again."""
    url = settings.endpoint
    assert url
    key = settings.api_key.get_secret_value() if settings.api_key else None
    if url == DATABRICKS:
        workspace = _open_workspace()
        url = workspace.host.rstrip("/") + SERVING_PATH
        key = key or _session_token(workspace)
    elif key is None and (workspace := _own_workspace(url)):
        key = _session_token(workspace)
    elif key is None:
        key = os.environ.get("OPENAI_API_KEY")
    return Endpoint(url, settings.model, _check_key(key))


def _check_key(key: str | None) -> str | None:
    """Returns the key without the white space that a file of secrets leaves around it, or None if it is empty."""
    key = (key or "").strip()
    if not (key.isascii() and key.isprintable()):
        # An HTTP library would quote the whole key in its error.
        raise UsageError("The endpoint's key has a line break or another character that no key has.")
    return key or None


def _open_workspace() -> Any:
    """Returns the Databricks SDK's configuration for the login of this session or profile."""
    require("databricks", f'endpoint="{DATABRICKS}"', extra="endpoint")
    from databricks.sdk.config import Config

    try:
        return Config()
    except ValueError as error:
        raise UsageError(
            f"There is no Databricks login here: {first_line(error).partition('. Config:')[0]}. Give the workspace's "
            f'URL with "{SERVING_PATH}" as "endpoint", and a token as "api_key".'
        ) from None


def _own_workspace(url: str) -> Any:
    """Returns the session's workspace if the URL is that of its serving endpoints, and otherwise None."""
    parts = urlsplit(url)
    if parts.path.rstrip("/") != SERVING_PATH:
        return None
    try:
        workspace = _open_workspace()
    except UsageError:
        return None
    return workspace if urlsplit(workspace.host)[:2] == (parts.scheme, parts.netloc.lower()) else None


def _session_token(workspace: Any) -> str:
    return workspace.authenticate()["Authorization"].removeprefix("Bearer ")
