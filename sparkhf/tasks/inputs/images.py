"""What the tasks on pictures share."""

import io
import warnings
from typing import Any

import numpy as np

from sparkhf.errors import RowError
from sparkhf.tasks.base import Columns
from sparkhf.tasks.inputs.files import read_cell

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
