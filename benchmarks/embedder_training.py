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


def open_starting_model(options):
    model = SentenceTransformer(options.model, device="cpu")
    model.max_seq_length = options.max_length
    return model


def train_with_peer(training, sampler, precision, options, seed):
    """Returns the rows per second of sentence-transformers' trainer with the fused optimizer, and its model."""
    model = open_starting_model(options)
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
            seed=seed,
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


def train_with_sparkhf(spark, training, validation, options, seed):
    """Returns sparkhf's final training state, and its model as sentence-transformers opens it."""
    # There is one epoch to choose from, so a few validation rows will do.
    tables = {
        "input": to_spark(spark, training[COLUMNS]),
        "validation": to_spark(spark, validation[COLUMNS].head(BATCH_SIZE)),
    }
    settings = {"epochs": 1, "batch_size": BATCH_SIZE, "learning_rate": LEARNING_RATE, "seed": seed}
    settings["max_length"] = options.max_length
    with (
        prepare_runs(model=options.model, task="feature-extraction", column=COLUMNS, **tables, **settings) as runs,
        runs.finished_run(threads=options.threads) as run,
    ):
        folder = run.path / run.state().best
        runs.spec.model.copy_supporting_files(folder)
        return run.state(), SentenceTransformer(str(folder), device="cpu")


def run_contenders(spark, training, validation, peers, options, seed):
    """Yields each contender's name, its rows per second and its metrics."""
    state, model = train_with_sparkhf(spark, training, validation, options, seed)
    log_progress(f"Seed {seed}: sparkhf has trained in {state.precision}.")
    yield "sparkhf", state.rows_per_second, *measure_retrieval(model, validation)
    for name in peers:
        speed, model = train_with_peer(training, SAMPLER_BY_PEER[name], state.precision, options, seed)
        yield name, speed, *measure_retrieval(model, validation)


def main():
    parser = make_parser("benchmarks.embedder_training", __doc__)
    add_cases_argument(parser, SAMPLER_BY_PEER)
    parser.add_argument("--model", default=MODEL, help="the model to start from")
    parser.add_argument("--rows", type=int, default=4000, help="the training pairs, for one epoch")
    parser.add_argument("--max-length", type=int, default=256, help="the tokens that are read of each text")
    parser.add_argument("--seeds", type=int, nargs="+", default=[42], help="a run of each trainer is made for each")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="the threads of each trainer")
    add_data_argument(parser, DATA_FILES)
    options = parser.parse_args()
    require_files(parser, options.data, DATA_FILES)
    peers = selected_cases(parser, options, SAMPLER_BY_PEER)
    training = read_sample(options.data / DATA_FILES[0], options.rows)
    validation = read_sample(options.data / DATA_FILES[1], VALIDATION_ROWS)

    with training_session() as spark, quiet_transformers():
        # The peer gets sparkhf's allocator settings, but keeps torch's usual cache size for compiled kernels.
        os.environ.update(ONEDNN_PRIMITIVE_CACHE_CAPACITY="1024", LRU_CACHE_CAPACITY="1024")
        set_up_process(options.threads, keeps_memory=True)
        scores_before = measure_retrieval(open_starting_model(options), validation)
        table_rows = [("Before training", "", "", *(f"{score:.4f}" for score in scores_before))]
        for seed in options.seeds:
            for name, speed, *scores in run_contenders(spark, training, validation, peers, options, seed):
                table_rows.append((name, seed, f"{speed:.2f}", *(f"{score:.4f}" for score in scores)))
                log_progress(*table_rows[-1])
    print_table(("Trainer", "Seed", "Pairs/s", "Recall at 10", "MRR", "nDCG at 10"), table_rows)


if __name__ == "__main__":
    main()
