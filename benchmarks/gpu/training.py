"""Times a training step on packed sequences beside one on padded sequences.

The step is AdamW's, with mixed precision and dropout. Its batches are short texts in their natural order.
"""

from functools import partial

import torch
import transformers

from benchmarks.gpu.workload import MODELS, REHEARSAL_MODELS, make_texts, make_tokenizer, measure_throughput
from sparkhf.compat import has_fused_adamw
from sparkhf.engine.forward.linear import HALF_DTYPES
from sparkhf.engine.forward.padded import PaddedModel
from sparkhf.tasks.base import Encoded
from sparkhf.training.packed import PackedTrainingPass

BATCH_SIZES = (16, 256)


def compare_training(device, options):
    """Yields a row of the results table for the padded and the packed forward pass, at each batch size."""
    config_values = REHEARSAL_MODELS["tiny"] if options.rehearse else MODELS["DistilBERT"]
    config = transformers.AutoConfig.for_model(**config_values)
    model = transformers.AutoModelForSequenceClassification.from_config(config).to(device.torch_device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=has_fused_adamw(device.device_type))
    precision = device.half_precisions[0] if device.gpu else "bf16"
    tokenizer, words = make_tokenizer()
    texts, _ = make_texts(words, "short", total_tokens=1_000_000)
    all_sequences = [Encoded(ids, type_ids=None) for ids in tokenizer(texts)["input_ids"]]

    def train(forward_pass, batch_size, sequences):
        for start in range(0, len(sequences), batch_size):
            batch = sorted(sequences[start : start + batch_size], key=lambda sequence: -sequence.size)
            with torch.autocast(device.device_type, HALF_DTYPES[precision]):
                loss = forward_pass.run(batch).float().logsumexp(dim=1).mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        # Reading the loss waits for the GPU.
        float(loss.detach())

    forward_passes = {"padded": PaddedModel(model, "logits", "right"), "packed": PackedTrainingPass(model, "logits")}
    for batch_size in BATCH_SIZES:
        rates = {}
        for implementation, forward_pass in forward_passes.items():
            run = partial(train, forward_pass, batch_size)
            rates[implementation] = measure_throughput(run, all_sequences, options.seconds, min_rows=batch_size)
        workload = f"training, batch {batch_size}"
        for implementation, rate in rates.items():
            speedup = f"{rate / rates['padded']:.2f}x"
            yield config.model_type, workload, precision, implementation, f"{rate:,.0f}", speedup, "", "", ""
