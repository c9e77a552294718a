"""Holds a scored table's labels against the true ones and against plain transformers'."""

import argparse
import hashlib
from pathlib import Path

from tqdm import tqdm
from transformers import pipeline

import sparkhf
from benchmarks import CLASSIFIER

TRUE_LABELS = ["NEGATIVE", "POSITIVE"]


def plain_labels(texts, notes):
    """The pipeline's label for each text on its own. It is slow, so labels are kept in the file `notes`."""
    known = dict(line.split() for line in notes.read_text().splitlines()) if notes.exists() else {}
    digests = [hashlib.sha256(text.encode()).hexdigest() for text in texts]
    classify = pipeline("text-classification", CLASSIFIER, device="cpu")
    with notes.open("a", buffering=1) as file:
        for digest, text in zip(tqdm(digests, disable=None), texts, strict=True):
            if digest not in known:
                known[digest] = classify(text, truncation=True)[0]["label"]
                print(digest, known[digest], file=file)
    return [known[digest] for digest in digests]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.agreement", description=__doc__)
    parser.add_argument("table", type=Path, help="the job's output, with the columns id, label and prediction")
    parser.add_argument("--column", default="text")
    parser.add_argument("--rows", type=int, help="hold only the first rows, by id, against plain transformers")
    parser.add_argument("--notes", type=Path, default=Path.home() / ".cache" / "sparkhf-plain-labels.txt")
    arguments = parser.parse_args()

    table = sparkhf.spark_session().read.format("delta").load(str(arguments.table.absolute()))
    rows = table.orderBy("id").select(arguments.column, "label", "prediction.label").collect()
    texts, truths, labels = zip(*rows, strict=True)
    plain = plain_labels(texts[: arguments.rows], arguments.notes)
    truths = [TRUE_LABELS[truth] for truth in truths]
    for title, these, those in (
        ("accuracy", labels, truths),
        ("accuracy of plain transformers", plain, truths[: len(plain)]),
        ("labels kept", labels[: len(plain)], plain),
    ):
        equal = sum(this == that for this, that in zip(these, those, strict=True))
        print(f"{title}: {equal} of {len(these)} ({equal / len(these):.2%})")


if __name__ == "__main__":
    main()
