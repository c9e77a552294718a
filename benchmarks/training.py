"""Times sparkhf's training beside transformers' Trainer, on the same cores, rows and precision."""

import inspect
import os
import tempfile
import time
from dataclasses import dataclass

import transformers

from benchmarks.common import make_parser, print_table
from benchmarks.data import add_data_argument, read_sample, require_files
from benchmarks.training_runs import prepare_runs, to_spark, training_session
from sparkhf.compat import quiet_transformers
from sparkhf.engine.runtime.process import set_up_process
from sparkhf.training.loop import UNTIMED_STEPS

MODEL = "distilbert/distilbert-base-uncased"
BATCH_SIZE = 16
VALIDATION_ROWS = 400
DATASETS = ("cola", "sst2")
DATA_FILES = [f"{dataset}/{split}.parquet" for dataset in DATASETS for split in ("train", "validation")]


@dataclass(frozen=True)
class RunResult:
    """A training run's speed, and the trained model's metrics on the validation rows."""

    rows_per_second: float
    loss: float
    accuracy: float


class StepClock(transformers.TrainerCallback):
    """Records when each of Trainer's steps ends."""

    def __init__(self):
        self.step_ends = []

    def on_step_end(self, *_, **__):
        self.step_ends.append(time.perf_counter())

    def rows_per_second(self):
        """Returns the speed without the first steps, which sparkhf does not time either."""
        ends = self.step_ends[UNTIMED_STEPS - 1 :]
        return BATCH_SIZE * (len(ends) - 1) / (ends[-1] - ends[0])


def tokenize(tokenizer, frame):
    return [{**tokenizer(text), "label": label} for text, label in zip(frame["sentence"], frame["label"], strict=True)]


def length_grouping_arguments():
    """Returns the argument that groups Trainer's batches by length. Its name depends on transformers' version."""
    if "train_sampling_strategy" in inspect.signature(transformers.TrainingArguments).parameters:
        return {"train_sampling_strategy": "group_by_length"}
    return {"group_by_length": True}


def train_with_trainer(training, validation, precision, group_by_length):
    """Returns the `RunResult` of Trainer with sparkhf's hyperparameters and the fused optimizer.

    The rows are tokenized beforehand, and each batch is padded only to its own longest row.
    """
    transformers.set_seed(42)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    clock = StepClock()
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
    training_rows = tokenize(tokenizer, training)
    validation_rows = tokenize(tokenizer, validation)
    grouping = length_grouping_arguments() if group_by_length else {}
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH_SIZE,
            per_device_eval_batch_size=32,
            learning_rate=2e-5,
            weight_decay=0.01,
            warmup_steps=len(training_rows) // BATCH_SIZE // 10,
            optim="adamw_torch_fused",
            bf16=precision == "bf16",
            use_cpu=True,
            save_strategy="no",
            logging_strategy="no",
            report_to=[],
            disable_tqdm=True,
            **grouping,
        )
        trainer = transformers.Trainer(model, arguments, transformers.DataCollatorWithPadding(tokenizer), training_rows)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(clock)
        trainer.train()
        predicted = trainer.predict(validation_rows)
    accuracy = (predicted.predictions.argmax(axis=1) == predicted.label_ids).mean()
    return RunResult(clock.rows_per_second(), predicted.metrics["test_loss"], accuracy)


def compare_on_dataset(spark, dataset, options):
    """Yields a row of the results table for Trainer, for Trainer with batches grouped by length, and for sparkhf."""
    training = read_sample(options.data / dataset / "train.parquet", BATCH_SIZE * options.steps)
    validation = read_sample(options.data / dataset / "validation.parquet", VALIDATION_ROWS)
    tables = {"input": to_spark(spark, training), "validation": to_spark(spark, validation)}
    with prepare_runs(model=MODEL, column="sentence", epochs=1, precision=options.precision, **tables) as runs:
        state = runs.train(threads=os.cpu_count())
    # Trainer gets the precision that sparkhf chose for "auto".
    precision = state.precision
    results = {
        "Trainer": train_with_trainer(training, validation, precision, group_by_length=False),
        "Trainer, grouped by length": train_with_trainer(training, validation, precision, group_by_length=True),
        "sparkhf": RunResult(state.rows_per_second, state.epochs[0]["loss"], state.epochs[0]["accuracy"]),
    }
    for name, result in results.items():
        yield (
            dataset,
            precision,
            name,
            f"{result.rows_per_second:.1f}",
            f"{result.rows_per_second / results['Trainer'].rows_per_second:.2f}x",
            f"{result.loss:.3f}",
            f"{result.accuracy:.3f}",
        )


def main():
    parser = make_parser("benchmarks.training", __doc__)
    parser.add_argument("--steps", type=int, default=100, help=f"the training steps, of {BATCH_SIZE} rows each")
    parser.add_argument(
        "--precision", default="auto", choices=["auto", "fp32", "bf16"], help="the precision of sparkhf and of Trainer"
    )
    add_data_argument(parser, DATA_FILES)
    options = parser.parse_args()
    require_files(parser, options.data, DATA_FILES)

    table_rows = []
    with training_session() as spark, quiet_transformers():
        # Trainer gets sparkhf's allocator settings, but keeps torch's usual cache size for compiled kernels.
        # Spark is already up, so sparkhf's own ranks do not see these variables.
        os.environ.update(ONEDNN_PRIMITIVE_CACHE_CAPACITY="1024", LRU_CACHE_CAPACITY="1024")
        set_up_process(os.cpu_count(), keeps_memory=True)
        for dataset in DATASETS:
            table_rows += compare_on_dataset(spark, dataset, options)
    header = ("Data", "Precision", "Implementation", "Rows/s", "Over Trainer", "Validation loss", "Accuracy")
    print_table(header, table_rows)


if __name__ == "__main__":
    main()
