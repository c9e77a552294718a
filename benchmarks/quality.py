"""Measures what three training features save, and what they do to the trained model's quality.

gcq:     gradient compression, on two Horovod ranks
qat:     quantization-aware training, beside int8 quantization after training
search:  a hyperparameter search with successive halving, beside the full grid
"""

import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

import sparkhf
from benchmarks import common
from benchmarks.data import add_data_argument, read_sample, require_files
from benchmarks.training_runs import map_concurrently, prepare_runs, to_spark, training_session
from sparkhf.distributed import codec
from sparkhf.settings.model import ModelSettings
from sparkhf.spark.labels.measure import Question, measure
from sparkhf.spark.udf.predict import deploy_model

BATCH_SIZE = 32
GCQ_RANKS = 2
SEARCH_EPOCHS = 4
SEARCH_LEARNING_RATES = [2e-5, 2e-4, 2e-3, 2e-2]
COLA_TRAINING = "cola/train.parquet"
COLA_VALIDATION = "cola/validation.parquet"
COLA_FILES = (COLA_TRAINING, COLA_VALIDATION)
WNUT_FILES = ("wnut_17/train.parquet", "wnut_17/validation.parquet")


def cola_settings(spark, options, training_rows, validation_rows=None):
    """Returns the settings that train the model on a sample of CoLA."""
    return {
        "model": options.model,
        "column": "sentence",
        "input": to_spark(spark, read_sample(options.data / COLA_TRAINING, training_rows)),
        "validation": to_spark(spark, read_sample(options.data / COLA_VALIDATION, validation_rows)),
    }


def time_compression(gradient_values):
    """Returns the seconds that one thread of a rank takes to encode, average and decode that many gradient values."""
    gradients = torch.randn(8192, codec.ROW_LENGTH)
    best_seconds = float("inf")
    for _ in range(3):
        start = time.perf_counter()
        encoded = codec.encode(gradients.add_(1), 0.99)
        codec.average(encoded, GCQ_RANKS)
        codec.decode(encoded, gradients)
        best_seconds = min(best_seconds, time.perf_counter() - start)
    return best_seconds * gradient_values / gradients.numel()


def measure_gcq(spark, options):
    """Prints the quality and the network traffic with and without gradient compression.

    Two more seeds show the noise in quality. They run on one worker, which reaches the same weights as two would,
    but for the dropout that is drawn.
    """
    settings = cola_settings(spark, options, options.rows)
    with prepare_runs(**settings, epochs=1, batch_size=BATCH_SIZE, learning_rate=1e-4) as runs:
        fp32 = runs.train(launcher="horovod", workers=GCQ_RANKS, seed=0, gcq=False)
        compressed = runs.train(launcher="horovod", workers=GCQ_RANKS, seed=0, gcq=True)
        seed_1, seed_2 = map_concurrently(lambda seed: runs.train(seed=seed), (1, 2))
    states = {"fp32, seed 0": fp32, "gcq, seed 0": compressed, "fp32, seed 1": seed_1, "fp32, seed 2": seed_2}
    table_rows = []
    for name, state in states.items():
        metrics = state.epochs[0]
        table_rows.append((name, f"{metrics['matthews']:.3f}", f"{metrics['loss']:.3f}"))
    common.print_table(("CoLA", "Matthews", "Loss"), table_rows)
    print_traffic({"fp32": fp32, "gcq": compressed})


def print_traffic(states):
    """Prints the bytes and the time of a step, and the link speed below which compression pays."""
    step_bytes = {name: state.bytes_sent / state.step / GCQ_RANKS for name, state in states.items()}
    table_rows = []
    for name, state in states.items():
        step_seconds = BATCH_SIZE / state.rows_per_second
        step_bits = step_bytes[name] * 8
        seconds_by_link = (step_seconds, step_seconds + step_bits / 1e10, step_seconds + step_bits / 1e9)
        table_rows.append((name, f"{step_bytes[name] / 1e6:.1f}", *(f"{seconds:.2f}" for seconds in seconds_by_link)))
    common.print_table(("Gradients", "MB a rank and step", "Seconds a step", "At 10 Gbit/s", "At 1 Gbit/s"), table_rows)

    compression_seconds = time_compression(gradient_values=step_bytes["fp32"] / 4)
    saved_bits = (step_bytes["fp32"] - step_bytes["gcq"]) * 8
    print(
        f"gcq sends {step_bytes['fp32'] / step_bytes['gcq']:.2f}x fewer bytes. Compression takes "
        f"{compression_seconds:.3f} s a step, so it pays below {saved_bits / compression_seconds / 1e9:.1f} Gbit/s."
    )


@dataclass(frozen=True)
class QuantizedRun:
    """A run's metric in the training loop's own validation, the same metric scored in int8, and the run's speed."""

    validation_score: float
    int8_score: float
    rows_per_second: float


def train_and_score_in_int8(spark, runs, metric, qat):
    with runs.finished_run(qat=qat) as run:
        state = run.state()
        model_folder = run.path / state.best
        runs.spec.model.copy_supporting_files(model_folder)
        settings = ModelSettings(model=model_folder, task=runs.setup.task.name, precision="int8")
        with measure(runs.data.validation, deploy_model(spark, settings, {}), Question()) as scored:
            int8_metrics = scored.findings.metrics
        return QuantizedRun(
            validation_score=state.epochs[state.best_epoch - 1][metric],
            int8_score=int8_metrics[metric],
            rows_per_second=state.rows_per_second,
        )


def measure_qat(spark, options):
    """Prints the quality in int8 with and without quantization-aware training, on CoLA and on WNUT 17."""
    table_rows = []
    with tempfile.TemporaryDirectory() as scratch:
        wnut_tables = sparkhf.prepare(input=options.data / "wnut_17", output=Path(scratch), label="ner_tags").tables
        wnut_settings = {
            "model": options.model,
            "task": "token-classification",
            "column": "tokens",
            "label": "ner_tags",
            "input": wnut_tables["train"],
            "validation": wnut_tables["validation"],
        }
        datasets = [("CoLA", cola_settings(spark, options, options.rows), "matthews"), ("wnut_17", wnut_settings, "f1")]
        for name, settings, metric in datasets:
            with prepare_runs(**settings, epochs=1, batch_size=BATCH_SIZE, learning_rate=1e-4) as runs:
                plain, qat = map_concurrently(partial(train_and_score_in_int8, spark, runs, metric), (False, True))
            scores = (plain.validation_score, plain.int8_score, qat.validation_score, qat.int8_score)
            points = [f"{100 * score:.1f}" for score in scores]
            table_rows.append((name, metric, *points, f"{plain.rows_per_second / qat.rows_per_second:.1f}x"))
    header = ("Data", "Metric", "fp32", "int8 after", "qat, in validation", "qat, scored in int8", "Time of qat")
    common.print_table(header, table_rows)


def measure_search(spark, options):
    """Prints the best learning rate and the epochs spent, for the full grid and for successive halving."""
    settings = cola_settings(spark, options, options.rows // 5, validation_rows=400)
    settings.update(epochs=SEARCH_EPOCHS, batch_size=BATCH_SIZE, search={"learning_rate": SEARCH_LEARNING_RATES})
    grid_epochs = SEARCH_EPOCHS * len(SEARCH_LEARNING_RATES)
    table_rows = []
    for name, halving in (("Full grid", 1), ("Successive halving", 3)):
        summary = sparkhf.tune(**settings, halving=halving)
        epochs = tuple(trial.epochs for trial in summary.trials)
        losses = tuple(None if trial.score is None else round(trial.score, 3) for trial in summary.trials)
        share_of_grid = f"{sum(epochs) / grid_epochs:.0%}"
        table_rows.append((name, summary.best["learning_rate"], losses, epochs, share_of_grid, summary.seconds))
    common.print_table(("Search", "Winner", "Best validation loss", "Epochs", "Of the grid's", "Seconds"), table_rows)


CASES = {"gcq": measure_gcq, "qat": measure_qat, "search": measure_search}


def main():
    parser = common.make_parser("benchmarks.quality", __doc__)
    common.add_cases_argument(parser, CASES)
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="the model to fine-tune")
    parser.add_argument("--rows", type=int, default=4000, help="CoLA rows to train on; the search takes a fifth")
    add_data_argument(parser, COLA_FILES + WNUT_FILES)
    options = parser.parse_args()
    case_names = common.selected_cases(parser, options, CASES)
    require_files(parser, options.data, COLA_FILES + WNUT_FILES if "qat" in case_names else COLA_FILES)

    torch.set_num_threads(1)
    with training_session() as spark:
        for name in case_names:
            CASES[name](spark, options)


if __name__ == "__main__":
    main()
