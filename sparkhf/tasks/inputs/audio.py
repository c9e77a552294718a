"""Decodes a cell that holds an audio file, or the path of one, into samples."""

import io

import numpy as np

from sparkhf.errors import RowError, require
from sparkhf.tasks.base import Columns
from sparkhf.tasks.inputs.files import read_cell

MAX_BYTES = 1 << 30
MAX_HOURS = 4
# This is MAX_HOURS in stereo at 48 kHz. Silence compresses so well that a small file can hold far more.
MAX_SAMPLES = MAX_HOURS * 3600 * 48_000 * 2
AUDIO_COLUMNS = Columns("audio", usual=(("audio",), ("content",), ("path",)))


def require_audio_packages(purpose: str) -> None:
    """Raises UsageError, saying that `purpose` needs them, unless the packages that read audio are installed."""
    for package in ("soundfile", "soxr"):
        require(package, purpose, extra="audio")


def open_audio(cell: str | bytes, rate: int) -> np.ndarray:
    """Returns a cell's audio as mono float32 samples, resampled to `rate` Hz.

    Raises RowError if the audio is too long, or cannot be decoded.
    """
    import soundfile
    import soxr

    content = read_cell(cell, MAX_BYTES)
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as file:
            if file.frames > MAX_HOURS * 3600 * file.samplerate or file.frames * file.channels > MAX_SAMPLES:
                raise RowError(f"The recording is past the limit of {MAX_HOURS} hours, in stereo at 48 kHz.")
            samples = file.read(dtype="float32", always_2d=True).mean(axis=1)
            file_rate = file.samplerate
    except soundfile.SoundFileError:
        raise RowError("The cell is not audio in a known format (WAV, FLAC, MP3, Ogg, AIFF).") from None
    if not np.isfinite(samples).all():
        raise RowError("The recording holds samples that are not numbers.")

    # Files of floats may be on the scale of integers, or past what the model's arithmetic can hold.
    peak = float(np.abs(samples).max(initial=0))
    samples /= max(1.0, peak)
    if file_rate == rate or not len(samples):
        return samples
    return soxr.resample(samples, file_rate, rate)


def as_wav(samples: np.ndarray, rate: int) -> bytes:
    """Returns the bytes of a WAV file that holds the samples, at `rate` Hz."""
    import soundfile

    buffer = io.BytesIO()
    soundfile.write(buffer, samples, rate, format="WAV")
    return buffer.getvalue()
