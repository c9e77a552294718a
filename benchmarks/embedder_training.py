"""Fine-tunes an embedder on SQuAD's questions and passages, beside sentence-transformers' trainer.

Both get the same rows, cores, hyperparameters and precision. sentence-transformers measures all the models, by ranking
every validation passage for each validation question.
"""

import os
import tempfile
import time

import numpy as np
import transformers
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from benchmarks.common import add_cases_argument, log_progress, make_parser, print_table, selected_cases
from benchmarks.data import add_data_argument, read_sample, require_files
from benchmarks.training_runs import prepare_runs, to_spark, training_session
from sparkhf.compat import quiet_transformers
from sparkhf.engine.runtime.process import set_up_process
from sparkhf.training.loop import UNTIMED_STEPS

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
COLUMNS = ["question", "context"]
BATCH_SIZE = 32
LEARNING_RATE = 2e-5
VALIDATION_ROWS = 1000
DATA_FILES = ["squad/train.parquet", "squad/validation.parquet"]
# The sampler "no_duplicates" is what sentence-transformers recommends for this loss.
SAMPLER_BY_PEER = {"trainer": "batch_sampler", "no-duplicates": "no_duplicates"}


class RowClock(transformers.TrainerCallback):
    """Records when each step ends. A sampler's batches may be short, so the loss reports their sizes."""

    def __init__(self, loss):
        self.step_ends = []
        self.step_rows = []
        loss.register_forward_pre_hook(lambda _, arguments: self.step_rows.append(len(arguments[0][0]["input_ids"])))

    def on_step_end(self, *_, **__):
        self.step_ends.append(time.perf_counter())

    def rows_per_second(self):
        """Returns the speed without the first steps, which sparkhf does not time either."""
        return sum(self.step_rows[UNTIMED_STEPS:]) / (self.step_ends[-1] - self.step_ends[UNTIMED_STEPS - 1])


def measure_retrieval(model, validation):
    """Returns recall at 10, MRR and nDCG at 10. Each question has one passage."""
    passages = list(dict.fromkeys(validation["context"]))
    similarities = model.similarity(model.encode(list(validation["question"])), model.encode(passages)).numpy()
    own = similarities[np.arange(len(validation)), list(map(passages.index, validation["context"]))]
    ranks = (similarities >= own[:, None]).sum(axis=1)
    return (ranks <= 10).mean(), (1 / ranks).mean(), ((ranks <= 10) / np.log2(ranks + 1)).mean()


def train_with_peer(training, sampler, precision, options):
    """Returns the rows per second of sentence-transformers' trainer with the fused optimizer, and its model."""
    model = SentenceTransformer(options.model, device="cpu")
    loss = MultipleNegativesRankingLoss(model)
    clock = RowClock(loss)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = SentenceTransformerTrainingArguments(
            scratch,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH_SIZE,
            learning_rate=LEARNING_RATE,
            weight_decay=0.01,
            warmup_steps=len(training) // BATCH_SIZE // 10,
            batch_sampler=sampler,
            optim="adamw_torch_fused",
            bf16=precision == "bf16",
            seed=options.seed,
            use_cpu=True,
            save_strategy="no",
            logging_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        rows = Dataset.from_pandas(training[COLUMNS], preserve_index=False)
        trainer = SentenceTransformerTrainer(model, arguments, rows, loss=loss, callbacks=[clock])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return clock.rows_per_second(), model


def train_with_sparkhf(spark, training, validation, options):
    """Returns sparkhf's final training state, and its model as sentence-transformers opens it."""
    tables = {"input": to_spark(spark, training[COLUMNS]), "validation": to_spark(spark, validation[COLUMNS])}
    settings = {"epochs": 1, "batch_size": BATCH_SIZE, "learning_rate": LEARNING_RATE, "seed": options.seed}
    with (
        prepare_runs(model=options.model, task="feature-extraction", column=COLUMNS, **tables, **settings) as runs,
        runs.finished_run(threads=os.cpu_count()) as run,
    ):
        folder = run.path / run.state().best
        runs.spec.model.copy_supporting_files(folder)
        return run.state(), SentenceTransformer(str(folder), device="cpu")


def main():
    parser = make_parser("benchmarks.embedder_training", __doc__)
    add_cases_argument(parser, SAMPLER_BY_PEER)
    parser.add_argument("--model", default=MODEL, help="the model to start from")
    parser.add_argument("--rows", type=int, default=4000, help="the training pairs, for one epoch")
    parser.add_argument("--seed", type=int, default=42, help="the seed of both trainers")
    add_data_argument(parser, DATA_FILES)
    options = parser.parse_args()
    require_files(parser, options.data, DATA_FILES)
    training = read_sample(options.data / DATA_FILES[0], options.rows)
    validation = read_sample(options.data / DATA_FILES[1], VALIDATION_ROWS)

    with training_session() as spark, quiet_transformers():
        # The peer gets sparkhf's allocator settings, but keeps torch's usual cache size for compiled kernels.
        os.environ.update(ONEDNN_PRIMITIVE_CACHE_CAPACITY="1024", LRU_CACHE_CAPACITY="1024")
        set_up_process(os.cpu_count(), keeps_memory=True)
        results = {"Before training": (None, SentenceTransformer(options.model, device="cpu"))}
        state, model = train_with_sparkhf(spark, training, validation, options)
        log_progress("sparkhf", state.rows_per_second, state.epochs)
        for name in selected_cases(parser, options, SAMPLER_BY_PEER):
            results[name] = train_with_peer(training, SAMPLER_BY_PEER[name], state.precision, options)
            log_progress(name, results[name][0])
        fastest_peer = max(speed or 0 for speed, _ in results.values())
        results["sparkhf"] = (state.rows_per_second, model)
        table_rows = [
            (
                name,
                *((f"{speed:.1f}", f"{speed / fastest_peer:.2f}x") if speed else ("", "")),
                *(f"{score:.4f}" for score in measure_retrieval(model, validation)),
            )
            for name, (speed, model) in results.items()
        ]
    print_table((f"In {state.precision}", "Pairs/s", "Over the peer", "Recall at 10", "MRR", "nDCG at 10"), table_rows)


if __name__ == "__main__":
    main()
