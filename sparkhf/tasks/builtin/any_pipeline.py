"""The task for a transformers pipeline object that no other task stands for. It is called as it is, a row at a time."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sparkhf.compat import PIPELINE_FILE, PIPELINE_INFO_FILE
from sparkhf.errors import RowError, UsageError
from sparkhf.tasks.base import Columns, Prepared, Result, Row, Task, option
from sparkhf.tasks.inputs.audio import AUDIO_COLUMNS, open_audio, require_audio_packages
from sparkhf.tasks.inputs.images import IMAGE_COLUMNS, open_image
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.schemas.json_schema import is_spark_type
from sparkhf.tasks.schemas.result_schema import ResultSchema
from sparkhf.tasks.shared_descriptions import SCHEMA_DESCRIPTION
from sparkhf.tasks.text import as_text

MAX_COLUMNS = 8
BYTES_PER_PIXEL = 4


@dataclass(frozen=True)
class PipelineOptions:
    """The options for a pipeline object."""

    schema: str | None = option(SCHEMA_DESCRIPTION)
    arguments: dict[str, Any] | None = option("for a pipeline object: the keyword arguments to pass in each call")


@dataclass(frozen=True)
class PipelineCall:
    """The model input for one row: the positional arguments of one call of the pipeline."""

    arguments: list[Any]
    nbytes: int  # This is roughly the memory that the first argument takes.
    size: ClassVar[int] = 1


class AnyPipeline(Task):
    """Calls a pickled pipeline on each row, and gives its output as JSON or in the fields of the option "schema".

    The first column holds text, images or audio, as the pipeline needs. Any further columns hold text.
    """

    name = "pipeline"
    Options = PipelineOptions

    def __init__(self, parts: ModelParts, options: PipelineOptions, max_length: int | None) -> None:
        if not (parts.folder / PIPELINE_FILE).exists():
            raise UsageError(f'The task "{self.name}" is for a transformers pipeline object, given as the model.')
        if max_length:
            raise UsageError('"max_length" does not apply to a pipeline that runs as it is. Try "arguments".')
        pipeline_info = json.loads((parts.folder / PIPELINE_INFO_FILE).read_bytes())
        self.sampling_rate = pipeline_info["sampling_rate"]
        self.arguments = options.arguments or {}
        if self.sampling_rate:
            require_audio_packages("A pipeline for audio")
            first_column = AUDIO_COLUMNS
        elif pipeline_info["sees"]:
            first_column = IMAGE_COLUMNS
        else:
            first_column = Columns()
        self.columns = Columns(first_column.medium, least=1, most=MAX_COLUMNS, usual=first_column.usual)

        if options.schema and not is_spark_type(json.loads(options.schema)):
            raise UsageError('A pipeline\'s "schema" is a Spark type, such as "label string, score float".')
        self.schema = ResultSchema(options.schema) if options.schema else None
        self.fields = self.schema.fields if self.schema else {"json": "string"}

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        return {"arguments": {}}

    def prepare(self, rows: Sequence[Row]) -> Iterator[Prepared | RowError]:
        for first_cell, *text_cells in rows:
            try:
                first_argument, nbytes = self._read_first_cell(first_cell)
                yield Prepared([PipelineCall([first_argument, *map(as_text, text_cells)], nbytes)])
            except RowError as error:
                yield error

    def _read_first_cell(self, cell: str | bytes) -> tuple[Any, int]:
        """Returns the cell's text, audio samples or image, and its size in bytes.

        Images and audio are read here, since the pipeline would fetch a cell that holds a URL.
        """
        if self.columns.medium == "text":
            text = as_text(cell)
            return text, len(text)
        if self.sampling_rate:
            samples = open_audio(cell, self.sampling_rate)
            return samples, samples.nbytes
        image = open_image(cell)
        return image, BYTES_PER_PIXEL * image.width * image.height

    def probe(self, number: int, text: str, other: str) -> Row:
        raise NotImplementedError("No calibration row can be made for a pipeline whose inputs are unknown.")

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        return [self._to_result(outputs[0]) for outputs in values]

    def _to_result(self, output: Any) -> Result:
        """Returns the result for what one call of the pipeline returned, or for the RowError that it ended in."""
        if isinstance(output, RowError):
            return {"error": str(output)}
        as_json = json.dumps(output, ensure_ascii=False, default=_to_json_value)
        return self.schema.to_result(json.loads(as_json)) if self.schema else {"json": as_json}


def _to_json_value(value: Any) -> Any:
    """Converts a tensor or a NumPy value for `json.dumps`. Raises UsageError for any other object."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise UsageError(
        f"The pipeline's result holds a {type(value).__name__}, which no column can. Have its postprocess give "
        "numbers, text, lists and dicts."
    )
