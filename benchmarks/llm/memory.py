"""Measures by how much a process's resident memory grows at its peak, from before the model loads until it has run.

Each contender has a new process, on a node that has no plan yet. Pages that are mapped from the model's files count.
"""

import multiprocessing
import os
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.common import log_progress, print_table
from benchmarks.llm.large_model import make_large_model, open_scorer

PROMPTS = [f"Ticket {number}: my parcel has not arrived, and nobody answers. What now?" for number in range(32)]
NEW_TOKENS = 8
CONTENDERS = ("transformers, fp32", "exact", "fast", "bf16")


def _resident_bytes(field):
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def _open_plain(folder):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")

    def generate():
        inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
        return tokenizer.batch_decode(ids[:, -NEW_TOKENS:], skip_special_tokens=True)

    return generate


def _open_sparkhf(folder, precision, cleanup):
    scorer = open_scorer(folder, cleanup, precision=precision, chat=False, generation={"max_new_tokens": NEW_TOKENS})
    return lambda: [result["text"] for result in scorer.score([(prompt,) for prompt in PROMPTS])]


def measure(folder, contender):
    """Returns the growth of memory in bytes, the seconds to load and to generate, and the texts."""
    from transformers import LlamaForCausalLM  # noqa: F401 - The libraries' own memory is not the model's.

    from sparkhf.engine.runtime.process import set_up_process

    set_up_process(threads=os.cpu_count())
    before = _resident_bytes("VmRSS")
    with ExitStack() as cleanup:
        started = time.perf_counter()
        generate = _open_plain(folder) if contender == CONTENDERS[0] else _open_sparkhf(folder, contender, cleanup)
        loaded = time.perf_counter()
        texts = generate()
        return _resident_bytes("VmHWM") - before, loaded - started, time.perf_counter() - loaded, texts


def run(scratch, data):
    folder = make_large_model(scratch)
    weight_bytes = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    rows = []
    expected = None
    for contender in CONTENDERS:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            grown, load_seconds, seconds, texts = pool.apply(measure, [folder, contender])
        expected = expected or texts
        same = sum(text == other for text, other in zip(texts, expected, strict=True))
        sizes = [f"{grown / 1e9:.2f} GB", f"{grown / weight_bytes:.2f}"]
        rows.append([contender, *sizes, f"{load_seconds:.0f} s", f"{seconds:.1f} s", f"{same} of {len(texts)}"])
        log_progress(*rows[-1])
    print_table(["", "Peak memory", "x the weights", "Load and check", "Generate", "Same texts"], rows)
