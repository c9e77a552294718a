"""The base class of the tasks that read images."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sparkhf.errors import RowError, UsageError, require
from sparkhf.tasks.base import Arrays, Prepared, Row, Task
from sparkhf.tasks.inputs.images import DEEP_PGM_PATTERN, IMAGE_COLUMNS, open_image
from sparkhf.tasks.parts import ModelParts

# In a batch's budget of tokens, an image counts as it would for a vision transformer with 16 x 16 patches.
PIXELS_PER_TOKEN = 16 * 16


class ImageTask(Task):
    """A task on one column of images. A subclass calls `use_processor` when it is built."""

    columns = IMAGE_COLUMNS
    # int8 moves a photograph's result much further than a calibration image's, so calibration cannot vouch for it.
    has_fast_int8 = False
    corrected_inputs = DEEP_PGM_PATTERN

    def use_processor(self, parts: ModelParts, max_length: int | None) -> None:
        """Loads the model's image processor. Raises UsageError if Pillow is missing or `max_length` is set."""
        require("PIL", self.name, extra="vision")
        if max_length:
            raise UsageError(f'"max_length" does not apply to {self.name}.')
        self.processor = parts.image_processor

    def prepare(self, rows: Sequence[Row]) -> Iterator[Prepared | RowError]:
        """Yields one model input for each image. Its `context` is the image's original height and width."""
        for (cell,) in rows:
            try:
                image = open_image(cell)
            except RowError as error:
                yield error
                continue
            yield Prepared([self._preprocess(image)], context=(image.height, image.width))

    def _preprocess(self, image: Any) -> Arrays:
        """Returns a PIL image as pixel values of the shape (channels, height, width)."""
        # Older processors would take an image that is one or three pixels high for one with its channels first.
        if image.height in (1, 3):
            image = image.resize((2 * image.width, 2 * image.height))
        pixels = np.asarray(self.processor(image, return_tensors="pt")["pixel_values"][0])
        return Arrays({"pixel_values": pixels}, size=max(pixels[0].size // PIXELS_PER_TOKEN, 1))

    def probe(self, number: int, text: str, other: str) -> Row:
        """Returns a calibration image as a JPEG, drawn at random with `number` as the seed.

        It shows discs of all sizes that hide each other, which have the edges and the spectrum of a photograph.
        """
        from PIL import Image, ImageDraw

        rng = np.random.RandomState(number)
        side = 256
        palette = rng.randint(0, 256, (6, 3))
        image = Image.new("RGB", (side, side), "grey")
        radii = 2 / rng.uniform(0.0004, 1, 900) ** 0.5
        for radius in np.sort(radii)[::-1]:
            x, y = rng.uniform(0, side, 2)
            colour = (palette[rng.randint(6)] * rng.uniform(0.3, 1)).astype(int).tolist()
            ImageDraw.Draw(image).ellipse((x - radius, y - radius, x + radius, y + radius), fill=tuple(colour))
        jpeg = io.BytesIO()
        image.save(jpeg, "JPEG")
        return (jpeg.getvalue(),)
