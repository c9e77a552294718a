"""Recordings and images as phones, scanners and other programs save them."""

import io
import re

import av
import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sparkhf.errors import RowError
from sparkhf.spark.io.readers.formats import DOCUMENT_FORMATS
from sparkhf.tasks.inputs import images
from sparkhf.tasks.inputs.audio import open_audio
from sparkhf.tasks.inputs.images import DEEP_PGM_PATTERN, IMAGE_FORMATS, open_image
from tests.helpers.media import make_image, recorded, recorded_by_phone, saved
from tests.helpers.servers import serve

RATE = 48_000
TONE = (0.4 * np.sin(2 * np.pi * 440 * np.arange(RATE) / RATE)).astype(np.float32)
GREY = np.asarray(make_image().convert("L"))


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("ipod", "aac"),
        ("ipod", "alac"),
        ("adts", "aac"),
        ("3gp", "aac"),
        ("webm", "libopus"),
        ("ogg", "libopus"),
        ("caf", "alac"),
        ("asf", "wmav2"),
    ],
)
def test_recording_from_a_phone_keeps_its_length_pitch_and_level(container, codec):
    samples = open_audio(recorded_by_phone(TONE, RATE, container, codec), 16_000)
    assert len(samples) == pytest.approx(16_000, rel=0.06)
    assert np.abs(np.fft.rfft(samples[:14_000], 16_000)).argmax() == 440
    assert samples[4000:12_000].std() == pytest.approx(TONE.std(), rel=0.05)


@pytest.mark.parametrize("channels", [1, 2, 8])
@pytest.mark.parametrize(
    ("kind", "subtype"),
    [
        *(("WAV", name) for name in ("PCM_U8", "PCM_16", "PCM_24", "FLOAT", "ULAW")),
        ("FLAC", None),
        ("AIFF", None),
        ("OGG", None),
        ("RF64", None),
        ("AU", None),
    ],
)
def test_samples_equal_libsndfiles(kind, subtype, channels):
    soundfile.write(file := io.BytesIO(), np.outer(TONE, np.linspace(1, 0.2, channels)), RATE, subtype, format=kind)
    expected = soundfile.read(io.BytesIO(file.getvalue()), dtype="float32", always_2d=True)[0].mean(axis=1)
    samples = open_audio(file.getvalue(), 16_000)
    # FFmpeg may end a Vorbis stream a few milliseconds earlier.
    assert len(samples) == pytest.approx(16_000, abs=50 if kind == "OGG" else 0)
    np.testing.assert_allclose(samples[:15_000], soxr.resample(expected, RATE, 16_000)[:15_000], atol=1e-5)


def test_mp3_with_tags_and_a_second_file_after_it_is_read_whole():
    file = recorded(TONE, RATE, "MP3")
    np.testing.assert_allclose(open_audio(file, RATE), soundfile.read(io.BytesIO(file))[0], atol=1e-4)
    tag = b"ID3\x03\x00\x00\x00\x00\x01\x00" + bytes(128)
    assert len(open_audio(tag + file + tag + file + b"TAG" + bytes(125), RATE)) == pytest.approx(2 * RATE, rel=0.1)


def test_playlist_is_no_recording_and_nothing_in_it_is_opened(tmp_path):
    requests = []
    (tmp_path / "a.wav").write_bytes(recorded(TONE, RATE))
    with serve(lambda path, headers: requests.append(path) or (404, {}, b"")) as url:
        hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}/a.aac\n#EXT-X-ENDLIST\n"
        for playlist in (hls, f"ffconcat version 1.0\nfile {tmp_path}/a.wav\n"):
            with pytest.raises(RowError, match="not complete audio in a known format"):
                open_audio(playlist.encode(), 16_000)
    assert requests == []


def test_video_without_sound_is_a_row_error():
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("mpeg4", width=60, height=40)
        container.mux([*stream.encode(av.VideoFrame.from_image(make_image())), *stream.encode()])
    with pytest.raises(RowError, match="no audio track"):
        open_audio(file.getvalue(), 16_000)


DAMAGED = [
    recorded_by_phone(TONE[:9000], RATE),
    *(recorded(TONE[:9000], RATE, kind) for kind in ("WAV", "FLAC", "MP3")),
]


@given(st.sampled_from(DAMAGED), st.floats(0, 1), st.binary(max_size=8), st.booleans())
def test_damaged_recording_gives_samples_or_a_row_error(file, place, damage, is_cut):
    start = int(place**4 * len(file))
    try:
        samples = open_audio(file[:start] + damage + (b"" if is_cut else file[start + len(damage) :]), 16_000)
    except RowError:
        return
    assert np.isfinite(samples).all()


def test_heic_is_read_with_the_extra_and_named_without_it(monkeypatch):
    import pillow_heif

    pillow_heif.from_pillow(make_image()).save(file := io.BytesIO(), quality=-1, chroma=444)
    assert np.abs(np.asarray(open_image(file.getvalue()), int) - np.asarray(make_image())).max() <= 3
    monkeypatch.setattr(images, "find_spec", lambda name: None)
    monkeypatch.setattr(images, "_list_readable_formats", lambda: ["PNG"])
    with pytest.raises(RowError, match=r"sparkhf\[heic\]"):
        open_image(file.getvalue())


def pgm(pixels, largest):
    header = f"P5\n# a scan\n{pixels.shape[1]} {pixels.shape[0]}\n{largest}\n".encode()
    return header + pixels.astype(">u2" if largest > 255 else "u1").tobytes()


@pytest.mark.parametrize(
    "file",
    [
        pgm(GREY.astype(int) * 257, 65535),
        pgm((GREY * (4095 / 255)).round(), 4095),
        saved(Image.fromarray(GREY.astype(np.float32) / 255), "TIFF"),
        saved(Image.fromarray(GREY.astype(np.int32)), "TIFF"),
    ],
    ids=["16-bit PGM", "12-bit PGM", "float TIFF", "32-bit TIFF"],
)
def test_deep_grey_image_reads_as_its_eight_bit_twin(file):
    assert (np.asarray(open_image(file))[..., 0] == GREY).all()


def test_pixels_of_no_known_range_are_a_row_error():
    with pytest.raises(RowError, match="no known range"):
        open_image(saved(Image.fromarray(GREY.astype(np.int32) * 1000), "TIFF"))


def test_only_deep_pgm_files_are_scored_again_after_an_upgrade():
    files = [pgm(GREY, 256), pgm(GREY, 65535), pgm(GREY, 255), saved(make_image(), "PPM"), saved(make_image())]
    assert [bool(re.search(DEEP_PGM_PATTERN, file[:256].decode("latin-1"))) for file in files] == [
        True,
        True,
        False,
        False,
        False,
    ]


def test_every_image_format_has_a_suffix_that_is_found_in_a_folder():
    open_image(saved(make_image()))
    found = {name for suffix, name in Image.registered_extensions().items() if DOCUMENT_FORMATS.get(suffix) == "image"}
    assert found == set(IMAGE_FORMATS)
