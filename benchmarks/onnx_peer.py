"""ONNX Runtime as a careful engineer would set it up: sorted batches, one thread."""

from functools import cache

import numpy as np

TOKENS_A_BATCH = 512


def export(model_name, folder):
    """Leaves fusing to the session: the offline transformer optimizer's attention kernel is slower on AVX2."""
    import torch
    from onnxruntime.quantization import quantize_dynamic
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(model_name, attn_implementation="eager").eval()
    ids = torch.ones(2, 8, dtype=torch.long)
    mask = torch.tensor([[1] * 8, [1] * 5 + [0] * 3])
    names = ["input_ids", "attention_mask"]
    torch.onnx.export(
        model,
        (ids, mask),
        folder / "fp32.onnx",
        input_names=names,
        output_names=["logits"],
        dynamic_axes={**{name: {0: "rows", 1: "tokens"} for name in names}, "logits": {0: "rows"}},
        opset_version=17,
        dynamo=False,
    )
    quantize_dynamic(folder / "fp32.onnx", folder / "int8.onnx")
    # The most accurate of its settings on a CPU without VNNI, where 8-bit weights saturate.
    quantize_dynamic(folder / "fp32.onnx", folder / "int8-by-channel.onnx", per_channel=True, reduce_range=True)


@cache
def _load(model_name, file):
    import onnxruntime
    from transformers import AutoConfig, AutoTokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return session, AutoTokenizer.from_pretrained(model_name), AutoConfig.from_pretrained(model_name).id2label


def classify(model_name, file, texts):
    session, tokenizer, names = _load(model_name, file)
    ids = tokenizer(texts, truncation=True)["input_ids"]
    order = sorted(range(len(ids)), key=lambda index: -len(ids[index]))
    labels = [None] * len(ids)
    while order:
        width = len(ids[order[0]])
        size = max(1, TOKENS_A_BATCH // width)
        batch = order[:size]
        order = order[size:]
        padded = np.full((len(batch), width), tokenizer.pad_token_id)
        for row, index in zip(padded, batch, strict=True):
            row[: len(ids[index])] = ids[index]
        mask = (padded != tokenizer.pad_token_id).astype(np.int64)
        (logits,) = session.run(None, {"input_ids": padded, "attention_mask": mask})
        for index, best in zip(batch, logits.argmax(axis=1), strict=True):
            labels[index] = names[best]
    return labels
