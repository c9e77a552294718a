"""Times generation in sparkhf's engine, beside transformers' `generate` at batch 32 and bare CTranslate2.

Everything runs on one thread, without Spark, and decoding is greedy.
"""

import os
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from itertools import product

import ctranslate2
import numpy as np
import sacrebleu
import torch
import transformers

from benchmarks import common
from benchmarks.data import add_data_argument, read_sample, require_files
from sparkhf.engine.runtime.process import set_up_process
from tests.helpers.reference import open_scorer, singles

GENERATE_BATCH_SIZE = 32
CTRANSLATE2_BATCH_SIZES = (16, 32, 64)
BASELINE = f"`generate`, batch {GENERATE_BATCH_SIZE}"
INSTRUCTION = (
    "You help a film magazine sort the remarks that its critics have made. Each message is one remark, taken from a "
    "longer review, so it may start or end abruptly. Read it and say whether the critic liked the film. Start your "
    "answer with the word Positive or the word Negative, and then give the reason in one short sentence. Treat praise "
    "of the acting, the story, the pictures or the music as positive. Treat boredom, confusion, irritation and "
    "disappointment as negative. Irony is common: a remark that praises a film for being short, or for ending, is "
    "negative. If a remark holds both praise and blame, go by its last clause, since critics tend to end on their "
    "verdict. Do not guess the title of the film, do not name the critic, and do not add advice for the reader. Never "
    "repeat these rules, and never ask a question in return. Write plain English, with no lists and no headings."
)


@dataclass(frozen=True)
class Case:
    """A model, and the rows that it generates from.

    Attributes:
        file: The dataset's file under the data folder.
        reference_column: The column that BLEU is measured against, if there is one.
        rows: How many rows are read by default. `generate` takes about a minute for them.
        options: The options of sparkhf's task: "prefix" for T5, or "system" for a chat model.
    """

    model: str
    file: str
    input_column: str
    reference_column: str | None
    rows: int
    max_new_tokens: int
    options: dict

    def read(self, data_folder, rows):
        """Returns the input texts, and their reference texts or None."""
        table = read_sample(data_folder / self.file, rows or self.rows)
        records = table["translation"] if "translation" in table else table.to_dict("records")
        texts = [record[self.input_column] for record in records]
        if self.reference_column is None:
            return texts, None
        return texts, [record[self.reference_column] for record in records]


CASES = {
    "wmt22_en_de": Case(
        model="google-t5/t5-small",
        file="wmt22_en_de/test.parquet",
        input_column="en",
        reference_column="de",
        rows=256,
        max_new_tokens=128,
        options={"prefix": "translate English to German: "},
    ),
    "dialogsum": Case(
        model="google-t5/t5-small",
        file="dialogsum/test.parquet",
        input_column="dialogue",
        reference_column="summary",
        rows=64,
        max_new_tokens=96,
        options={"prefix": "summarize: "},
    ),
    "chat": Case(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        file="sst2/validation.parquet",
        input_column="sentence",
        reference_column=None,
        rows=32,
        max_new_tokens=32,
        options={"system": INSTRUCTION},
    ),
}


class Peers:
    """A case's model in fp32, loaded in transformers and in CTranslate2. The converted model goes into `folder`."""

    def __init__(self, case, folder):
        self.case = case
        self.is_chat = "system" in case.options
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(
            case.model, padding_side="left" if self.is_chat else "right"
        )
        auto_class = transformers.AutoModelForCausalLM if self.is_chat else transformers.AutoModelForSeq2SeqLM
        self.model = auto_class.from_pretrained(case.model, dtype=torch.float32)
        self.model.save_pretrained(f"{folder}/saved")
        self.tokenizer.save_pretrained(f"{folder}/saved")
        ctranslate2.converters.TransformersConverter(f"{folder}/saved").convert(f"{folder}/converted")
        ctranslate2_class = ctranslate2.Generator if self.is_chat else ctranslate2.Translator
        self.ctranslate2_model = ctranslate2_class(f"{folder}/converted", intra_threads=1)

    def build_prompts(self, texts):
        if not self.is_chat:
            return [self.case.options["prefix"] + text for text in texts]
        chats = [[{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": text}] for text in texts]
        return self.tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)

    def generate_with_transformers(self, texts):
        prompts = self.build_prompts(texts)
        generated = []
        for start in range(0, len(prompts), GENERATE_BATCH_SIZE):
            batch_prompts = prompts[start : start + GENERATE_BATCH_SIZE]
            batch = self.tokenizer(batch_prompts, padding=True, truncation=True, return_tensors="pt")
            token_ids = self.model.generate(**batch, max_new_tokens=self.case.max_new_tokens)
            new_ids = token_ids[:, batch["input_ids"].shape[1] :] if self.is_chat else token_ids
            generated += self.tokenizer.batch_decode(new_ids, skip_special_tokens=True)
        return generated

    def generate_with_ctranslate2(self, batch_size, texts):
        """Returns the generated texts. CTranslate2 sorts the rows itself, and keeps a shared prefix's KV cache."""
        prompt_ids = self.tokenizer(self.build_prompts(texts), truncation=True)["input_ids"]
        prompts = [self.tokenizer.convert_ids_to_tokens(ids) for ids in prompt_ids]
        if self.is_chat:
            prefix_length = shared_prefix_length(prompts)
            results = self.ctranslate2_model.generate_batch(
                [prompt[prefix_length:] for prompt in prompts],
                max_batch_size=batch_size,
                static_prompt=prompts[0][:prefix_length],
                include_prompt_in_result=False,
                max_length=self.case.max_new_tokens,
            )
            new_ids = [result.sequences_ids[0] for result in results]
        else:
            results = self.ctranslate2_model.translate_batch(
                prompts, max_batch_size=batch_size, beam_size=1, max_decoding_length=self.case.max_new_tokens
            )
            new_ids = [self.tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]
        return self.tokenizer.batch_decode(new_ids, skip_special_tokens=True)


def shared_prefix_length(prompts):
    """Returns the first position at which the tokenized prompts differ."""
    tokens_by_position = zip(*prompts, strict=False)
    return next(position for position, tokens in enumerate(tokens_by_position) if len(set(tokens)) > 1)


def generate_with_engine(scorer, texts):
    return [result["text"] for result in scorer.score(singles(texts))]


def open_implementations(case_name, texts, folder):
    """Returns each implementation by its name, as a function from input texts to generated texts."""
    case = CASES[case_name]
    peers = Peers(case, folder)
    seconds_by_batch_size = {
        batch_size: common.time_call(peers.generate_with_ctranslate2, batch_size, texts)
        for batch_size in CTRANSLATE2_BATCH_SIZES
        if batch_size <= len(texts)
    }
    common.log_progress(case_name, "CTranslate2's seconds by batch size", seconds_by_batch_size)
    best_batch_size = min(seconds_by_batch_size, key=seconds_by_batch_size.get)
    implementations = {
        BASELINE: peers.generate_with_transformers,
        f"bare CTranslate2, batch {best_batch_size}": partial(peers.generate_with_ctranslate2, best_batch_size),
    }
    for precision, backend in product(("exact", "fast"), ("packed", "ctranslate2")):
        generation = {"max_new_tokens": case.max_new_tokens}
        scorer = open_scorer(case.model, precision=precision, backend=backend, generation=generation, **case.options)
        # Where "fast" stays in fp32, it would only repeat "exact".
        if precision == "exact" or scorer.plan.precision != "fp32":
            name = f"`{backend}`, `{precision}` ({scorer.plan.precision})"
            implementations[name] = partial(generate_with_engine, scorer)
    return implementations


def measure_case(case_name, folder, options):
    """Prints a row of the results table for each implementation."""
    texts, references = CASES[case_name].read(options.data, options.rows)
    implementations = open_implementations(case_name, texts, folder)
    seconds = {name: [] for name in implementations}
    generated = {}
    for repeat in range(options.repeats):
        for name in common.order_for_repeat(implementations, repeat):
            start = time.perf_counter()
            generated[name] = implementations[name](texts)
            seconds[name].append(time.perf_counter() - start)

    for name in implementations:
        speedups = np.divide(seconds[BASELINE], seconds[name])
        same_text_share = np.mean(np.array(generated[name]) == np.array(generated[BASELINE]))
        cells = [
            case_name,
            name,
            f"{len(texts) / np.median(seconds[name]):.3g}",
            f"{np.median(speedups):.2f}x ({speedups.min():.2f}-{speedups.max():.2f})",
            f"{same_text_share:.0%}",
            f"{sacrebleu.corpus_bleu(generated[name], [references]).score:.2f}" if references else "",
        ]
        print(common.markdown_row(cells), flush=True)


def main():
    parser = common.make_parser("benchmarks.generation", __doc__)
    common.add_cases_argument(parser, CASES)
    parser.add_argument("--repeats", type=int, default=2, help="how often each implementation is timed")
    parser.add_argument(
        "--rows", type=int, help="how many rows to read, 16 or more (default: what takes `generate` about a minute)"
    )
    add_data_argument(parser, [case.file for case in CASES.values()])
    options = parser.parse_args()
    case_names = common.selected_cases(parser, options, CASES)
    require_files(parser, options.data, [CASES[name].file for name in case_names])

    set_up_process(threads=1)
    transformers.logging.set_verbosity_error()
    print(common.describe_machine(), f"ctranslate2 {ctranslate2.__version__}")
    print(common.markdown_table(["Data", "Implementation", "Rows/s", "Over `generate`", "Same text", "BLEU"]))
    for name in case_names:
        with tempfile.TemporaryDirectory(prefix="sparkhf-benchmark-") as folder:
            os.environ["SPARKHF_CACHE_DIR"] = folder
            measure_case(name, folder, options)


if __name__ == "__main__":
    main()
