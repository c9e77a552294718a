"""Labelled boxes, in the pixels of the picture as it was given."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from sparkhf.tasks.base import Prepared, Result, option
from sparkhf.tasks.classifier import DEFAULT_THRESHOLD
from sparkhf.tasks.image_task import ImageTask
from sparkhf.tasks.parts import ModelParts

if TYPE_CHECKING:
    from torch import Tensor

EDGES = ("xmin", "ymin", "xmax", "ymax")


@dataclass(frozen=True)
class DetectionOptions:
    threshold: float | None = option("the least score of an object; by default 0.5", gt=0, lt=1)


class ObjectDetection(ImageTask):
    name = "object-detection"
    Options = DetectionOptions
    head = "ForObjectDetection"
    auto_class = "AutoModelForObjectDetection"
    reads = "token_logits"
    has_fast = False

    def __init__(self, parts: ModelParts, options: DetectionOptions, max_length: int | None) -> None:
        self.check_head(parts, ", such as facebook/detr-resnet-50")
        self.use_processor(parts, max_length)
        self.names = parts.config.id2label
        self.threshold = options.threshold or DEFAULT_THRESHOLD
        box = ",".join(f"{edge}:int" for edge in EDGES)
        self.fields = {"objects": f"array<struct<label:string,score:float,box:struct<{box}>>>"}

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        return {"threshold": DEFAULT_THRESHOLD}

    def forward(self, model: Any, inputs: dict[str, Tensor]) -> list[Tensor]:
        import torch

        output = model(**inputs)
        return list(torch.cat([output.logits, output.pred_boxes], dim=2))

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        pairs = zip(inputs, values, strict=True)
        return [
            {"objects": sorted(self._objects(lines, *one.context), key=lambda o: -o["score"])} for one, lines in pairs
        ]

    def _objects(self, lines: np.ndarray, height: int, width: int) -> Iterator[Result]:
        import torch

        queries = torch.from_numpy(lines)[None]
        output = SimpleNamespace(logits=queries[..., :-4], pred_boxes=queries[..., -4:])
        (found,) = self.processor.post_process_object_detection(output, self.threshold, [(height, width)])
        boxes = found["boxes"].numpy().clip(0, [width, height] * 2).astype(int).tolist()
        for label, score, box in zip(found["labels"].tolist(), found["scores"].tolist(), boxes, strict=True):
            yield {"label": str(self.names[label]), "score": score, "box": dict(zip(EDGES, box, strict=True))}
