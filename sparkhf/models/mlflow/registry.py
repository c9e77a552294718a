"""Versions and aliases in MLflow's model registry."""

import re
from collections.abc import Callable, Container
from typing import Any

from sparkhf.errors import UsageError
from sparkhf.models.mlflow.connection import import_mlflow, mlflow_errors

MODEL_URI = re.compile(r"models:/+(?P<name>[^/@]+)(?:/(?P<version>[^/]+)/?|@(?P<alias>[^/]+))?")
# On a version: the one that held the alias before it. Unity Catalog allows no dot in a tag's name.
REPLACED_TAG = "sparkhf_replaced_{alias}"
ABSENT = ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND")


class RegisteredModel:
    """A name in the registry, which may have no versions yet."""

    def __init__(self, name: str, must_exist: bool = True) -> None:
        self.mlflow = import_mlflow(must_exist)
        self.name = name
        if not name.strip() or re.search("[/:@]", name):
            raise UsageError(f'"{name}" cannot name a registered model: a name is not empty, and has none of / : @.')
        in_unity_catalog = self.mlflow.get_registry_uri().startswith(("databricks-uc", "uc:"))
        if in_unity_catalog and not re.fullmatch(r"[^.\s]+\.[^.\s]+\.[^.\s]+", name):
            raise UsageError(f'Unity Catalog wants a name of three parts, catalog.schema.model, and not "{name}".')
        with mlflow_errors("open its registry"):
            self.client = self.mlflow.MlflowClient()
        if self._entry() is None and must_exist:
            raise UsageError(f'The MLflow registry has no model "{name}".')

    def _entry(self) -> Any:
        return self._or_none(lambda: self.client.get_registered_model(self.name), ABSENT)

    def _or_none(self, look_up: Callable[[], Any], codes: Container[str]) -> Any:
        with mlflow_errors(f'look up the model "{self.name}"'):
            try:
                return look_up()
            except self.mlflow.exceptions.MlflowException as error:
                if error.error_code not in codes:
                    raise
                return None

    def uri(self, version: int) -> str:
        return f"models:/{self.name}/{version}"

    def _version(self, version: int) -> Any:
        with mlflow_errors(f"find {self.uri(version)}"):
            return self.client.get_model_version(self.name, str(version))

    def find(self, version: str | int | None = None, alias: str | None = None) -> int:
        """The number of the version that has this alias, number or stage; by default the newest."""
        if alias is not None:
            if (holder := self.version_with_alias(alias)) is None:
                known = ", ".join(self._entry().aliases) or "none"
                raise UsageError(f'The model "{self.name}" has no alias "{alias}". Its aliases are: {known}.')
            return holder
        if str(version).isdigit():
            return int(self._version(int(str(version))).version)
        newest = version is None or str(version).lower() == "latest"
        with mlflow_errors(f'list the versions of "{self.name}"'):
            if newest and not (entries := self._entry().latest_versions):
                entries = self.client.search_model_versions(f"name = {self.name!r}")  # Unity Catalog lists none
            elif not newest:
                entries = self.client.get_latest_versions(self.name, [version])
        if not entries:
            raise UsageError(f'The model "{self.name}" has no version{"" if newest else f" in the stage {version}"}.')
        return max(int(entry.version) for entry in entries)

    def version_with_alias(self, alias: str) -> int | None:
        # MLflow's own stores call an unknown alias an invalid value.
        codes = (*ABSENT, "INVALID_PARAMETER_VALUE")
        entry = self._or_none(lambda: self.client.get_model_version_by_alias(self.name, alias), codes)
        return None if entry is None else int(entry.version)

    def add_version(self, model_uri: str) -> int:
        with mlflow_errors(f'register a version of "{self.name}"'):
            return int(self.mlflow.register_model(model_uri, self.name).version)

    def move(self, alias: str, version: int, holder: int | None, remember: bool = True) -> None:
        """Gives `version` the alias, provided that `version_with_alias` still has it."""
        if (now := self.version_with_alias(alias)) != holder:
            raise UsageError(f'"{alias}" moved to version {now} of "{self.name}" meanwhile. Promote again.')
        with mlflow_errors(f'move the alias "{alias}"'):
            if remember and holder is not None:
                self.client.set_model_version_tag(
                    self.name, str(version), REPLACED_TAG.format(alias=alias), str(holder)
                )
            self.client.set_registered_model_alias(self.name, alias, str(version))

    def replaced_by(self, version: int, alias: str) -> int | None:
        """The version that `version` took the alias from."""
        replaced = self._version(version).tags.get(REPLACED_TAG.format(alias=alias))
        return None if replaced is None else self.find(replaced)


def check_alias(alias: str) -> None:
    if not re.fullmatch(r"[\w-]{1,200}", alias, re.ASCII) or re.fullmatch(r"latest|v\d+", alias, re.IGNORECASE):
        raise UsageError(
            f'"{alias}" cannot be an alias. MLflow takes letters, digits, _ and -, and keeps "latest" and the likes of '
            '"v2" for itself.'
        )


def pin_version(uri: str) -> str:
    """A URI that will mean the same model even if an alias moves."""
    parts = MODEL_URI.fullmatch(uri)
    if not parts or re.fullmatch("models:/m-[0-9a-f]+", uri):
        return uri
    if not (parts["version"] or parts["alias"]):
        raise UsageError(f"{uri} names no version. Write {uri}/3, {uri}/latest or {uri}@champion.")
    model = RegisteredModel(parts["name"])
    return model.uri(model.find(parts["version"], parts["alias"]))
