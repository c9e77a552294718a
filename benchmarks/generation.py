"""Generation in sparkhf's engine, beside `generate` at batch 32 and bare CTranslate2, on one thread."""

import argparse
import os
import tempfile
from dataclasses import dataclass
from functools import partial
from itertools import product

import ctranslate2
import numpy as np
import sacrebleu
import torch
import transformers

from benchmarks.measure import machine, note
from benchmarks.task_cases import sample
from benchmarks.tasks import seconds
from sparkhf.engine.runtime.process import set_up_process
from tests.helpers.reference import open_scorer, singles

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
    model: str
    file: str
    columns: tuple  # the prompt's and the reference's
    rows: int
    most: int
    options: dict

    def data(self, rows):
        table = sample(self.file, rows or self.rows)
        records = table["translation"] if "translation" in table else table.to_dict("records")
        return [[record[name] for record in records] for name in self.columns]


T5 = "google-t5/t5-small"
CASES = {
    "wmt22_en_de": Case(T5, "wmt22_en_de/test", ("en", "de"), 256, 128, {"prefix": "translate English to German: "}),
    "dialogsum": Case(T5, "dialogsum/test", ("dialogue", "summary"), 64, 96, {"prefix": "summarize: "}),
    "chat": Case(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "sst2/validation", ("sentence",), 32, 32, {"system": INSTRUCTION}
    ),
}


class Peers:
    def __init__(self, case, folder):
        self.case = case
        self.chats = "system" in case.options
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(
            case.model, padding_side="left" if self.chats else "right"
        )
        kind = transformers.AutoModelForCausalLM if self.chats else transformers.AutoModelForSeq2SeqLM
        self.model = kind.from_pretrained(case.model, dtype=torch.float32)
        for part in (self.model, self.tokenizer):
            part.save_pretrained(f"{folder}/saved")
        ctranslate2.converters.TransformersConverter(f"{folder}/saved").convert(f"{folder}/converted")
        self.engine = (ctranslate2.Generator if self.chats else ctranslate2.Translator)(
            f"{folder}/converted", intra_threads=1
        )

    def prompts(self, texts):
        if not self.chats:
            return [self.case.options["prefix"] + text for text in texts]
        turns = [[{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": text}] for text in texts]
        return self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)

    def generate(self, texts):
        prompts = self.prompts(texts)
        written = []
        for start in range(0, len(prompts), 32):
            batch = self.tokenizer(prompts[start : start + 32], padding=True, truncation=True, return_tensors="pt")
            ids = self.model.generate(**batch, max_new_tokens=self.case.most)
            new = ids[:, batch["input_ids"].shape[1] :] if self.chats else ids
            written += self.tokenizer.batch_decode(new, skip_special_tokens=True)
        return written

    def bare(self, rows, texts):
        """It sorts the rows itself, and keeps the instruction's keys and values."""
        tokenizer = self.tokenizer
        most = self.case.most
        tokens = list(
            map(tokenizer.convert_ids_to_tokens, tokenizer(self.prompts(texts), truncation=True)["input_ids"])
        )
        if self.chats:
            shared = next(place for place, own in enumerate(zip(*tokens, strict=False)) if len(set(own)) > 1)
            how = {"static_prompt": tokens[0][:shared], "include_prompt_in_result": False, "max_length": most}
            ids = [
                one.sequences_ids[0]
                for one in self.engine.generate_batch([t[shared:] for t in tokens], max_batch_size=rows, **how)
            ]
        else:
            results = self.engine.translate_batch(tokens, max_batch_size=rows, beam_size=1, max_decoding_length=most)
            ids = [tokenizer.convert_tokens_to_ids(one.hypotheses[0]) for one in results]
        return tokenizer.batch_decode(ids, skip_special_tokens=True)


def in_engine(scorer, texts):
    return [result["text"] for result in scorer.score(singles(texts))]


def measure(name, folder, options):
    case = CASES[name]
    (texts, *references) = case.data(options.rows)
    peers = Peers(case, folder)
    ways = {"`generate`, batch 32": peers.generate}
    sweep = {rows: seconds(partial(peers.bare, rows, texts)) for rows in (16, 32, 64) if rows <= len(texts)}
    note(name, "CTranslate2's seconds by batch size", sweep)
    best = min(sweep, key=sweep.get)
    ways[f"bare CTranslate2, batch {best}"] = partial(peers.bare, best)
    for precision, backend in product(("exact", "fast"), ("packed", "ctranslate2")):
        scorer = open_scorer(
            case.model, precision=precision, backend=backend, generation={"max_new_tokens": case.most}, **case.options
        )
        if precision == "exact" or scorer.plan.precision != "fp32":
            ways[f"`{backend}`, `{precision}` ({scorer.plan.precision})"] = partial(in_engine, scorer)
    times = {way: [] for way in ways}
    written = {}
    for repeat in range(options.repeats):
        for way in list(ways)[:: -1 if repeat % 2 else 1]:
            times[way].append(seconds(lambda way=way: written.update({way: ways[way](texts)})))
    plain = next(iter(ways))
    for way in ways:
        ratios = np.divide(times[plain], times[way])
        same = np.mean(np.array(written[way]) == np.array(written[plain]))
        bleu = f"{sacrebleu.corpus_bleu(written[way], references).score:.2f}" if references else ""
        speed = f"{len(texts) / np.median(times[way]):.3g} | {np.median(ratios):.2f}x"
        speed += f" ({ratios.min():.2f}-{ratios.max():.2f})"
        print(f"| {name} | {way} | {speed} | {same:.0%} | {bleu} |", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--rows", type=int, help="by default, enough for about a minute of generate")
    options = parser.parse_args()
    set_up_process(threads=1)
    transformers.logging.set_verbosity_error()
    print(machine(), f"ctranslate2 {ctranslate2.__version__}")
    print("| Data | Way | Rows/s | Over `generate` | Same text | BLEU |", "| --- " * 6 + "|", sep="\n")
    for name in options.cases:
        with tempfile.TemporaryDirectory(prefix="sparkhf-benchmark-") as folder:
            os.environ["SPARKHF_CACHE_DIR"] = folder
            measure(name, folder, options)


if __name__ == "__main__":
    main()
