"""Decodes a cell that holds an audio file, or the path of one, into samples."""

import io
import wave
from collections.abc import Iterator
from typing import Any

import numpy as np

from sparkhf.errors import RowError, require
from sparkhf.tasks.base import Columns
from sparkhf.tasks.inputs.files import read_cell

MAX_BYTES = 1 << 30
MAX_HOURS = 4
# This is MAX_HOURS in stereo at 48 kHz. Silence compresses so well that a small file can hold far more.
MAX_SAMPLES = MAX_HOURS * 3600 * 48_000 * 2
# FFmpeg's names for the containers that are read. Among its others are playlists, which name files or URLs.
CONTAINERS = "wav,w64,flac,mp3,ogg,aiff,au,caf,mov,aac,amr,matroska,asf,nistsphere,voc,ircam"
AUDIO_COLUMNS = Columns("audio", usual=(("audio",), ("content",), ("path",)))


def require_audio_packages(purpose: str) -> None:
    """Raises UsageError, saying that `purpose` needs them, unless the packages that read audio are installed."""
    for package in ("av", "soxr"):
        require(package, purpose, extra="audio")


def open_audio(cell: str | bytes, rate: int) -> np.ndarray:
    """Returns a cell's audio as mono float32 samples, resampled to `rate` Hz.

    Raises RowError if the audio is too long, or cannot be decoded.
    """
    import soxr

    samples, file_rate = _decode(read_cell(cell, MAX_BYTES))
    if not np.isfinite(samples).all():
        raise RowError("The recording holds samples that are not numbers.")

    # Files of floats may be on the scale of integers, or past what the model's arithmetic can hold.
    peak = float(np.abs(samples).max(initial=0))
    samples /= max(1.0, peak)
    if file_rate == rate or not len(samples):
        return samples
    return soxr.resample(samples, file_rate, rate)


def _decode(content: bytes) -> tuple[np.ndarray, int]:
    """Returns the samples of a file's first audio track, with its channels mixed, and their rate in Hz."""
    import av

    unreadable_error = RowError(
        "The cell is not complete audio in a known format (WAV, FLAC, MP3, M4A, AAC, Ogg, Opus, AMR, WebM, AIFF, CAF)."
    )
    too_long_error = RowError(f"The recording is past the limit of {MAX_HOURS} hours, in stereo at 48 kHz.")
    blocks = [np.empty(0, np.float32)]
    sample_count = 0
    rate = 1  # A recording without samples has no rate that matters.
    try:
        options = {"format_whitelist": CONTAINERS}
        with av.open(io.BytesIO(content), "r", container_options=options, metadata_errors="replace") as container:
            if not container.streams.audio:
                raise RowError("The file has no audio track.")
            if container.streams.audio[0].codec_context is None:
                raise unreadable_error
            if (container.duration or 0) > MAX_HOURS * 3600 * av.time_base:
                raise too_long_error
            for frame in _decode_frames(container):
                rate = frame.sample_rate
                sample_count += frame.samples
                channel_count = len(frame.layout.channels)
                if sample_count > MAX_HOURS * 3600 * rate or sample_count * channel_count > MAX_SAMPLES:
                    raise too_long_error
                blocks.append(frame.to_ndarray().reshape(-1, channel_count).mean(axis=1))
    except (RowError, MemoryError):
        raise
    except (av.FFmpegError, ValueError, OSError):
        raise unreadable_error from None
    return np.concatenate(blocks), rate


def _decode_frames(container: Any) -> Iterator[Any]:
    """Yields the frames of the first audio track, as interleaved float32."""
    import av

    to_float = av.AudioResampler(format="flt")
    for packet in container.demux(audio=0):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            # MP3 files often have tags between or after their frames, which FFmpeg hands on as packets.
            if container.format.name != "mp3":
                raise
            continue
        for frame in frames:
            yield from to_float.resample(frame)


def as_wav(samples: np.ndarray, rate: int) -> bytes:
    """Returns the bytes of a 16-bit WAV file that holds the samples, at `rate` Hz."""
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setnchannels(1)
        file.setsampwidth(2)
        file.setframerate(rate)
        file.writeframes((samples * 32767).astype(np.int16).tobytes())
    return buffer.getvalue()
