"""Runs a model in ONNX Runtime or OpenVINO as a careful engineer would: in batches sorted by length, on one thread."""

from functools import cache

import numpy as np

INPUT_NAMES = ["input_ids", "attention_mask"]
# This was ONNX Runtime's fastest budget in a sweep. OpenVINO is equally fast from 256 to 1,024, within the noise.
MAX_BATCH_TOKENS = 512


def _load_torch_model(model_name, embeds, attention):
    """Returns a module from the inputs to the logits or, if it `embeds`, to the last hidden states."""
    import torch
    from transformers import AutoModel, AutoModelForSequenceClassification

    auto_class = AutoModel if embeds else AutoModelForSequenceClassification

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = auto_class.from_pretrained(model_name, attn_implementation=attention)

        def forward(self, input_ids, attention_mask):
            return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]

    return FirstOutput().eval()


def _example_inputs():
    import torch

    return torch.ones(2, 8, dtype=torch.long), torch.tensor([[1] * 8, [1] * 5 + [0] * 3])


def export_onnx(model_name, embeds, folder):
    """Writes the model into the folder as fp32.onnx, int8.onnx and int8-by-channel.onnx.

    Fusing operators is left to the session, since the offline transformer optimizer's attention is slower on AVX2.
    """
    import torch
    from onnxruntime.quantization import quantize_dynamic

    dynamic_axes = {name: {0: "rows", 1: "tokens"} for name in INPUT_NAMES}
    dynamic_axes["output"] = {0: "rows", 1: "tokens"} if embeds else {0: "rows"}
    torch.onnx.export(
        _load_torch_model(model_name, embeds, "eager"),
        _example_inputs(),
        folder / "fp32.onnx",
        input_names=INPUT_NAMES,
        output_names=["output"],
        dynamic_axes=dynamic_axes,
        opset_version=17,
        dynamo=False,
    )
    quantize_dynamic(folder / "fp32.onnx", folder / "int8.onnx")
    # These are ONNX Runtime's most accurate settings on a CPU without VNNI, where 8-bit weights saturate.
    quantize_dynamic(folder / "fp32.onnx", folder / "int8-by-channel.onnx", per_channel=True, reduce_range=True)


def export_openvino(model_name, embeds, folder, calibration_texts):
    """Writes the model into the folder as fp32.xml, and as int8.xml with NNCF's static ranges and SmoothQuant."""
    import nncf
    import openvino

    shapes = [(name, [-1, -1]) for name in INPUT_NAMES]
    module = _load_torch_model(model_name, embeds, "sdpa")
    model = openvino.convert_model(module, example_input=_example_inputs(), input=shapes)
    openvino.save_model(model, folder / "fp32.xml", compress_to_fp16=False)

    tokenizer = _load_tokenizer(model_name)
    samples = [_pad(tokenizer([text], truncation=True)["input_ids"], tokenizer) for text in calibration_texts]
    quantized = nncf.quantize(
        model, nncf.Dataset(samples), model_type=nncf.ModelType.TRANSFORMER, subset_size=len(samples)
    )
    openvino.save_model(quantized, folder / "int8.xml", compress_to_fp16=False)


@cache
def _load_tokenizer(model_name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model_name)


@cache
def _load_label_names(model_name):
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(model_name).id2label


@cache
def _load_engine(file):
    """Returns a function from the model's inputs to its output."""
    if file.suffix == ".onnx":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.inter_op_num_threads = 1
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        return lambda inputs: session.run(None, inputs)[0]

    import openvino

    # Pinned, the threads of all workers would share the first core.
    settings = {"INFERENCE_NUM_THREADS": 1, "NUM_STREAMS": 1, "ENABLE_CPU_PINNING": False}
    if file.stem == "fp32":
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    request = openvino.Core().compile_model(file, "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def _pad(sequences, tokenizer):
    """Returns the model's inputs for sequences of token ids, of which the first is the longest."""
    input_ids = np.full((len(sequences), len(sequences[0])), tokenizer.pad_token_id)
    for row, ids in zip(input_ids, sequences, strict=True):
        row[: len(ids)] = ids
    return {"input_ids": input_ids, "attention_mask": (input_ids != tokenizer.pad_token_id).astype(np.int64)}


def _run_sorted(model_name, file, texts, max_length, read_batch):
    """Returns what `read_batch` makes of the model's output and the attention mask, for each text."""
    tokenizer = _load_tokenizer(model_name)
    token_ids = tokenizer(texts, truncation=True, max_length=max_length)["input_ids"]
    longest_first = sorted(range(len(token_ids)), key=lambda index: -len(token_ids[index]))
    results = [None] * len(token_ids)
    while longest_first:
        batch_size = max(1, MAX_BATCH_TOKENS // len(token_ids[longest_first[0]]))
        batch = longest_first[:batch_size]
        longest_first = longest_first[batch_size:]
        inputs = _pad([token_ids[index] for index in batch], tokenizer)
        batch_results = read_batch(_load_engine(file)(inputs), inputs["attention_mask"])
        for index, result in zip(batch, batch_results, strict=True):
            results[index] = result
    return results


def classify(model_name, file, texts):
    """Returns the label of each text, from the exported model in `file`."""
    label_ids = _run_sorted(model_name, file, texts, None, lambda logits, mask: logits.argmax(axis=1))
    return [_load_label_names(model_name)[label_id] for label_id in label_ids]


def embed(model_name, file, max_length, texts):
    """Returns each text's mean hidden state at unit length, as sentence-transformers gives it for this model."""

    def pool(hidden_states, mask):
        sums = (mask[:, None].astype(np.float32) @ hidden_states)[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    return _run_sorted(model_name, file, texts, max_length, pool)
