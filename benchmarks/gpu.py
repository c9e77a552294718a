"""The engine against `pipeline` on one GPU, with random weights in real shapes. It needs no Spark and no network.

python -m benchmarks.gpu
"""

import argparse
import os
import random
import string
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import transformers

from sparkhf.compat import has_fused_adamw, quiet_transformers
from sparkhf.engine.forward.linear import HALF_DTYPES
from sparkhf.engine.forward.padded import PaddedModel
from sparkhf.engine.runtime.devices import choose_device
from sparkhf.engine.runtime.process import set_up_process
from sparkhf.engine.scorer import Scorer
from sparkhf.engine.spec import ModelSpec
from sparkhf.errors import UsageError
from sparkhf.tasks.base import Encoded
from sparkhf.training.packed import PackedTrainingPass

MAX_LENGTH = 512
NEW_TOKENS = 32
SHAPES = {
    "DistilBERT": ("distilbert", {}),
    "BERT-large": (
        "bert",
        {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096},
    ),
}
REHEARSAL = {
    "tiny": ("bert", {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128})
}
# Tokens in a row, at the middles of twenty equal shares of the rows, and the target over the pipeline.
# Short: SST-2's validation split (Socher et al. 2013). Long: IMDB's test split (Maas et al. 2011).
TEXTS = {
    "short": ([8, 11, 13, 15, 16, 18, 20, 21, 22, 24, 25, 26, 28, 29, 31, 33, 35, 39, 41, 47], 3),
    "long": ([66, 101, 136, 153, 163, 172, 182, 194, 208, 223, 242, 263, 287, 316, 356, 405, 467, 557, 707, 1003], 2),
}
BATCH_SIZES = (8, 16, 32, 64, 128, 256, 512)
MOST_TOKENS = 5_000_000
# Dense half-precision TFLOP/s, from the makers' data sheets. The first name found in the card's counts.
PEAKS = {"H200": 989, "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "A100": 312, "L40S": 362, "L40": 181, "L4": 121}
PEAKS |= {"A10G": 70, "A10": 125, "V100": 125, "T4": 65}


def make_tokenizer():
    """BERT's kind of tokenizer, over made-up words about as long as English tokens."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

    chance = random.Random(0)
    words = {"".join(chance.choices(string.ascii_lowercase, k=chance.choice([3, 3, 4]))) for _ in range(30_000)}
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *sorted(words)]
    core = Tokenizer(models.WordPiece({word: at for at, word in enumerate(vocabulary)}, unk_token="[UNK]"))
    core.normalizer = normalizers.BertNormalizer()
    core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    core.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="[PAD]",
        model_max_length=MAX_LENGTH,
        model_input_names=["input_ids", "attention_mask"],
    )
    return tokenizer, vocabulary[4:]


def make_texts(words, quantiles, tokens):
    chance = np.random.default_rng(0)
    places = chance.uniform(-0.5, len(quantiles) - 0.5, int(tokens / np.mean(quantiles)))
    lengths = np.interp(places, range(len(quantiles)), quantiles).round().astype(int)
    drawn = np.array(words, dtype=object)[chance.integers(len(words), size=lengths.sum())]
    return [" ".join(row[2:]) for row in np.split(drawn, lengths.cumsum()[:-1])], lengths.clip(max=MAX_LENGTH)


def rate(score, texts, seconds, least=64):
    """Rows a second, over as many rows as take about `seconds`, after runs that warm up and find that number."""
    rows = least
    while True:
        start = time.perf_counter()
        score(texts[:rows])
        taken = time.perf_counter() - start
        if rows > least and (taken >= seconds / 2 or rows >= len(texts)):
            return min(rows, len(texts)) / taken
        rows = max(least + 1, min(int(rows * seconds / taken), 16 * rows))


def with_pipeline(classify, batch_size, texts):
    results = classify(texts, batch_size=batch_size, truncation=True, top_k=None)
    return [next(entry["score"] for entry in result if entry["label"] == "LABEL_0") for result in results]


def with_engine(scorer, texts):
    return [result["scores"]["LABEL_0"] for result in scorer.score([(text,) for text in texts])]


def best_batch_size(classify, texts, seconds):
    rates = {}
    for size in BATCH_SIZES:
        try:
            rates[size] = rate(partial(with_pipeline, classify, size), texts, seconds, least=size)
        except torch.cuda.OutOfMemoryError:
            break
        if rates[size] < 0.9 * max(rates.values()):
            break
    return max(rates, key=rates.get)


def operations(config, lengths, backend):
    """For the mean row, without padding. The packed encoder all but skips a classifier's last layer."""
    layers = config.num_hidden_layers - backend.startswith("packed")
    width = config.hidden_size
    return layers * float(np.mean(24 * width**2 * lengths + 4 * width * lengths**2))


def open_engines(folder, precision, device):
    spec = partial(ModelSpec, folder.name, "text-classification", {}, MAX_LENGTH, precision)
    scorers = [Scorer(folder, spec(), device)]
    if find_spec("deepspeed"):
        try:
            scorers.append(Scorer(folder, spec(backend="deepspeed", kernel_inject=True), device))
        except UsageError as error:
            print(f"No DeepSpeed injection: {error}")
    for warning in scorers[0].plan.warnings:
        print(f"Warning: {warning}")
    return scorers


def compare(name, shape, folder, device, options):
    tokenizer, words = make_tokenizer()
    config = transformers.AutoConfig.for_model(shape[0], **shape[1])
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    precision = device.half_precisions[0] if device.gpu else "fp32"
    scorers = open_engines(folder, precision, device)
    model.to(HALF_DTYPES.get(precision, torch.float32))
    classify = transformers.pipeline("text-classification", model, tokenizer=tokenizer, device=device.torch_device)
    for kind, (quantiles, target) in TEXTS.items():
        texts, lengths = make_texts(words, quantiles, MOST_TOKENS if device.gpu else 50_000)
        size = best_batch_size(classify, texts, options.seconds / 4)
        plain = partial(with_pipeline, classify, size)
        expected = np.array(plain(texts[:64]))
        baseline = rate(plain, texts, options.seconds, least=size)
        ways = {f"pipeline, batch {size}": (baseline, 0.0)}
        for scorer in scorers:
            score = partial(with_engine, scorer)
            ways[scorer.plan.backend] = rate(score, texts, options.seconds), np.abs(score(texts[:64]) - expected).max()
        for way, (speed, difference) in ways.items():
            flops = speed * operations(config, lengths, way) / 1e12
            share = f"{flops / options.peak_tflops:.0%}" if options.peak_tflops else "unknown"
            aim = f" (target {target}x)" if way == scorers[0].plan.backend else ""
            cells = [name, kind, precision, way, f"{speed:,.0f}", f"{speed / baseline:.2f}x{aim}", f"{flops:.1f}"]
            yield f"| {' | '.join(cells)} | {share} | {difference:.1g} |"


def compare_generation(folder, device, options):
    """Random weights never end a text, so this shows the cost of a step, and none of the gain from refilling."""
    tokenizer, words = make_tokenizer()
    shape = {"n_embd": 32, "n_layer": 2, "n_head": 2} if options.rehearse else {}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape)).eval()
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    precision = device.half_precisions[0] if device.gpu else "fp32"
    new = {"max_new_tokens": NEW_TOKENS}
    scorer = Scorer(
        folder, ModelSpec("GPT-2", "text-generation", {"generation": new}, MAX_LENGTH, precision, "packed"), device
    )
    model.to(device.torch_device, HALF_DTYPES.get(precision, torch.float32))
    tokenizer.padding_side = "left"
    (texts, _) = make_texts(words, TEXTS["short"][0], MOST_TOKENS // 10)

    def generate(size, some):
        for start in range(0, len(some), size):
            batch = tokenizer(some[start : start + size], padding=True, return_tensors="pt").to(device.torch_device)
            tokenizer.batch_decode(model.generate(**batch, **new, pad_token_id=0)[:, -NEW_TOKENS:].cpu())

    sizes = (32, 128, 512) if device.gpu else (32,)
    rates = {f"generate, batch {n}": rate(partial(generate, n), texts, options.seconds, least=n) for n in sizes}
    best = max(rates.values())
    rates["packed"] = rate(lambda some: scorer.score([(text,) for text in some]), texts, options.seconds)
    return [
        f"| GPT-2 | {NEW_TOKENS} new tokens | {precision} | {way} | {speed:,.0f} | {speed / best:.2f}x | | | |"
        for way, speed in rates.items()
    ]


def compare_training(device, options):
    """A step of AdamW on short texts in their natural order, with mixed precision and dropout."""
    architecture, shape = REHEARSAL["tiny"] if options.rehearse else SHAPES["DistilBERT"]
    config = transformers.AutoConfig.for_model(architecture, **shape)
    model = transformers.AutoModelForSequenceClassification.from_config(config).to(device.torch_device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=has_fused_adamw(device.kind))
    precision = device.half_precisions[0] if device.gpu else "bf16"
    (tokenizer, words) = make_tokenizer()
    rows = [Encoded(ids, None) for ids in tokenizer(make_texts(words, TEXTS["short"][0], 1_000_000)[0])["input_ids"]]

    def train(way, size, some):
        for start in range(0, len(some), size):
            batch = sorted(some[start : start + size], key=lambda row: -row.size)
            with torch.autocast(device.kind, HALF_DTYPES[precision]):
                loss = way.run(batch).float().logsumexp(dim=1).mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        float(loss.detach())  # waits for the card

    ways = {"padded": PaddedModel(model, "logits", "right"), "packed": PackedTrainingPass(model, "logits")}
    for size in (16, 256):
        rates = {name: rate(partial(train, way, size), rows, options.seconds, size) for name, way in ways.items()}
        for name, speed in rates.items():
            cells = f"training, batch {size} | {precision} | {name} | {speed:,.0f} | {speed / rates['padded']:.2f}x"
            yield f"| {architecture} | {cells} | | | |"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=3, help="how long each contender is timed")
    parser.add_argument("--peak-tflops", type=float, help="the card's dense half-precision peak, if it is not known")
    parser.add_argument("--rehearse", action="store_true", help="a tiny model on the CPU: the figures mean nothing")
    parser.add_argument("--threads", type=int, default=4, help="for every contender's tokenizer")
    options = parser.parse_args()
    set_up_process(options.threads)
    try:
        device = choose_device("cpu" if options.rehearse else "cuda", turn=(0, 1))
    except UsageError as error:
        parser.error(f"{error} To try the benchmark without one, add --rehearse.")
    gpu = device.gpu.name if device.gpu else "CPU"
    options.peak_tflops = options.peak_tflops or next((peak for name, peak in PEAKS.items() if name in gpu), None)
    lines = []
    with tempfile.TemporaryDirectory() as scratch, quiet_transformers():
        # DeepSpeed's kernels take minutes to build, and so are kept.
        os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(Path.home() / f".cache/sparkhf/kernels-{torch.__version__}"))
        os.environ["SPARKHF_CACHE_DIR"] = scratch
        for name, shape in (REHEARSAL if options.rehearse else SHAPES).items():
            lines += compare(name, shape, Path(scratch, name), device, options)
        lines += compare_generation(Path(scratch, "GPT-2"), device, options)
        lines += compare_training(device, options)
    print(f"{gpu}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    print("| Model | Text | Precision | Way | Rows/s | Over the peer | TFLOP/s | Of peak | Worst score difference |")
    print("| --- " * 9 + "|", *lines, sep="\n")


if __name__ == "__main__":
    main()
