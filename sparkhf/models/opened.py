"""What is known of a model once its reference has been opened, and before its files are gathered."""

from dataclasses import dataclass, field
from pathlib import Path

from sparkhf.models.pipeline_arguments import SavedSettings
from sparkhf.models.sources import Source


@dataclass
class OpenedModel:
    """The sources of a model's files, and the settings that come with it.

    Attributes:
        name: What messages call the model.
        source: The model's own files, or those of an adapter.
        settings: The settings of a pipeline object, or those that were logged with the model.
        base: The model that an adapter is merged into, if that is not left to the adapter's config.
        tokenizer: The tokenizer's files, if they are not in `source`.
        cascade_folder: For a cascade, the folder of all its files. The `source` is its student.
    """

    name: str
    source: Source
    settings: SavedSettings = field(default_factory=SavedSettings)
    base: Source | None = None
    tokenizer: Source | None = None
    cascade_folder: Path | None = None
