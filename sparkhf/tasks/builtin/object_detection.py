"""The task object-detection, which finds labelled bounding boxes in an image."""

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
from sparkhf.tasks.shared_descriptions import THRESHOLD_DESCRIPTION

if TYPE_CHECKING:
    from torch import Tensor

BOX_EDGES = ("xmin", "ymin", "xmax", "ymax")


@dataclass(frozen=True)
class DetectionOptions:
    """The options of object-detection."""

    threshold: float | None = option(THRESHOLD_DESCRIPTION, gt=0, lt=1)


class ObjectDetection(ImageTask):
    """Gives an image's objects, highest score first. Boxes are in the pixels of the image as it was given."""

    name = "object-detection"
    Options = DetectionOptions
    head = "ForObjectDetection"
    auto_class = "AutoModelForObjectDetection"
    reads = "token_logits"
    has_fast = False

    def __init__(self, parts: ModelParts, options: DetectionOptions, max_length: int | None) -> None:
        self.check_head(parts, cure=", such as facebook/detr-resnet-50")
        self.use_processor(parts, max_length)
        self.id2label = parts.config.id2label
        self.threshold = options.threshold or DEFAULT_THRESHOLD
        box_fields = ",".join(f"{edge}:int" for edge in BOX_EDGES)
        self.fields = {"objects": f"array<struct<label:string,score:float,box:struct<{box_fields}>>>"}

    def option_defaults(self, parts: ModelParts) -> dict[str, Any]:
        return {"threshold": DEFAULT_THRESHOLD}

    def forward(self, model: Any, inputs: dict[str, Tensor]) -> list[Tensor]:
        """Returns a tensor of the shape (queries, classes + 4) for each image: each query's logits, then its box."""
        import torch

        output = model(**inputs)
        return list(torch.cat([output.logits, output.pred_boxes], dim=2))

    def decode(self, inputs: Sequence[Prepared], values: Sequence[np.ndarray]) -> list[Result]:
        results = []
        for prepared, outputs in zip(inputs, values, strict=True):
            height, width = prepared.context
            objects = self._find_objects(outputs, height, width)
            results.append({"objects": sorted(objects, key=lambda detected: -detected["score"])})
        return results

    def _find_objects(self, outputs: np.ndarray, height: int, width: int) -> Iterator[Result]:
        """Yields the objects of one image that pass the threshold, with their boxes clipped to the image."""
        import torch

        queries = torch.from_numpy(outputs)[None]
        model_output = SimpleNamespace(logits=queries[..., :-4], pred_boxes=queries[..., -4:])
        (detections,) = self.processor.post_process_object_detection(model_output, self.threshold, [(height, width)])
        boxes = detections["boxes"].numpy().clip(0, [width, height, width, height]).astype(int).tolist()
        label_ids = detections["labels"].tolist()
        scores = detections["scores"].tolist()
        for label_id, score, box in zip(label_ids, scores, boxes, strict=True):
            yield {"label": str(self.id2label[label_id]), "score": score, "box": dict(zip(BOX_EDGES, box, strict=True))}
