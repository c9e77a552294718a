"""A pipeline object that no other task stands for. It runs as it is, a row at a time."""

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
from sparkhf.tasks.text import as_text

MOST_COLUMNS = 8


@dataclass(frozen=True)
class PipelineOptions:
    schema: str | None = option('the fields of a pipeline object\'s result, as in "label string, score float"')
    arguments: dict[str, Any] | None = option("keyword arguments for each call of a pipeline object")


@dataclass(frozen=True)
class PipelineCall:
    arguments: list[Any]
    nbytes: int
    size: ClassVar[int] = 1


class AnyPipeline(Task):
    name = "pipeline"
    Options = PipelineOptions

    def __init__(self, parts: ModelParts, options: PipelineOptions, max_length: int | None) -> None:
        if not (parts.folder / PIPELINE_FILE).exists():
            raise UsageError(f'The task "{self.name}" is for a transformers pipeline object, given as the model.')
        if max_length:
            raise UsageError('"max_length" does not apply to a pipeline that runs as it is. Try "arguments".')
        note = json.loads((parts.folder / PIPELINE_INFO_FILE).read_bytes())
        self.rate = note["sampling_rate"]
        self.arguments = options.arguments or {}
        first = AUDIO_COLUMNS if self.rate else IMAGE_COLUMNS if note["sees"] else Columns()
        self.columns = Columns(first.medium, 1, MOST_COLUMNS, first.usual)
        if self.rate:
            require_audio_packages("A pipeline for sound")
        if options.schema and not is_spark_type(json.loads(options.schema)):
            raise UsageError('A pipeline\'s "schema" is a Spark type, such as "label string, score float".')
        self.schema = ResultSchema(options.schema) if options.schema else None
        self.fields = self.schema.fields if self.schema else {"json": "string"}

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        return {"arguments": {}}

    def prepare(self, rows: Sequence[Row]) -> Iterator[Prepared | RowError]:
        """Pictures and sound are read here, since a pipeline would fetch a URL."""
        for first, *others in rows:
            try:
                if self.columns.medium == "text":
                    size = len(first := as_text(first))
                elif self.rate:
                    size = (first := open_audio(first, self.rate)).nbytes
                else:
                    size = 4 * (first := open_image(first)).width * first.height
                yield Prepared([PipelineCall([first, *map(as_text, others)], size)])
            except RowError as error:
                yield error

    def probe(self, number: int, text: str, other: str) -> Row:
        raise NotImplementedError("nothing is known of what such a pipeline takes")

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        return [self._result(outputs[0]) for outputs in values]

    def _result(self, output: Any) -> Result:
        if isinstance(output, RowError):
            return {"error": str(output)}
        text = json.dumps(output, ensure_ascii=False, default=_plain)
        return self.schema.fill(json.loads(text)) if self.schema else {"json": text}


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise UsageError(
        f"The pipeline's result holds a {type(value).__name__}, which no column can. Have its postprocess give "
        "numbers, text, lists and dicts."
    )
