"""Decodes a cell that holds an image file, the path of one, or Spark's `image` struct, into a Pillow image."""

import io
import re
import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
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
IMAGE_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000", "HEIF")
HEIC_SIGNATURE = re.compile(rb"....ftyp(hei[cxms]|hev[cx]|mif1|msf1)", re.DOTALL)
# Release 0.1.0 clipped a PGM file whose largest value is over 255. This matches the header of one, or any PGM's path.
DEEP_PGM_PATTERN = r"^P[25](?:(?:\s|#.*)+\d+){2}(?:\s|#.*)+(?:25[6-9]|2[6-9]\d|[3-9]\d\d|\d{4,})\s|(?i:\.p[gn]m)$"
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
            return _to_8_bits(image).convert("RGB")
    except Image.DecompressionBombError:
        raise too_large_error from None
    except (RowError, MemoryError):
        raise
    except Exception:  # noqa: BLE001 - Pillow's decoders raise many types, and have read nothing but this row.
        if HEIC_SIGNATURE.match(content) and not find_spec("pillow_heif"):
            raise RowError('The image is HEIC. Install the extra for that: pip install "sparkhf[heic]"') from None
        raise RowError(f"The cell is not a complete image in a known format ({', '.join(IMAGE_FORMATS)}).") from None


def _to_8_bits(image: Any) -> Any:
    """Scales a grey image of more than 8 bits down. Pillow's conversion would clip its pixels to white."""
    from PIL import Image

    if image.mode[0] not in "IF":
        return image
    pixels = np.asarray(image)
    # Pillow holds the 16 bits of a PGM file, and in older versions those of a PNG file, in 32.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PPM", "PNG")):
        return Image.fromarray((pixels >> 8).astype(np.uint8))
    if not (pixels.min() >= 0 and pixels.max() <= 255):
        raise RowError(
            "The image has signed, 32-bit or floating-point pixels of no known range. Save it with 8 or 16 bits."
        )
    is_unit_range = image.mode == "F" and pixels.max() <= 1
    return Image.fromarray((pixels * 255).round().astype(np.uint8)) if is_unit_range else image


def _open_image_file(content: bytes) -> Any:
    """Opens a file in any of IMAGE_FORMATS that the installed Pillow supports. Its pixels are not decoded yet."""
    from PIL import Image

    return Image.open(io.BytesIO(content), formats=_list_readable_formats())


@cache
def _list_readable_formats() -> list[str]:
    from PIL import Image

    Image.init()
    if find_spec("pillow_heif"):
        import_module("pillow_heif").register_heif_opener()
    return [name for name in IMAGE_FORMATS if name in Image.OPEN]


def _open_spark_image(content: bytes) -> Any:
    from PIL import Image

    header, _, pixels = content.partition(b";")
    width, height, channels = header.removeprefix(SPARK_IMAGE_PREFIX).split()
    if len(pixels) != int(width) * int(height) * int(channels):
        raise ValueError("The pixels do not fill the image.")
    mode, channel_order = SPARK_MODES[channels]
    return Image.frombytes(mode, (int(width), int(height)), pixels, "raw", channel_order)
