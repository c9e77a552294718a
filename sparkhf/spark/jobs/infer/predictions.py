"""The *predictions* of a job. Each is a model with its settings, whose results fill one column of the output.

A job without the setting "predictions" has a single one, which is named by "output_column".
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from sparkhf.engine.specify import requested_backend
from sparkhf.errors import UsageError, prefixed_errors
from sparkhf.settings.distilling import DistillSettings
from sparkhf.settings.remote import REQUEST_SETTINGS, settings_without_effect
from sparkhf.settings.scoring import SETTINGS_OF_A_RUN, InferSettings
from sparkhf.spark.io.cells import default_columns
from sparkhf.spark.io.tables import Input
from sparkhf.spark.udf.models import CheckedModel
from sparkhf.tasks.base import Columns
from sparkhf.tasks.options import split_settings

# Both say what a model reads, so a prediction that has either takes neither from the settings beside it.
INPUT_SETTINGS = {"column", "template"}

ReadingSettings = TypeVar("ReadingSettings", InferSettings, DistillSettings)


@dataclass(frozen=True)
class PredictionRequest:
    """A prediction as the user asked for it.

    Attributes:
        settings: The job's settings, overridden by the prediction's own. Their "output_column" is its name, and their
            "where" is the job's.
        task_options: The options of its task, not yet validated.
        where: The prediction's own condition, if it has one.
        is_listed: Whether it is an entry of the setting "predictions".
        warns_of_shifts: Whether a run warns if its labels' shares are unlike those of earlier runs.
    """

    settings: InferSettings
    task_options: Mapping[str, Any]
    where: str | None = None
    is_listed: bool = False
    warns_of_shifts: bool = True

    @property
    def name(self) -> str:
        return self.settings.output_column

    @property
    def message_prefix(self) -> str:
        """What a message about this prediction starts with, so that the user can tell it from the others."""
        return _message_prefix(self.name) if self.is_listed else ""


@dataclass(frozen=True)
class Prediction:
    """A request whose model is open, and whose settings name the columns that it reads."""

    request: PredictionRequest
    model: CheckedModel

    @property
    def name(self) -> str:
        return self.request.name

    @property
    def settings(self) -> InferSettings:
        return self.request.settings


def parse_requests(given: Mapping[str, Any]) -> tuple[InferSettings, list[PredictionRequest]]:
    """Returns the job's checked settings, and its predictions. There are none if it only drops some."""
    settings, task_options = split_settings(InferSettings, given)
    if settings.predictions is not None:
        requests = [_parse_listed(name, own, given) for name, own in settings.predictions.items()]
    else:
        requests = [] if settings.model is None else [PredictionRequest(settings, task_options)]
    _check_server_settings_are_used(settings, requests)
    dropped = {name.lower() for name in settings.drop_predictions}
    for request in requests:
        if request.name.lower() in dropped:
            raise UsageError(f'"drop_predictions" names "{request.name}", which this run is also to write.')
        with prefixed_errors(request.message_prefix):
            requested_backend(request.settings)  # This refuses settings that do not suit the backend.
    return settings, requests


def _parse_listed(name: str, own: Mapping[str, Any], job_values: Mapping[str, Any]) -> PredictionRequest:
    """Returns an entry of "predictions". A null among its `own` settings takes back the one that stands beside it."""
    with prefixed_errors(_message_prefix(name)):
        if misplaced := sorted(own.keys() & SETTINGS_OF_A_RUN):
            raise UsageError(f'"{misplaced[0]}" is a setting of the whole run. Put it beside "predictions".')
        where = own.get("where")
        if where is not None and not (isinstance(where, str) and where.strip()):
            raise UsageError('"where" must be a SQL condition, as text.')
        not_inherited = {"predictions", "drop_predictions", *(INPUT_SETTINGS if own.keys() & INPUT_SETTINGS else ())}
        not_inherited |= _settings_of_other_ways(own, job_values)
        values = {setting: value for setting, value in job_values.items() if setting not in not_inherited}
        values |= {setting: value for setting, value in own.items() if setting != "where"}
        values = {setting: value for setting, value in values.items() if value is not None}
        settings, task_options = split_settings(InferSettings, {**values, "output_column": name})
    return PredictionRequest(settings, task_options, where, is_listed=True)


def _settings_of_other_ways(own: Mapping[str, Any], job_values: Mapping[str, Any]) -> set[str]:
    """Returns the settings that a prediction does not inherit, since they are for models that run elsewhere."""
    ways = own if own.get("endpoint") or own.get("server") else {**job_values, **own}
    names = {*settings_without_effect(bool(ways.get("endpoint")), bool(ways.get("server")))}
    if ways is own:
        names |= {"endpoint", "server"}
    if ways.get("endpoint") or ways.get("server"):
        names |= {"workers", "interfaces"}
    # A key is for the endpoint that it stands beside.
    if job_values.get("endpoint") not in (None, ways.get("endpoint")):
        names.add("api_key")
    return names


def _check_server_settings_are_used(settings: InferSettings, requests: list[PredictionRequest]) -> None:
    if any(request.settings.is_remote for request in requests):
        return
    may_have_cascade = any(request.settings.may_be_cascade for request in requests)
    if not may_have_cascade:
        _check_is_not_given(settings, ["max_tokens_to_spend", "api_key", *REQUEST_SETTINGS])
    elif settings.predictions is not None:
        cure = " For a cascade's teacher, put it among that prediction's own settings."
        _check_is_not_given(settings, ["api_key", *REQUEST_SETTINGS], cure)


def _check_is_not_given(settings: InferSettings, names: list[str], cure: str = "") -> None:
    for name in names:
        if getattr(settings, name) != InferSettings.model_fields[name].default:
            raise UsageError(f'"{name}" applies only with "endpoint" or "server".{cure}')


def check_settings_are_used(settings: InferSettings, predictions: list[Prediction]) -> None:
    """Refuses the settings that have no effect, as shows only once the models are open."""
    if not any(prediction.model.is_remote for prediction in predictions):
        _check_is_not_given(settings, ["max_tokens_to_spend"])
    has_cascade = any(prediction.model.cascade for prediction in predictions)
    for prediction in predictions:
        is_meant_for_another = has_cascade and prediction.settings.audit == settings.audit
        if prediction.settings.audit and not (prediction.model.cascade or is_meant_for_another):
            prefix = prediction.request.message_prefix
            raise UsageError(f'{prefix}"audit" is for a cascade, and {prediction.model.resolved.name} is none.')


def with_columns(settings: ReadingSettings, source: Input, model: CheckedModel) -> ReadingSettings:
    """Returns the settings with all the columns that the model reads, in its order: the user's, or the usual ones."""
    columns: Columns = model.task.columns
    if "column" in settings.model_fields_set:
        names = columns.completed(settings.column)
    else:
        trained_on = model.resolved.defaults.get("column") or ()
        # An embedder reads one column, and was trained on a query's and a document's.
        was_trained_on_more = not columns.by_name and len(trained_on) > columns.most
        names = default_columns(source, [*columns.usual, None if was_trained_on_more else trained_on])
    return settings.model_copy(update={"column": columns.ordered(names)})


def _message_prefix(name: str) -> str:
    return f'Prediction "{name}": '
