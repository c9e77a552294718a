"""A cell as samples of sound."""

import io

import numpy as np

from sparkhf.errors import RowError, require
from sparkhf.tasks.base import Columns
from sparkhf.tasks.inputs.files import read_cell

MAX_BYTES = 1 << 30
MAX_HOURS = 4
# That long in stereo at 48 kHz. Silence compresses so well that a small file can hold far more.
MAX_SAMPLES = MAX_HOURS * 3600 * 48_000 * 2
AUDIO_COLUMNS = Columns("audio", usual=(("audio",), ("content",), ("path",)))


def require_audio_packages(purpose: str) -> None:
    for package in ("soundfile", "soxr"):
        require(package, purpose, extra="audio")


def open_audio(cell: str | bytes, rate: int) -> np.ndarray:
    """In one channel, at `rate` samples a second."""
    import soundfile
    import soxr

    content = read_cell(cell, MAX_BYTES)
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as file:
            if file.frames > MAX_HOURS * 3600 * file.samplerate or file.frames * file.channels > MAX_SAMPLES:
                raise RowError(f"The recording is past the limit of {MAX_HOURS} hours, in stereo at 48 kHz.")
            samples = file.read(dtype="float32", always_2d=True).mean(axis=1)
            own_rate = file.samplerate
    except soundfile.SoundFileError:
        raise RowError("The cell is no sound in a known format (WAV, FLAC, MP3, Ogg, AIFF).") from None
    if not np.isfinite(samples).all():
        raise RowError("The recording holds samples that are not numbers.")
    # Files of floats may be on the scale of integers, or past what the model's arithmetic can hold.
    samples /= max(1.0, float(np.abs(samples).max(initial=0)))
    return samples if own_rate == rate or not len(samples) else soxr.resample(samples, own_rate, rate)


def as_wav(samples: np.ndarray, rate: int) -> bytes:
    import soundfile

    soundfile.write(saved := io.BytesIO(), samples, rate, format="WAV")
    return saved.getvalue()
