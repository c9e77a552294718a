"""Looks up and changes versions and aliases in MLflow's model registry."""

import re
from collections.abc import Callable, Container
from typing import Any

from sparkhf.errors import UsageError
from sparkhf.models.mlflow.connection import import_mlflow, mlflow_errors

MODEL_URI = re.compile(r"models:/+(?P<name>[^/@]+)(?:/(?P<version>[^/]+)/?|@(?P<alias>[^/]+))?")
# This tag on a version names the version that had the alias before it. Unity Catalog allows no dot in a tag's name.
REPLACED_TAG = "sparkhf_replaced_{alias}"
NOT_FOUND_CODES = ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND")


class RegisteredModel:
    """A model name in MLflow's registry, with its versions and aliases. It may have no versions yet.

    Raises UsageError if the registry cannot take such a name, or, with `must_exist`, if it has no model of that name.
    """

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
        if self._fetch_model() is None and must_exist:
            raise UsageError(f'The MLflow registry has no model "{name}".')

    def uri(self, version: int) -> str:
        return f"models:/{self.name}/{version}"

    def find_version(self, version: str | int | None = None, alias: str | None = None) -> int:
        """Returns the number of the version that has `alias`, or else of the one that `version` names.

        `version` is a number, a stage or "latest", and by default the latest. Raises UsageError if no version fits.
        """
        if alias is not None:
            return self._find_by_alias(alias)
        if str(version).isdigit():
            return int(self._fetch_version(int(str(version))).version)

        wants_latest = version is None or str(version).lower() == "latest"
        with mlflow_errors(f'list the versions of "{self.name}"'):
            candidates = self._fetch_latest() if wants_latest else self.client.get_latest_versions(self.name, [version])
        if not candidates:
            in_stage = "" if wants_latest else f" in the stage {version}"
            raise UsageError(f'The model "{self.name}" has no version{in_stage}.')
        return max(int(candidate.version) for candidate in candidates)

    def version_with_alias(self, alias: str) -> int | None:
        """Returns the number of the version that has the alias, or None if no version has it."""
        # MLflow's built-in stores call an unknown alias an invalid value.
        error_codes = (*NOT_FOUND_CODES, "INVALID_PARAMETER_VALUE")
        model_version = self._fetch_or_none(
            lambda: self.client.get_model_version_by_alias(self.name, alias), error_codes
        )
        return None if model_version is None else int(model_version.version)

    def add_version(self, model_uri: str) -> int:
        """Registers a logged model as a new version, and returns that version's number."""
        with mlflow_errors(f'register a version of "{self.name}"'):
            return int(self.mlflow.register_model(model_uri, self.name).version)

    def move_alias(self, alias: str, version: int, current: int | None, remember: bool = True) -> None:
        """Moves an alias to `version`.

        Args:
            alias: The alias to move.
            version: The version that gets the alias.
            current: The version that the caller saw with the alias, or None if no version had it. If the alias has
                moved since, UsageError is raised.
            remember: Whether to record that version in a tag on `version`, for a later rollback.
        """
        actual = self.version_with_alias(alias)
        if actual != current:
            raise UsageError(f'"{alias}" moved to version {actual} of "{self.name}" meanwhile. Promote again.')
        with mlflow_errors(f'move the alias "{alias}"'):
            if remember and current is not None:
                tag = REPLACED_TAG.format(alias=alias)
                self.client.set_model_version_tag(self.name, str(version), tag, str(current))
            self.client.set_registered_model_alias(self.name, alias, str(version))

    def previous_version_with_alias(self, version: int, alias: str) -> int | None:
        """Returns the version that `version` took the alias from, or None if none was recorded."""
        previous_version = self._fetch_version(version).tags.get(REPLACED_TAG.format(alias=alias))
        return None if previous_version is None else self.find_version(previous_version)

    def _find_by_alias(self, alias: str) -> int:
        version = self.version_with_alias(alias)
        if version is None:
            aliases = ", ".join(self._fetch_model().aliases) or "none"
            raise UsageError(f'The model "{self.name}" has no alias "{alias}". Its aliases are: {aliases}.')
        return version

    def _fetch_model(self) -> Any:
        """Returns MLflow's record of the registered model, or None if there is none."""
        return self._fetch_or_none(lambda: self.client.get_registered_model(self.name), NOT_FOUND_CODES)

    def _fetch_version(self, version: int) -> Any:
        with mlflow_errors(f"find {self.uri(version)}"):
            return self.client.get_model_version(self.name, str(version))

    def _fetch_latest(self) -> Any:
        """Returns MLflow's records of some versions, among which is the latest."""
        # Unity Catalog lists no latest versions, so there all versions are searched.
        return self._fetch_model().latest_versions or self.client.search_model_versions(f"name = {self.name!r}")

    def _fetch_or_none(self, request: Callable[[], Any], error_codes: Container[str]) -> Any:
        """Returns the result of a request to MLflow, or None if it fails with one of the error codes."""
        with mlflow_errors(f'look up the model "{self.name}"'):
            try:
                return request()
            except self.mlflow.exceptions.MlflowException as error:
                if error.error_code not in error_codes:
                    raise
                return None


def check_alias(alias: str) -> None:
    """Raises UsageError if MLflow would refuse this name for an alias."""
    is_well_formed = re.fullmatch(r"[\w-]{1,200}", alias, re.ASCII)
    is_reserved = re.fullmatch(r"latest|v\d+", alias, re.IGNORECASE)
    if not is_well_formed or is_reserved:
        raise UsageError(
            f'"{alias}" cannot be an alias. MLflow takes letters, digits, _ and -, and keeps "latest" and the likes of '
            '"v2" for itself.'
        )


def pin_version(uri: str) -> str:
    """Returns a URI that will mean the same model even if an alias moves or a version is added."""
    match = MODEL_URI.fullmatch(uri)
    is_logged_model_id = re.fullmatch("models:/m-[0-9a-f]+", uri)
    if not match or is_logged_model_id:
        return uri
    if not (match["version"] or match["alias"]):
        raise UsageError(f"{uri} names no version. Write {uri}/3, {uri}/latest or {uri}@champion.")
    model = RegisteredModel(match["name"])
    return model.uri(model.find_version(match["version"], match["alias"]))
