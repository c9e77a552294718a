"""The packed training pass, against transformers' own on a padded batch."""

import pytest
import torch
import transformers

from sparkhf.distributed import codec
from sparkhf.tasks.base import Encoded
from sparkhf.training.packed import PackedTrainingPass
from tests.helpers.tiny import BERT_FAMILY, TEXTS

HEADS = {"SequenceClassification": "logits", "TokenClassification": "token_logits", "QuestionAnswering": "token_logits"}


def opened(tiny, device, architecture, head, **config):
    """Returns a tiny model, a padded batch of text pairs, and the same pairs as model inputs."""
    folder = tiny.make(architecture, f"AutoModelFor{head}", num_labels=2, initializer_range=0.1, **config)
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(folder).to(device.torch_device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = tokenizer(TEXTS, TEXTS[::-1], truncation=True)
    types = rows.get("token_type_ids") or [None] * len(TEXTS)
    return (
        model,
        tokenizer.pad(rows, return_tensors="pt").to(device.torch_device),
        list(map(Encoded, rows["input_ids"], types)),
    )


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("architecture", BERT_FAMILY)
def test_loss_and_gradients_equal_those_of_a_padded_batch(tiny, device, architecture, head):
    model, padded, rows = opened(tiny, device, architecture, head)
    output = model(**padded)
    plain = output.logits if "logits" in output else torch.stack([output.start_logits, output.end_logits], dim=2)
    results = []
    for logits in (
        plain[padded["attention_mask"].bool()] if plain.dim() == 3 else plain,
        PackedTrainingPass(model, HEADS[head]).run(rows),
    ):
        loss = torch.nn.functional.cross_entropy(logits, torch.arange(len(logits), device=device.torch_device) % 2)
        results.append([loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))])
    assert max(float((ours - theirs).abs().max()) for theirs, ours in zip(*results, strict=True)) < 1e-5


@pytest.mark.parametrize(
    ("architecture", "rates"),
    [
        ("bert", {"hidden_dropout_prob": 0.3, "attention_probs_dropout_prob": 0.0}),
        ("bert", {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.5}),
        ("distilbert", {"dropout": 0.1, "attention_dropout": 0.5}),
    ],
)
def test_dropout_is_as_strong_as_the_plain_models(tiny, device, architecture, rates):
    model, padded, rows = opened(tiny, device, architecture, "TokenClassification", **rates)
    packed = PackedTrainingPass(model.train(), "token_logits")
    real = padded["attention_mask"].bool()
    with torch.no_grad():
        plain = torch.stack([model(**padded).logits[real] for _ in range(30)])
        ours = torch.stack([packed.run(rows) for _ in range(30)])
    assert float(ours.std(dim=0).mean()) == pytest.approx(float(plain.std(dim=0).mean()), rel=0.06)


@pytest.mark.gpu
def test_gradients_are_coded_as_on_a_cpu(gpu):
    rows = torch.randn(300, codec.ROW_LENGTH) ** 3
    here, there = (codec.encode(rows.to(place, copy=True), 0.99) for place in ("cpu", gpu.torch_device))
    assert (here[:, : codec.ROW_LENGTH].int() - there[:, : codec.ROW_LENGTH].cpu()).abs().max() <= 1
