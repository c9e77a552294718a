"""Times a GPT-2's generation in sparkhf's decoder beside transformers' `generate`.

Random weights never end a text. So this shows the cost of a decode step, and none of the gain of continuous batching.
"""

from functools import partial

import torch
import transformers

from benchmarks.gpu.workload import MAX_LENGTH, make_texts, make_tokenizer, measure_throughput
from sparkhf.engine.forward.linear import HALF_DTYPES
from sparkhf.engine.scorer import Scorer
from sparkhf.engine.spec import ModelSpec

NEW_TOKENS = 32


def compare_generation(folder, device, options):
    """Yields a row of the results table for `generate` at each batch size, and one for sparkhf."""
    tokenizer, words = make_tokenizer()
    config_values = {"n_embd": 32, "n_layer": 2, "n_head": 2} if options.rehearse else {}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**config_values)).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    precision = device.half_precisions[0] if device.gpu else "fp32"
    task_options = {"generation": {"max_new_tokens": NEW_TOKENS}}
    spec = ModelSpec("GPT-2", "text-generation", task_options, MAX_LENGTH, precision, backend="packed")
    scorer = Scorer(folder, spec, device)
    model.to(device.torch_device, HALF_DTYPES.get(precision, torch.float32))
    tokenizer.padding_side = "left"
    texts, _ = make_texts(words, "short", total_tokens=500_000)

    def generate_with_transformers(batch_size, prompts):
        for start in range(0, len(prompts), batch_size):
            batch = tokenizer(prompts[start : start + batch_size], padding=True, return_tensors="pt")
            token_ids = model.generate(**batch.to(device.torch_device), max_new_tokens=NEW_TOKENS, pad_token_id=0)
            tokenizer.batch_decode(token_ids[:, -NEW_TOKENS:].cpu())

    def generate_with_engine(prompts):
        scorer.score([(prompt,) for prompt in prompts])

    rates = {}
    for batch_size in (32, 128, 512) if device.gpu else (32,):
        generate = partial(generate_with_transformers, batch_size)
        rates[f"generate, batch {batch_size}"] = measure_throughput(generate, texts, options.seconds, batch_size)
    best_peer_rate = max(rates.values())
    rates["packed"] = measure_throughput(generate_with_engine, texts, options.seconds)
    for implementation, rate in rates.items():
        speedup = f"{rate / best_peer_rate:.2f}x"
        yield "GPT-2", f"{NEW_TOKENS} new tokens", precision, implementation, f"{rate:,.0f}", speedup, "", "", ""
