"""The image tasks, on tiny models against the pipelines."""

import struct
import zlib
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from transformers import pipeline

from sparkhf.errors import UsageError
from tests.helpers.images import CLASSIFIER, assert_same_objects, opened, plain_labels, plain_objects
from tests.helpers.media import make_image, saved
from tests.helpers.reference import assert_same_scores, embeddings, open_scorer, singles
from tests.helpers.servers import serve
from tests.helpers.tiny import edit_json

SIZES = [(60, 40), (40, 60), (33, 33), (60, 40), (200, 50)]
scorer_of = cache(open_scorer)


def turned():
    """Returns a JPEG whose pixels are rotated, and whose EXIF orientation turns them back."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(make_image().rotate(90, expand=True), "JPEG", exif=exif)


FILES = [
    *(saved(make_image(seed, size)) for seed, size in enumerate(SIZES)),
    *(saved(make_image().convert(mode)) for mode in ("L", "LA", "RGBA", "P", "1")),
    saved(make_image().convert("CMYK"), "JPEG"),
    *(saved(make_image(), kind) for kind in ("GIF", "BMP", "TIFF", "WEBP")),
    turned(),
]


@pytest.mark.parametrize(
    ("architecture", "asked", "backend"),
    [("vit", "auto", "packed"), ("vit", "padded", "equal-shapes"), ("resnet", "auto", "equal-shapes")],
)
def test_labels_equal_the_pipelines_for_images_of_every_kind(tiny, architecture, asked, backend):
    scorer = open_scorer(folder := tiny.make(architecture, CLASSIFIER), backend=asked)
    assert (scorer.plan.backend, scorer.plan.warnings) == (backend, [])
    assert_same_scores(scorer.score(singles(FILES)), plain_labels(folder, FILES))


@pytest.mark.parametrize(
    ("architecture", "auto_class"), [("vit", "AutoModel"), ("resnet", "AutoModel"), ("vit", CLASSIFIER)]
)
def test_embedding_is_the_pooled_vector_or_without_a_trained_pooler_the_first_token(tiny, architecture, auto_class):
    folder = tiny.make(architecture, auto_class)
    has_pooler = auto_class == "AutoModel"
    scorer = open_scorer(folder, task=None if has_pooler else "image-feature-extraction")
    plain = pipeline("image-feature-extraction", str(folder), device="cpu")(opened(FILES), pool=has_pooler)
    expected = [np.ravel(one[0] if has_pooler else one[0][0]) for one in plain]
    np.testing.assert_allclose(embeddings(scorer.score(singles(FILES))), expected, atol=1e-4)
    assert scorer.plan.warnings == []


def test_timm_model_has_its_preprocessing_in_its_config(tmp_path):
    import timm

    torch.manual_seed(0)
    timm.models.save_for_hf(timm.create_model("test_vit"), tmp_path, safe_serialization=True)
    edit_json(tmp_path / "config.json", model_args={})  # transformers cannot take those that timm has just saved.
    results = open_scorer(tmp_path).score(singles(FILES[:3]))
    expected = pipeline("image-classification", str(tmp_path))(opened(FILES[:3]), top_k=1)
    for result, (best,) in zip(results, expected, strict=True):
        assert (result["label"], result["score"]) == (best["label"], pytest.approx(best["score"], rel=1e-4))


def test_vit_runs_in_int8_near_its_exact_answers(tiny):
    folder = tiny.make("vit", "AutoModel", initializer_range=0.05)
    exact, int8 = (embeddings(open_scorer(folder, precision=p).score(singles(FILES))) for p in ("exact", "int8"))
    assert 0 < np.abs(exact - int8).max() < 0.05


def test_boxes_are_in_the_images_own_pixels_whatever_shares_the_batch(tiny):
    folder = tiny.make("yolos", "AutoModelForObjectDetection")
    files = FILES[: len(SIZES)]
    assert_same_objects(open_scorer(folder, threshold=0.2).score(singles(files)), plain_objects(folder, files, 0.2))


def claiming(width, height):
    """Returns a small PNG whose header states another size."""
    file = bytearray(FILES[0])
    file[16:24] = struct.pack(">II", width, height)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return bytes(file)


def test_bad_cells_fail_their_own_rows_and_paths_are_read(tiny, tmp_path):
    (path := tmp_path / "my cat's.png").write_bytes(FILES[0])
    causes = {
        b"": "not a complete image",
        FILES[0][:200]: "not a complete image",
        claiming(12_000, 12_000): "million pixels",
        claiming(100_000, 100_000): "million pixels",
        saved(Image.new("L", (3000, 1))): "times as long",
        str(tmp_path): "no file",
        "/dev/zero": "no file",
        "a cat " * 2000: "no file",
    }
    good = [FILES[0], str(path), path.as_uri(), f"file:{path}"]
    results = scorer_of(tiny.make("vit", CLASSIFIER)).score(singles([*causes, *good]))
    for result, cause in zip(results, causes.values(), strict=False):
        assert list(result) == ["error"] and cause in result["error"]
    assert_same_scores(results[len(causes) :], plain_labels(tiny.make("vit", CLASSIFIER), FILES[:1]) * len(good))


@given(st.integers(0, len(FILES) - 1), st.integers(0, 400), st.binary(min_size=1, max_size=4))
def test_damaged_file_gives_a_result_or_a_row_error(tiny, which, place, damage):
    file = FILES[which][:place] + damage + FILES[which][place + len(damage) :]
    (result,) = scorer_of(tiny.make("vit", CLASSIFIER)).score([(file,)])
    assert ("error" in result) != ("label" in result)


def test_url_is_never_fetched(tiny):
    asked = []
    folder = tiny.make("vit", CLASSIFIER)
    as_it_is = open_scorer(pipeline("image-classification", str(folder), device="cpu"), task="pipeline")
    with serve(lambda *request: asked.append(request) or (200, {}, FILES[0])) as address:
        for scorer in (scorer_of(folder), as_it_is):
            results = scorer.score(singles([f"{address}/cat.png", f" {address.upper()}/cat.png"]))
            assert all("URL" in result["error"] for result in results)
    assert not asked


def test_sixteen_bit_grey_reads_as_its_eight_bit_copy(tiny):
    grey = make_image().convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    one, other = scorer_of(tiny.make("vit", CLASSIFIER)).score(singles([saved(grey), saved(deep)]))
    assert one["scores"] == pytest.approx(other["scores"], abs=1e-5)


def test_only_so_many_bytes_of_images_are_prepared_at_once(tiny, monkeypatch):
    monkeypatch.setattr("sparkhf.engine.scorer.SLICE_BYTES", 4 * 3 * 32 * 32 * 4)
    rows = singles(saved(make_image(seed)) for seed in range(10))
    assert [len(part) for part in scorer_of(tiny.make("vit", CLASSIFIER)).stream([rows])] == [4, 4, 2]


@pytest.mark.parametrize("settings", [{"max_length": 8}, {"backend": "deepspeed"}, {"long_text": "window"}])
def test_settings_for_text_are_refused(tiny, settings):
    with pytest.raises(UsageError, match=next(iter(settings))):
        open_scorer(tiny.make("vit", CLASSIFIER), **settings)


def test_pipeline_object_brings_its_processor_and_its_weights_as_they_are(tiny):
    plain = pipeline("image-classification", str(tiny.make("vit", CLASSIFIER)), device="cpu")
    plain.image_processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=[0, 0, 0])
    with torch.no_grad():
        plain.model.classifier.weight.neg_()
    expected = [{one["label"]: one["score"] for one in result} for result in plain(opened(FILES[:3]))]
    assert_same_scores(open_scorer(plain).score(singles(FILES[:3])), expected)


def test_fast_is_never_int8(tiny, monkeypatch, tmp_path):
    monkeypatch.setenv("SPARKHF_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("sparkhf.engine.planner.measure_speedups", lambda: {"int8": 4.0, "bf16": 2.0})
    assert open_scorer(tiny.make("vit", "AutoModel"), precision="fast").plan.precision == "bf16"
