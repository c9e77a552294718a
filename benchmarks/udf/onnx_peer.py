"""Runs a classifier in ONNX Runtime as a careful engineer would: in batches sorted by length, on one thread."""

from functools import cache

import numpy as np

MAX_BATCH_TOKENS = 512


def export(model_name, folder):
    """Writes the model into the folder as fp32.onnx, int8.onnx and int8-by-channel.onnx.

    Fusing operators is left to the session, since the offline transformer optimizer's attention is slower on AVX2.
    """
    import torch
    from onnxruntime.quantization import quantize_dynamic
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(model_name, attn_implementation="eager").eval()
    input_ids = torch.ones(2, 8, dtype=torch.long)
    attention_mask = torch.tensor([[1] * 8, [1] * 5 + [0] * 3])
    input_names = ["input_ids", "attention_mask"]
    dynamic_axes = {name: {0: "rows", 1: "tokens"} for name in input_names}
    dynamic_axes["logits"] = {0: "rows"}
    torch.onnx.export(
        model,
        (input_ids, attention_mask),
        folder / "fp32.onnx",
        input_names=input_names,
        output_names=["logits"],
        dynamic_axes=dynamic_axes,
        opset_version=17,
        dynamo=False,
    )
    quantize_dynamic(folder / "fp32.onnx", folder / "int8.onnx")
    # These are ONNX Runtime's most accurate settings on a CPU without VNNI, where 8-bit weights saturate.
    quantize_dynamic(folder / "fp32.onnx", folder / "int8-by-channel.onnx", per_channel=True, reduce_range=True)


@cache
def _load(model_name, file):
    import onnxruntime
    from transformers import AutoConfig, AutoTokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return session, AutoTokenizer.from_pretrained(model_name), AutoConfig.from_pretrained(model_name).id2label


def classify(model_name, file, texts):
    """Returns the label of each text, from the exported model in `file`."""
    session, tokenizer, id2label = _load(model_name, file)
    token_ids = tokenizer(texts, truncation=True)["input_ids"]
    longest_first = sorted(range(len(token_ids)), key=lambda index: -len(token_ids[index]))
    labels = [None] * len(token_ids)
    while longest_first:
        padded_length = len(token_ids[longest_first[0]])
        batch_size = max(1, MAX_BATCH_TOKENS // padded_length)
        batch = longest_first[:batch_size]
        longest_first = longest_first[batch_size:]
        input_ids = np.full((len(batch), padded_length), tokenizer.pad_token_id)
        for row, index in zip(input_ids, batch, strict=True):
            row[: len(token_ids[index])] = token_ids[index]
        attention_mask = (input_ids != tokenizer.pad_token_id).astype(np.int64)
        (logits,) = session.run(None, {"input_ids": input_ids, "attention_mask": attention_mask})
        for index, label_id in zip(batch, logits.argmax(axis=1), strict=True):
            labels[index] = id2label[label_id]
    return labels
