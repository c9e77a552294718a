"""What gcq, qat and a search that stops trials do to the trained model.

python -m benchmarks.quality [gcq] [qat] [search] [--model MODEL]
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch

import sparkhf
from benchmarks import DATA
from benchmarks.runs import sample, session, sharded, show, side_by_side, table
from sparkhf.distributed import codec
from sparkhf.settings.model import ModelSettings
from sparkhf.spark.labels.measure import measure
from sparkhf.spark.udf.predict import deploy_model

RATES = [2e-5, 2e-4, 2e-3, 2e-2]


def cola(spark, options, rows, held=None):
    files = {"input": ("cola/train.parquet", rows), "validation": ("cola/validation.parquet", held)}
    tables = {role: table(spark, sample(*file)) for role, file in files.items()}
    return {"model": options.model, "column": "sentence", **tables}


def codec_seconds(values):
    """On one thread, for one of two ranks."""
    rows = torch.randn(8192, codec.ROW_LENGTH)
    best = float("inf")
    for _ in range(3):
        start = time.perf_counter()
        coded = codec.encode(rows.add_(1), 0.99)
        codec.average(coded, 2)
        codec.decode(coded, rows)
        best = min(best, time.perf_counter() - start)
    return best * values / rows.numel()


def gcq(spark, options):
    """The other seeds are on one worker: two reach the same weights, but for the dropout that is drawn."""
    with sharded(**cola(spark, options, options.rows), epochs=1, batch_size=32, learning_rate=1e-4) as runs:
        states = [runs.state(launcher="horovod", workers=2, seed=0, gcq=compresses) for compresses in (False, True)]
        others = side_by_side(lambda seed: runs.state(seed=seed), (1, 2), 2)
    named = zip(("fp32, seed 0", "gcq, seed 0", "fp32, seed 1", "fp32, seed 2"), (*states, *others), strict=True)
    lines = [(name, *(f"{one.epochs[0][metric]:.3f}" for metric in ("matthews", "loss"))) for name, one in named]
    show(("CoLA", "Matthews", "Loss"), *lines)
    sent = [one.bytes_sent / one.step / 2 for one in states]
    seconds = [32 / one.rows_per_second for one in states]
    show(
        ("Exchange", "MB a rank and step", "Seconds a step", "At 10 Gbit/s", "At 1 Gbit/s"),
        *(
            (name, f"{size / 1e6:.1f}", *(f"{step + size * 8 / speed:.2f}" for speed in (float("inf"), 1e10, 1e9)))
            for name, size, step in zip(("fp32", "gcq"), sent, seconds, strict=True)
        ),
    )
    coding = codec_seconds(sent[0] / 4)
    print(f"{sent[0] / sent[1]:.2f}x fewer bytes. Coding takes {coding:.3f} s, which the link takes for the bytes")
    print(f"spared at {(sent[0] - sent[1]) * 8 / coding / 1e9:.1f} Gbit/s.")


def qat(spark, options):
    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        tables = sparkhf.prepare(input=DATA / "wnut_17", output=Path(scratch), label="ner_tags").tables
        entities = {"model": options.model, "task": "token-classification", "column": "tokens", "label": "ner_tags"}
        entities.update(input=tables["train"], validation=tables["validation"], learning_rate=1e-4, epochs=1)
        cases = {"CoLA": ({**cola(spark, options, options.rows), "learning_rate": 1e-4, "epochs": 1}, "matthews")}
        for name, (settings, metric) in {**cases, "wnut_17": (entities, "f1")}.items():
            with sharded(**settings, batch_size=32) as runs:

                def scores(rounds, runs=runs, metric=metric):
                    with runs.trained(qat=rounds) as run:
                        state = run.state()
                        runs.spec.model.copy_supporting_files(folder := run.path / state.best)
                        model = deploy_model(
                            spark, ModelSettings(model=folder, task=runs.setup.task.name, precision="int8"), {}
                        )
                        in_int8 = measure(runs.data.validation, model).metrics[metric]
                        return state.epochs[state.best_epoch - 1][metric], in_int8, state.rows_per_second

                (exact, after, speed), (validated, aware, own_speed) = side_by_side(scores, (False, True), 2)
            figures = (f"{100 * score:.1f}" for score in (exact, after, validated, aware))
            lines.append((name, metric, *figures, f"{speed / own_speed:.1f}x"))
    show(("Data", "Metric", "fp32", "int8 after", "qat, in validation", "qat, scored in int8", "Time of qat"), *lines)


def search(spark, options):
    job = {
        **cola(spark, options, options.rows // 5, held=400),
        "epochs": 4,
        "batch_size": 32,
        "search": {"learning_rate": RATES},
    }
    lines = []
    for name, halving in (("Full grid", 1), ("Successive halving", 3)):
        found = sparkhf.tune(**job, halving=halving)
        epochs, scores = zip(*((one.epochs, one.score and round(one.score, 3)) for one in found.trials), strict=True)
        lines.append((name, found.best["learning_rate"], scores, epochs, f"{sum(epochs) / 16:.0%}", found.seconds))
    show(("Search", "Winner", "Best validation loss", "Epochs", "Of the grid's", "Seconds"), *lines)


def main():
    parts = {"gcq": gcq, "qat": qat, "search": search}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--rows", type=int, default=4000, help="of CoLA; the search takes a fifth of them")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with session() as spark:
        for part in options.parts or parts:
            parts[part](spark, options)


if __name__ == "__main__":
    main()
