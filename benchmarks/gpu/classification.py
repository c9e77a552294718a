"""Times text classification in sparkhf's engine, with and without DeepSpeed's kernels, beside the pipeline."""

from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
import transformers

from benchmarks.gpu.workload import LENGTH_QUANTILES, MAX_LENGTH, make_texts, make_tokenizer, measure_throughput
from sparkhf.engine.forward.linear import HALF_DTYPES
from sparkhf.engine.scorer import Scorer
from sparkhf.engine.spec import ModelSpec
from sparkhf.errors import UsageError

BATCH_SIZES = (8, 16, 32, 64, 128, 256, 512)
GPU_TOTAL_TOKENS = 5_000_000
CPU_TOTAL_TOKENS = 50_000
# The engine's scores are compared with the pipeline's on this many rows.
COMPARED_ROWS = 64


def score_with_pipeline(pipeline, batch_size, texts):
    """Returns the score of the first label for each text."""
    results = pipeline(texts, batch_size=batch_size, truncation=True, top_k=None)
    return [next(entry["score"] for entry in result if entry["label"] == "LABEL_0") for result in results]


def score_with_engine(scorer, texts):
    """Returns the score of the first label for each text."""
    return [result["scores"]["LABEL_0"] for result in scorer.score([(text,) for text in texts])]


def find_best_batch_size(pipeline, texts, seconds):
    """Returns the pipeline's fastest batch size. It tries larger ones until speed drops or memory runs out."""
    rates = {}
    for batch_size in BATCH_SIZES:
        score = partial(score_with_pipeline, pipeline, batch_size)
        try:
            rates[batch_size] = measure_throughput(score, texts, seconds, min_rows=batch_size)
        except torch.cuda.OutOfMemoryError:
            break
        if rates[batch_size] < 0.9 * max(rates.values()):
            break
    return max(rates, key=rates.get)


def count_flops_per_row(config, token_counts, backend):
    """Returns the mean floating-point operations of a row's matrix products. Padding does not count."""
    layers = config.num_hidden_layers
    if backend.startswith("packed"):
        # The packed encoder skips nearly all of a classifier's last layer.
        layers -= 1
    width = config.hidden_size
    return layers * float(np.mean(24 * width**2 * token_counts + 4 * width * token_counts**2))


def open_scorers(folder, precision, device):
    """Returns a scorer on the default backend and, where DeepSpeed can inject its kernels, a second one with those."""
    make_spec = partial(ModelSpec, folder.name, "text-classification", {}, MAX_LENGTH, precision)
    scorers = [Scorer(folder, make_spec(), device)]
    if find_spec("deepspeed"):
        try:
            scorers.append(Scorer(folder, make_spec(backend="deepspeed", kernel_inject=True), device))
        except UsageError as error:
            print(f"No DeepSpeed injection: {error}")
    for warning in scorers[0].plan.warnings:
        print(f"Warning: {warning}")
    return scorers


def compare_classification(model_name, config_values, folder, device, options):
    """Yields a row of the results table for each implementation, on short and on long text."""
    tokenizer, words = make_tokenizer()
    config = transformers.AutoConfig.for_model(**config_values)
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    precision = device.half_precisions[0] if device.gpu else "fp32"
    scorers = open_scorers(folder, precision, device)
    model.to(HALF_DTYPES.get(precision, torch.float32))
    pipeline = transformers.pipeline("text-classification", model, tokenizer=tokenizer, device=device.torch_device)

    for length in LENGTH_QUANTILES:
        texts, token_counts = make_texts(words, length, GPU_TOTAL_TOKENS if device.gpu else CPU_TOTAL_TOKENS)
        batch_size = find_best_batch_size(pipeline, texts, options.seconds / 4)
        score = partial(score_with_pipeline, pipeline, batch_size)
        expected_scores = np.array(score(texts[:COMPARED_ROWS]))
        pipeline_rate = measure_throughput(score, texts, options.seconds, min_rows=batch_size)
        measurements = {f"pipeline, batch {batch_size}": (pipeline_rate, 0.0)}
        for scorer in scorers:
            score = partial(score_with_engine, scorer)
            rate = measure_throughput(score, texts, options.seconds)
            worst_difference = np.abs(score(texts[:COMPARED_ROWS]) - expected_scores).max()
            measurements[scorer.plan.backend] = (rate, worst_difference)

        for implementation, (rate, worst_difference) in measurements.items():
            tflops = rate * count_flops_per_row(config, token_counts, implementation) / 1e12
            yield (
                model_name,
                length,
                precision,
                implementation,
                f"{rate:,.0f}",
                f"{rate / pipeline_rate:.2f}x",
                f"{tflops:.1f}",
                f"{tflops / options.peak_tflops:.0%}" if options.peak_tflops else "unknown",
                f"{worst_difference:.1g}",
            )
