"""Images and audio made up for tests."""

import io

import numpy as np
from PIL import Image

COLOURS = {"red": (220, 30, 30), "green": (30, 200, 40), "blue": (20, 40, 230)}


def make_image(seed=0, size=(60, 40), colour=None):
    """Returns an image of smooth blotches, tinted if a colour is named."""
    blotches = np.random.RandomState(seed).randint(0, 256, (4, 5, 3))
    pixels = blotches if colour is None else (blotches + 2 * np.array(COLOURS[colour])) // 3
    return Image.fromarray(pixels.astype(np.uint8)).resize(size, Image.BICUBIC)


def saved(image, kind="PNG", **how):
    """Returns the bytes of an image file."""
    image.save(file := io.BytesIO(), kind, **how)
    return file.getvalue()


def recorded(samples, rate, kind="WAV"):
    """Returns the bytes of an audio file."""
    import soundfile

    soundfile.write(file := io.BytesIO(), samples, rate, format=kind)
    return file.getvalue()


def recorded_by_phone(samples, rate, container="ipod", codec="aac"):
    """Returns the bytes of a mono recording, by default as an .m4a file."""
    import av

    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, rate, layout="mono", bit_rate=96_000)
        frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), format="flt", layout="mono")
        frame.sample_rate = rate
        frame.pts = 0
        output.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()
