"""A label for a picture; several labels; or a number."""

from sparkhf.tasks.classifier import Classifier, LabelOptions
from sparkhf.tasks.image_task import ImageTask
from sparkhf.tasks.parts import ModelParts


class ImageClassification(Classifier, ImageTask):
    name = "image-classification"
    Options = LabelOptions
    head = "ImageClassification"
    auto_class = "AutoModelForImageClassification"
    trainable = True

    def __init__(self, parts: ModelParts, options: LabelOptions, max_length: int | None) -> None:
        self.check_head(parts, ', or the task "image-feature-extraction"')
        self.use_processor(parts, max_length)
        self.take_labels(parts.config, options)
