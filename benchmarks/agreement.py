"""Compares the labels in a scored table of reviews with the true labels, and with those of transformers' pipeline."""

import hashlib
from pathlib import Path

from tqdm import tqdm
from transformers import pipeline

import sparkhf
from benchmarks import CLASSIFIER
from benchmarks.common import make_parser

LABEL_NAMES = ["NEGATIVE", "POSITIVE"]


def classify_with_pipeline(texts, cache_file):
    """Returns the pipeline's label for each text at batch size 1. That is slow, so `cache_file` keeps the labels."""
    label_by_digest = {}
    if cache_file.exists():
        label_by_digest = dict(line.split() for line in cache_file.read_text().splitlines())
    digests = [hashlib.sha256(text.encode()).hexdigest() for text in texts]
    classify = pipeline("text-classification", CLASSIFIER, device="cpu")
    with cache_file.open("a", buffering=1) as file:
        for digest, text in zip(tqdm(digests, disable=None), texts, strict=True):
            if digest not in label_by_digest:
                label_by_digest[digest] = classify(text, truncation=True)[0]["label"]
                print(digest, label_by_digest[digest], file=file)
    return [label_by_digest[digest] for digest in digests]


def print_agreement(title, labels, expected_labels):
    equal = sum(label == expected for label, expected in zip(labels, expected_labels, strict=True))
    print(f"{title}: {equal} of {len(labels)} ({equal / len(labels):.2%})")


def main():
    parser = make_parser("benchmarks.agreement", __doc__)
    parser.add_argument("table", type=Path, help="the scoring job's output, with the columns id, label and prediction")
    parser.add_argument("--column", default="text", help="the column that was scored")
    parser.add_argument("--rows", type=int, help="run the pipeline on only this many rows, those with the lowest ids")
    parser.add_argument(
        "--notes",
        dest="cache_file",
        type=Path,
        default=Path.home() / ".cache" / "sparkhf-plain-labels.txt",
        help="the file that caches the pipeline's labels between runs",
    )
    options = parser.parse_args()

    table = sparkhf.spark_session().read.format("delta").load(str(options.table.absolute()))
    rows = table.orderBy("id").select(options.column, "label", "prediction.label").collect()
    texts, true_ids, sparkhf_labels = zip(*rows, strict=True)
    pipeline_labels = classify_with_pipeline(texts[: options.rows], options.cache_file)
    true_labels = [LABEL_NAMES[label_id] for label_id in true_ids]
    compared_rows = len(pipeline_labels)
    print_agreement("accuracy", sparkhf_labels, true_labels)
    print_agreement("accuracy of plain transformers", pipeline_labels, true_labels[:compared_rows])
    print_agreement("labels equal to plain transformers'", sparkhf_labels[:compared_rows], pipeline_labels)


if __name__ == "__main__":
    main()
