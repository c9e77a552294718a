"""What transformers' pipelines make of images."""

import io

import pytest
from PIL import Image
from transformers import pipeline

CLASSIFIER = "AutoModelForImageClassification"


def opened(files):
    """Returns a PIL image for the bytes of each file."""
    return [Image.open(io.BytesIO(file)) for file in files]


def plain_labels(model, files, top_k=3):
    """Returns the pipeline's scores of the best labels for each image."""
    results = pipeline("image-classification", str(model), device="cpu")(opened(files), top_k=top_k)
    return [{one["label"]: one["score"] for one in result} for result in results]


def plain_objects(model, files, threshold):
    """Returns the objects that the pipeline finds in each image alone, with their boxes clipped to the image."""
    detect = pipeline("object-detection", str(model), device="cpu")
    results = []
    for image in opened(files):
        found = sorted(detect(image, threshold=threshold), key=lambda one: -one["score"])
        for box in (one["box"] for one in found):
            box.update({edge: min(max(at, 0), image.size[edge[0] == "y"]) for edge, at in box.items()})
        results.append(found)
    return results


def assert_same_objects(results, expected):
    assert any(expected)
    for result, theirs in zip(results, expected, strict=True):
        for own, their in zip(result["objects"], theirs, strict=True):
            assert (own["label"], own["score"]) == (their["label"], pytest.approx(their["score"], abs=1e-3))
            assert own["box"] == pytest.approx(their["box"], abs=1)
