"""The base class of the tasks that read images."""

import io
from collections.abc import Iterator, Sequence

import numpy as np

from sparkhf.errors import RowError, UsageError, require
from sparkhf.tasks.base import Arrays, Prepared, Row, Task
from sparkhf.tasks.inputs.images import IMAGE_COLUMNS, open_image
from sparkhf.tasks.parts import ModelParts

PIXELS_PER_TOKEN = 16 * 16


class ImageTask(Task):
    columns = IMAGE_COLUMNS
    has_fast_int8 = False  # which moves a photograph's result much further than a probe's

    def use_processor(self, parts: ModelParts, max_length: int | None) -> None:
        require("PIL", self.name, extra="vision")
        if max_length:
            raise UsageError(f'"max_length" does not apply to {self.name}.')
        self.processor = parts.image_processor

    def prepare(self, rows: Sequence[Row]) -> Iterator[Prepared | RowError]:
        """The context is the picture's height and width."""
        for (cell,) in rows:
            try:
                picture = open_image(cell)
            except RowError as error:
                yield error
                continue
            # Older processors would take a picture that is one or three pixels high for one with its channels first.
            shown = picture.resize((2 * picture.width, 2 * picture.height)) if picture.height in (1, 3) else picture
            pixels = np.asarray(self.processor(shown, return_tensors="pt")["pixel_values"][0])
            model_input = Arrays({"pixel_values": pixels}, max(pixels[0].size // PIXELS_PER_TOKEN, 1))
            yield Prepared([model_input], context=(picture.height, picture.width))

    def probe(self, number: int, text: str, other: str) -> Row:
        """Discs of all sizes that hide each other have the edges, and the spectrum, of a photograph."""
        from PIL import Image, ImageDraw

        chance = np.random.RandomState(number)
        side = 256
        palette = chance.randint(0, 256, (6, 3))
        picture = Image.new("RGB", (side, side), "grey")
        for radius in np.sort(2 / chance.uniform(0.0004, 1, 900) ** 0.5)[::-1]:
            x, y = chance.uniform(0, side, 2)
            colour = (palette[chance.randint(6)] * chance.uniform(0.3, 1)).astype(int).tolist()
            ImageDraw.Draw(picture).ellipse((x - radius, y - radius, x + radius, y + radius), tuple(colour))
        picture.save(saved := io.BytesIO(), "JPEG")
        return (saved.getvalue(),)
