"""Decodes a cell that holds an image file, the path of one, or Spark's `image` struct, into a Pillow image."""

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
MAX_ASPECT_RATIO = 200
# Pillow reads more formats, but some of them by running other programs.
IMAGE_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000")
# Spark's `image` struct arrives as bytes: this prefix, then "width height channels;", and then the pixels.
SPARK_IMAGE_PREFIX = b"sparkhf image "
# These fields of the struct give the three numbers in that header.
SPARK_IMAGE_SIZE_FIELDS = ("width", "height", "nChannels")
# For each number of channels, these are Pillow's mode and the order in which Spark stores the channels.
SPARK_MODES = {b"1": ("L", "L"), b"3": ("RGB", "BGR"), b"4": ("RGBA", "BGRA")}
IMAGE_COLUMNS = Columns("image", usual=(("image",), ("content",), ("path",)))


def open_image(cell: str | bytes) -> Any:
    """Returns a cell's image in RGB, turned upright by its EXIF orientation, as a transformers pipeline loads it.

    Raises RowError if the image is too large or too thin, or cannot be decoded.
    """
    from PIL import Image, ImageOps

    content = read_cell(cell, MAX_BYTES)
    too_large_error = RowError(f"The image has more than the limit of {MAX_PIXELS // 10**6} million pixels.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image = _open_spark_image(content) if content.startswith(SPARK_IMAGE_PREFIX) else _open_image_file(content)
            if image.width * image.height > MAX_PIXELS:
                raise too_large_error
            if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                raise RowError(f"One side of the image is over {MAX_ASPECT_RATIO} times as long as the other.")
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I;16"):
                # Pillow's conversion would clip 16-bit pixels to white.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return image.convert("RGB")
    except Image.DecompressionBombError:
        raise too_large_error from None
    except (RowError, MemoryError):
        raise
    except Exception:  # noqa: BLE001 - Pillow's decoders raise many types, and have read nothing but this row.
        raise RowError(f"The cell is not a complete image in a known format ({', '.join(IMAGE_FORMATS)}).") from None


def _open_image_file(content: bytes) -> Any:
    """Opens a file in any of IMAGE_FORMATS that the installed Pillow supports. Its pixels are not decoded yet."""
    from PIL import Image

    Image.init()
    return Image.open(io.BytesIO(content), formats=[name for name in IMAGE_FORMATS if name in Image.OPEN])


def _open_spark_image(content: bytes) -> Any:
    from PIL import Image

    header, _, pixels = content.partition(b";")
    width, height, channels = header.removeprefix(SPARK_IMAGE_PREFIX).split()
    if len(pixels) != int(width) * int(height) * int(channels):
        raise ValueError("The pixels do not fill the image.")
    mode, channel_order = SPARK_MODES[channels]
    return Image.frombytes(mode, (int(width), int(height)), pixels, "raw", channel_order)
