"""The settings for a model that runs in an OpenAI-compatible server: at an endpoint, or on each node."""

import shlex
from typing import Annotated
from urllib.parse import parse_qs, urlsplit

from pydantic import AfterValidator, Field, SecretStr, model_validator

from sparkhf.errors import UsageError
from sparkhf.settings.model import ModelSettings, is_mlflow_uri

# This value of "endpoint" stands for the serving endpoints of the session's own workspace.
DATABRICKS = "databricks"
KNOWN_SERVERS = ("vllm", "transformers")
DEFAULT_CONCURRENCY = 16
MAX_CONCURRENCY = 4096
# These settings mean something only where requests are sent.
REQUEST_SETTINGS = ("max_concurrency", "requests_per_minute", "tokens_per_minute", "request_timeout")
# These say how sparkhf's own engine runs a model, which a server decides for itself.
ENGINE_SETTINGS = ("precision", "backend", "kernel_inject", "max_length", "launcher", "tensor_parallel")
# These are about the model's files and the nodes' hardware, of which an endpoint needs neither.
FILE_SETTINGS = ("token", "tokenizer", "trust_remote_code", "device")
API_KEY_HELP = "the endpoint's key; by default OPENAI_API_KEY on the driver or, for Databricks, the session's login"


def check_endpoint(endpoint: str) -> str:
    """Returns the value of "endpoint". Raises ValueError unless it is a base URL that holds no secret."""
    if endpoint.lower() == DATABRICKS:
        return DATABRICKS
    url = urlsplit(endpoint)
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError(f'Give a URL such as "http://host:8000/v1", or "{DATABRICKS}"')
    if "@" in url.netloc or parse_qs(url.query, keep_blank_values=True).keys() - {"api-version"}:
        raise ValueError('A URL is shown in messages, so it takes no login and no query. A key goes in "api_key"')
    if url.path.rstrip("/").endswith(("/completions", "/embeddings", "/invocations")):
        raise ValueError('Give the base URL, which usually ends in "/v1", or in "/serving-endpoints" on Databricks')
    return endpoint


def _check_server(server: str) -> str:
    if server.startswith(("http://", "https://")):
        raise ValueError('The URL of a server that runs already goes in "endpoint"')
    if server not in KNOWN_SERVERS and not ("{model}" in server and "{port}" in server):
        raise ValueError('Give "vllm", "transformers", or a command with {model} and {port} in it')
    shlex.split(server)  # This refuses a quote that is not closed.
    return server


Endpoint = Annotated[str, AfterValidator(check_endpoint)]
Server = Annotated[str, AfterValidator(_check_server)]


def settings_without_effect(has_endpoint: bool, has_server: bool) -> tuple[str, ...]:
    """Returns the names of the settings that do not apply to a model that runs in that way."""
    if has_endpoint:
        return (*ENGINE_SETTINGS, *FILE_SETTINGS)
    return (*(ENGINE_SETTINGS if has_server else REQUEST_SETTINGS), "api_key")


class RemoteSettings(ModelSettings):
    """The settings of a model that may also run in a server. Without "endpoint" or "server", it runs in the worker."""

    endpoint: Endpoint | None = Field(
        None,
        description='the base URL of an OpenAI-compatible server that has the model, or "databricks" for the '
        "workspace's serving endpoints",
    )
    api_key: SecretStr | None = Field(None, description=API_KEY_HELP)
    server: Server | None = Field(
        None,
        description='start a server for the model on each node or GPU: "vllm", "transformers", or a command with '
        "{model} and {port}",
    )
    max_concurrency: int | None = Field(
        None,
        gt=0,
        le=MAX_CONCURRENCY,
        description=f"the most requests in flight, over all tasks; by default {DEFAULT_CONCURRENCY} for an endpoint",
    )
    requests_per_minute: int | None = Field(None, gt=0, description="the most requests in a minute, over all tasks")
    tokens_per_minute: int | None = Field(
        None, gt=0, description="the most tokens in a minute, in and out together, over all tasks"
    )
    request_timeout: float = Field(
        300, gt=0, le=86_400, description="the seconds after which a request with no reply is tried again"
    )

    @property
    def is_remote(self) -> bool:
        """Whether a server runs the model, and not sparkhf's own engine."""
        return self.endpoint is not None or self.server is not None

    @property
    def concurrency(self) -> int | None:
        """The most requests in flight, or None for no limit."""
        return self.max_concurrency or (DEFAULT_CONCURRENCY if self.endpoint else None)

    @property
    def may_be_cascade(self) -> bool:
        """Whether the model may have a student, and a teacher in a server. That shows only once it is opened."""
        return is_mlflow_uri(self.model)

    @property
    def is_for_one_model(self) -> bool:
        """Whether all settings are known to be one model's. If not, each model is checked with its part of them."""
        return not (self.may_be_cascade or getattr(self, "predictions", None))

    @model_validator(mode="after")
    def _check_way_of_running(self) -> "RemoteSettings":
        if self.endpoint and self.server:
            raise ValueError('Give "endpoint" for a server that is running, or "server" to start one, and not both.')
        if self.is_for_one_model:
            self.check_all_apply()
        return self

    def check_all_apply(self) -> None:
        """Raises UsageError for a setting that has no effect on a model that runs in this way."""
        fields = type(self).model_fields
        for name in settings_without_effect(bool(self.endpoint), bool(self.server)):
            if name in fields and getattr(self, name) != fields[name].default:
                raise UsageError(self._explain_no_effect(name))

    def _explain_no_effect(self, name: str) -> str:
        if name == "api_key":
            return '"api_key" applies only with "endpoint". The Hugging Face hub takes "token".'
        if name == "token":
            return '"token" is for the Hugging Face hub. An endpoint takes "api_key".'
        if not self.is_remote:
            return f'"{name}" applies only with "endpoint" or "server".'
        way = "endpoint" if self.endpoint else "server"
        return f'"{name}" does not go with "{way}", since the server decides how the model runs.'


class UdfSettings(RemoteSettings):
    """The settings of `predict_udf`."""

    deterministic: bool = Field(
        True,
        description="false keeps Spark from running the model twice on a row, as it may for a filter; with "
        '"endpoint" or "server" it is false unless it is given',
    )
