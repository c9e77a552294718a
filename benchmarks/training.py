"""Training speed, against transformers' Trainer on the same cores, rows and precision.

python -m benchmarks.training [--steps N] [--precision fp32]
"""

import argparse
import inspect
import os
import tempfile
import time

import transformers

from benchmarks.runs import sample, session, sharded, show, table
from sparkhf.compat import quiet_transformers
from sparkhf.engine.runtime.process import set_up_process
from sparkhf.training.loop import UNTIMED_STEPS

MODEL = "distilbert/distilbert-base-uncased"
BATCH = 16
TARGETS = {"cola": 1.5, "sst2": 2}


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.ends = []

    def on_step_end(self, *_, **__):
        self.ends.append(time.perf_counter())


def with_trainer(training, validation, precision, grouped):
    """Tokenized beforehand and padded by the batch, with the fused optimizer, and sparkhf's settings and allocator."""
    transformers.set_seed(42)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    clock = Clock()
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
    rows, held = (
        [{**tokenizer(text), "label": label} for text, label in zip(part["sentence"], part["label"], strict=True)]
        for part in (training, validation)
    )
    grouping = {"group_by_length": True}
    if "train_sampling_strategy" in inspect.signature(transformers.TrainingArguments).parameters:
        grouping = {"train_sampling_strategy": "group_by_length"}
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch,
            **{"num_train_epochs": 1, "per_device_train_batch_size": BATCH, "learning_rate": 2e-5},
            **{"weight_decay": 0.01, "warmup_steps": len(rows) // BATCH // 10, "optim": "adamw_torch_fused"},
            **{"bf16": precision == "bf16", "use_cpu": True, "per_device_eval_batch_size": 32},
            **{"save_strategy": "no", "logging_strategy": "no", "report_to": [], "disable_tqdm": True},
            **(grouping if grouped else {}),
        )
        trainer = transformers.Trainer(model, arguments, transformers.DataCollatorWithPadding(tokenizer), rows)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(clock)
        trainer.train()
        predicted = trainer.predict(held)
    timed = clock.ends[UNTIMED_STEPS - 1 :]
    accuracy = (predicted.predictions.argmax(axis=1) == predicted.label_ids).mean()
    return BATCH * (len(timed) - 1) / (timed[-1] - timed[0]), predicted.metrics["test_loss"], accuracy


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--precision", default="auto", choices=["auto", "fp32", "bf16"], help="for all contenders")
    options = parser.parse_args()
    cores = os.cpu_count()
    lines = []
    with session() as spark, quiet_transformers():
        # For Trainer alone, as Spark is up: sparkhf's allocator, but torch's usual room for compiled kernels.
        os.environ.update(ONEDNN_PRIMITIVE_CACHE_CAPACITY="1024", LRU_CACHE_CAPACITY="1024")
        set_up_process(cores, keeps_memory=True)
        for name, target in TARGETS.items():
            rows = sample(f"{name}/train.parquet", BATCH * options.steps)
            held = sample(f"{name}/validation.parquet", 400)
            tables = {"input": table(spark, rows), "validation": table(spark, held)}
            with sharded(model=MODEL, column="sentence", epochs=1, precision=options.precision, **tables) as runs:
                ours = runs.state(threads=cores)
            ways = {
                "Trainer": with_trainer(rows, held, ours.precision, grouped=False),
                "Trainer, grouped by length": with_trainer(rows, held, ours.precision, grouped=True),
                f"sparkhf (target {target}x)": (ours.rows_per_second, *map(ours.epochs[0].get, ("loss", "accuracy"))),
            }
            for way, (speed, loss, accuracy) in ways.items():
                figures = f"{speed:.1f}", f"{speed / ways['Trainer'][0]:.2f}x", f"{loss:.3f}", f"{accuracy:.3f}"
                lines.append((name, ours.precision, way, *figures))
    show(("Data", "Precision", "Way", "Rows/s", "Over Trainer", "Validation loss", "Accuracy"), *lines)


if __name__ == "__main__":
    main()
