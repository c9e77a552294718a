"""The settings of the scoring job. The class's docstring is the job's help."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from sparkhf.settings.base import COLUMN_HELP, INTERFACES_HELP, Location, Names, OutputLocation, Reference, Settings
from sparkhf.settings.config_file import parse_predictions
from sparkhf.settings.documents import ChunkSettings
from sparkhf.settings.files import CsvSettings
from sparkhf.settings.model import MODEL_HELP
from sparkhf.settings.remote import RemoteSettings

MAX_PREDICTIONS = 50
# These settings cannot differ between the predictions of a run.
SETTINGS_OF_A_RUN = {
    *("input", "output", "key", "select", "output_column", "predictions", "drop_predictions", "run_log"),
    *("overwrite", "deletion_vectors", "cluster_by_key", "limit", "dry_run", "stream", "parse", "max_tokens_to_spend"),
    *ChunkSettings.model_fields,
    *CsvSettings.model_fields,
}


def _to_predictions(value: Any) -> Any:
    """Returns the settings of each prediction by its name, from a mapping or a flag's YAML. A model may stand alone."""
    if value is None:
        return None
    predictions = parse_predictions(value) if isinstance(value, str) else value
    if not isinstance(predictions, Mapping) or not 1 <= len(predictions) <= MAX_PREDICTIONS:
        raise ValueError(
            f'Give 1 to {MAX_PREDICTIONS} names with their settings, as in "{{topic: {{model: my/model}}}}"'
        )
    if not all(isinstance(name, str) and name for name in predictions):
        raise ValueError("Each name must be text")
    if len({name.lower() for name in predictions}) < len(predictions):
        raise ValueError("Two names differ only in their letter case")
    return {name: dict(own) if isinstance(own, Mapping) else {"model": own} for name, own in predictions.items()}


Predictions = Annotated[dict[str, dict[str, Any]] | None, BeforeValidator(_to_predictions)]


# An output's commits record a hash of some of these fields in this order, so a new order costs users a full comparison.
class InferSettings(ChunkSettings, CsvSettings, RemoteSettings):
    """Scores what is new in a table with Hugging Face models, and keeps its rows and predictions in a Delta table."""

    model: Reference = Field(None, description=f'{MODEL_HELP}; required unless each of "predictions" has its own')
    input: Location = Field(
        description="a catalog name, the path (with a / in it) of a Delta table or of files or, in Python, a DataFrame"
    )
    output: OutputLocation = Field(min_length=1, description="the Delta table to write: a catalog name, or a path")
    column: Names = Field(["text"], min_length=1, description=COLUMN_HELP)
    key: Names = Field([], description="the columns that identify a row; they must be unique and not null")
    select: Names = Field([], description="the columns to copy to the output, besides the key; by default all")
    output_column: str = Field("prediction", min_length=1, description="the name of the result's column")
    parse: bool = Field(
        False,
        description='read the column, by default "content", as PDF, HTML, DOCX or text files; a folder needs none',
    )
    predictions: Predictions = Field(
        None,
        description="several models to score in one run: for the name of each column, its settings, which override "
        'those beside it, as in "{topic: {model: my/model, column: body}}"',
    )
    drop_predictions: Names = Field([], description="the predictions whose columns are to be removed from the output")
    run_log: OutputLocation | None = Field(
        None, description="a Delta table to append each run to, even one that publishes nothing or is stopped"
    )
    flatten: bool = Field(False, description="write a column for each field of the result, as in prediction_label")
    overwrite: bool = Field(False, description="allow the run to replace rows and drop columns that others wrote")
    deletion_vectors: bool = Field(
        False, description="turn on the output's deletion vectors, so that an update does not rewrite whole files"
    )
    cluster_by_key: bool = Field(
        False, description="write the output in ranges of the key, and have OPTIMIZE keep it so (liquid clustering)"
    )
    where: str | None = Field(
        None, min_length=1, description="a SQL condition; only the rows that meet it are brought up to date"
    )
    limit: int | None = Field(None, gt=0, lt=2**31, description="bring only this many rows up to date")
    dry_run: bool = Field(False, description="count what would be scored, time a sample, and write nothing")
    stream: Literal["continuous", "available-now"] | bool = Field(
        False, description='follow the input with Structured Streaming; true means "continuous"'
    )
    on_model_change: Literal["rescore", "keep", "fail"] = Field(
        "rescore", description="what becomes of stored results that came from another model or other options"
    )
    max_rows_to_score: int | None = Field(
        None, ge=0, description="stop before scoring anything if the run would have to score more inputs than this"
    )
    max_tokens_to_spend: int | None = Field(
        None,
        gt=0,
        description="stop, and keep the results so far, before requests to servers have cost more tokens than this, in "
        "and out together",
    )
    max_error_rate: float | None = Field(
        None,
        ge=0,
        le=1,
        description="the share of new inputs that may fail before the run refuses to publish; by default 0.05, or 20 "
        "inputs if that is more",
    )
    checkpoint_rows: int | None = Field(
        None,
        gt=0,
        description="how many inputs are scored between checkpoints; by default 4 minutes' worth, or 45 seconds' "
        "with a server",
    )
    launcher: Literal["horovod", "torch", "single", "auto"] | None = Field(
        None, description="score on ranks that this launcher starts; by default the UDF scores"
    )
    workers: int | None = Field(
        None, gt=0, description="how many ranks the launcher starts; by default one for each task slot"
    )
    interfaces: Names = Field([], description=INTERFACES_HELP)
    tensor_parallel: int = Field(1, gt=0, description="shard the model over this many ranks, with DeepSpeed")
    audit: float | None = Field(
        None,
        ge=0,
        le=1,
        description="for a cascade: the share of the student's new rows that the teacher labels too, to measure their "
        "agreement",
    )

    @property
    def ranks_per_model(self) -> int:
        return self.tensor_parallel

    @property
    def on_ranks(self) -> bool:
        """Whether a launcher's ranks score the rows, and not the UDF."""
        return self.launcher is not None or self.tensor_parallel > 1

    @property
    def narrows(self) -> bool:
        """Whether the run covers only some rows of the input."""
        return self.where is not None or self.limit is not None

    @model_validator(mode="after")
    def _check_combinations(self) -> "InferSettings":
        if self.model is None and self.predictions is None and not self.drop_predictions:
            raise ValueError('The setting "model" is required.')
        if self.predictions is not None and "output_column" in self.model_fields_set:
            raise ValueError('"output_column" does not go with "predictions", whose names are those of the columns.')
        if self.stream and (self.limit or self.dry_run):
            raise ValueError('"stream" does not go with "limit" or "dry_run".')
        if self.cluster_by_key and not (self.key or self.chunk_tokens):
            raise ValueError('"cluster_by_key" needs a "key".')
        for name in ("workers", "interfaces"):
            if not self.on_ranks and getattr(self, name):
                raise ValueError(f'"{name}" applies only with a "launcher". The UDF runs in every task slot.')
        if self.kernel_inject and self.tensor_parallel > 1:
            raise ValueError('"kernel_inject" does not go with "tensor_parallel".')
        if self.workers and self.workers % self.tensor_parallel:
            raise ValueError(f'"workers" must be a multiple of "tensor_parallel", which is {self.tensor_parallel}.')
        if self.launcher == "single" and max(self.workers or 1, self.tensor_parallel) > 1:
            raise ValueError('The launcher "single" runs one worker. For more, use "horovod" or "torch".')
        return self


class HistorySettings(Settings):
    """Shows what each run of the scoring job has published to a table."""

    output: OutputLocation = Field(
        min_length=1, description="the table that was scored into: a catalog name, or a path"
    )
