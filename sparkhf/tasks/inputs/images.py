"""What the tasks on pictures share."""

import io
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sparkhf.errors import RowError, UsageError, require
from sparkhf.tasks.base import Arrays, Columns, Prepared, Row, Task
from sparkhf.tasks.inputs.files import read_cell
from sparkhf.tasks.parts import ModelParts

MAX_BYTES = 512 << 20
MAX_PIXELS = 128_000_000
# Processors scale the shorter side to a fixed length, so a thin strip would grow without bound.
MAX_SIDE_RATIO = 200
# Pillow reads more, but some of them by running other programs.
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000")
# Spark's `image` struct travels as this, "width height channels;" and its pixels.
SPARK_IMAGE = b"sparkhf image "
SPARK_SIZES = ("width", "height", "nChannels")
SPARK_MODES = {b"1": ("L", "L"), b"3": ("RGB", "BGR"), b"4": ("RGBA", "BGRA")}
PIXELS_PER_TOKEN = 16 * 16
IMAGE_COLUMNS = Columns("image", usual=(("image",), ("content",), ("path",)))


def open_image(cell: str | bytes) -> Any:
    """Upright and in RGB, as the pipeline has it."""
    from PIL import Image, ImageOps

    content = read_cell(cell, MAX_BYTES)
    too_large = RowError(f"The picture has more than the limit of {MAX_PIXELS // 10**6} million pixels.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            picture = _from_spark(content) if content.startswith(SPARK_IMAGE) else _from_file(content)
            if picture.width * picture.height > MAX_PIXELS:
                raise too_large
            if max(picture.size) > MAX_SIDE_RATIO * min(picture.size):
                raise RowError(f"One side of the picture is over {MAX_SIDE_RATIO} times as long as the other.")
            ImageOps.exif_transpose(picture, in_place=True)
            if picture.mode.startswith("I;16"):  # which Pillow would clip to white
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            return picture.convert("RGB")
    except Image.DecompressionBombError:
        raise too_large from None
    except (RowError, MemoryError):
        raise
    except Exception:  # noqa: BLE001 - Pillow's decoders raise many types, and have read nothing but this row
        raise RowError(f"The cell is not a complete picture in a known format ({', '.join(FORMATS)}).") from None


def _from_file(content: bytes) -> Any:
    from PIL import Image

    Image.init()
    return Image.open(io.BytesIO(content), formats=[name for name in FORMATS if name in Image.OPEN])


def _from_spark(content: bytes) -> Any:
    from PIL import Image

    header, _, pixels = content.partition(b";")
    width, height, channels = header.removeprefix(SPARK_IMAGE).split()
    if len(pixels) != int(width) * int(height) * int(channels):
        raise ValueError("the pixels do not fill the picture")
    mode, order = SPARK_MODES[channels]
    return Image.frombytes(mode, (int(width), int(height)), pixels, "raw", order)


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
