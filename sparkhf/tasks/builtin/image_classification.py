"""The task image-classification."""

from sparkhf.tasks.classifier import Classifier, LabelOptions
from sparkhf.tasks.image_task import ImageTask
from sparkhf.tasks.parts import ModelParts


class ImageClassification(Classifier, ImageTask):
    """Gives an image one label, several labels or a number, according to the model's problem type."""

    name = "image-classification"
    Options = LabelOptions
    head = "ImageClassification"
    auto_class = "AutoModelForImageClassification"
    trainable = True

    def __init__(self, parts: ModelParts, options: LabelOptions, max_length: int | None) -> None:
        self.check_head(parts, cure=', or the task "image-feature-extraction"')
        self.use_processor(parts, max_length)
        self.set_labels_from_config(parts.config, options)
