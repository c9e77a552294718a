"""The formats of the files that sparkhf reads, by their suffixes."""

from collections.abc import Mapping
from pathlib import PurePosixPath

from sparkhf.documents.parsing import BINARY_SUFFIXES, HTML_SUFFIXES, TEXT_SUFFIXES

# A file in one of these formats holds many rows.
TABULAR_FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), "CSV"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "JSON"),
    ".parquet": "Parquet",
    ".arrow": "Arrow",
}
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".heic", ".heif"),
    *(".hif", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k", ".j2c", ".jpc", ".jpf", ".jpx"),
)
AUDIO_SUFFIXES = (
    *(".wav", ".wave", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".aifc", ".caf", ".wma", ".au"),
    *(".m4a", ".m4b", ".aac", ".amr", ".3ga", ".3gpp", ".weba", ".mka"),
    # Phones and browsers record sound into these too. Of a video, the first audio track is read.
    *(".mp4", ".webm", ".3gp", ".mov", ".mkv"),
)
PARSED_SUFFIXES = (*BINARY_SUFFIXES, *HTML_SUFFIXES)
# A file in one of these formats is one row for the scoring job.
DOCUMENT_FORMATS = {
    **dict.fromkeys((*TEXT_SUFFIXES, *PARSED_SUFFIXES), "text"),
    **dict.fromkeys(IMAGE_SUFFIXES, "image"),
    **dict.fromkeys(AUDIO_SUFFIXES, "audio"),
}


def suffix_of(file: str) -> str:
    """Returns the file's suffix in lower case. That of a gzipped file of rows is the one before ".gz"."""
    name = PurePosixPath(file.lower())
    inner_suffix = PurePosixPath(name.stem).suffix
    return inner_suffix if name.suffix == ".gz" and inner_suffix in TABULAR_FORMATS else name.suffix


def format_of(file: str, formats: Mapping[str, str] = TABULAR_FORMATS) -> str | None:
    """Returns the format that the file's suffix has in `formats`, or None."""
    return formats.get(suffix_of(file))
