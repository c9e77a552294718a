"""Labelled rows, runs without Spark, and the same training in plain torch and transformers to hold against them."""

import random
from dataclasses import replace

import pyarrow as pa
import pytest
import torch
from safetensors.torch import load_file

from sparkhf.distributed.messages import write_message
from sparkhf.distributed.process_groups import ProcessGroup
from sparkhf.distributed.rank_info import RankInfo
from sparkhf.engine.runtime.devices import choose_device
from sparkhf.models import resolve_model
from sparkhf.settings.model import ModelChoice
from sparkhf.settings.training import LoopSettings
from sparkhf.tasks.objectives.classification import OBJECTIVES
from sparkhf.training.checkpoints import RunFolder
from sparkhf.training.rank_entry import train_on_rank
from sparkhf.training.shards import Shards, ShardWriter
from sparkhf.training.spec import StartingModel, TrainingSpec
from tests.helpers.tiny import MAX_LENGTH, WORDS

MOODS = ["bad", "dull", "good"]
NAMES = {"classification": MOODS, "multi-label": MOODS, "regression": ["label"]}


def base_model(tiny, architecture="bert"):
    """Returns the folder of a tiny model with no head, and with weights small enough to learn from."""
    return tiny.make(architecture, "AutoModel", **({} if architecture == "t5" else {"initializer_range": 0.1}))


def examples(count, problem="classification", seed=0):
    """Returns texts of uneven length, each labelled by the moods that it names."""
    draw = random.Random(seed)
    rows = []
    for _ in range(count):
        moods = draw.sample(MOODS, draw.randint(0, 3)) if problem == "multi-label" else draw.choices(MOODS, [1, 2, 4])
        words = moods + draw.choices(WORDS[:6], k=draw.randint(2, 9))
        draw.shuffle(words)
        label = {"multi-label": moods, "classification": "".join(moods)}.get(problem)
        rows.append((" ".join(words), MOODS.index(moods[0]) + draw.random() / 4 if label is None else label))
    return rows


def make_training_spec(folder, model, problem="classification", rows=33, validation=None, weights=None, **settings):
    """Writes a starting model and shards of examples under the folder, and returns the spec to train on them."""
    run = RunFolder(folder, folder / "attempt-1")
    run.attempt.mkdir(parents=True)
    extras = {name: settings.pop(name, None) for name in ("deepspeed", "checkpoint_steps")}
    defaults = {"epochs": 2, "batch_size": 8, "learning_rate": 2e-3, "dropout": 0, "precision": "fp32"}
    loop = LoopSettings(**{**defaults, **settings})
    objective = OBJECTIVES[problem](NAMES[problem])
    if weights:
        objective.set_class_weights(weights, {}, rows)
    start = StartingModel(run.attempt / "model", "text-classification", False)
    with resolve_model(ModelChoice(model=model)) as resolved:
        start.write(resolved, objective, MAX_LENGTH)
    task = start.open_task()
    shards = []
    for part in (examples(rows, problem), validation or examples(11, problem, seed=1)):
        texts, labels = zip(*part, strict=True)
        name, counts = ShardWriter(task, objective, False).write(
            [pa.RecordBatch.from_pydict({"text": texts, "label": labels})], run.attempt
        )
        shards.append(Shards([(run.attempt / name, counts["rows"])]))
    return TrainingSpec(run, start, objective, *shards, loop, **extras)


def single_process_group():
    return ProcessGroup(RankInfo("single"), 1, choose_device("auto", local_rank_and_size=(0, 1)))


def launch_in_this_process(spark, assignment):
    """Stands in for a launcher, and does the work of one rank without starting a process."""
    assignment.work(single_process_group())
    write_message(assignment.message_path(0, "done"), True)


def alone(spec):
    """Trains on a single rank in this process, and returns the spec."""
    train_on_rank(spec, single_process_group())
    return spec


def elsewhere(spec, folder, **changes):
    """Returns a spec with the same rows and starting model, for a run in another folder."""
    (folder / "attempt-1").mkdir(parents=True)
    return replace(spec, run=RunFolder(folder, folder / "attempt-1"), **changes)


def best_weights(spec):
    return load_file(spec.run.path / spec.run.state().best / "model.safetensors")


def curve(spec, name):
    """Returns the values that a run logged under a name, such as "loss", in the order of the steps."""
    return [point[name] for point in spec.run.state().curve]


def assert_same_weights(weights, expected, within=1e-4):
    assert weights.keys() == expected.keys()
    assert max(float((weights[name].cpu() - expected[name].cpu()).abs().max()) for name in expected) <= within


def assert_same_run(spec, expected):
    """Asserts that two runs have the same weights, curves and metrics.

    Adam and clipping hide a gradient that is too large by some factor, so its norm is compared too.
    """
    assert_same_weights(best_weights(spec), best_weights(expected))
    for name in ("loss", "grad_norm", "learning_rate"):
        assert curve(spec, name) == pytest.approx(curve(expected, name), rel=1e-3)
    for metrics, theirs in zip(spec.run.state().epochs, expected.run.state().epochs, strict=True):
        assert metrics == pytest.approx(theirs, abs=1e-4)


def plain_training(spec):
    """Trains in plain torch on whole batches. Returns the weights after each epoch and the loss of each step."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, get_scheduler

    settings = spec.settings
    names = spec.objective.names
    torch.manual_seed(settings.seed)
    # In transformers 4, that argument changes which random numbers the new head gets.
    model = AutoModelForSequenceClassification.from_pretrained(spec.model.folder, ignore_mismatched_sizes=True)
    model.eval()  # no dropout
    tokenizer = AutoTokenizer.from_pretrained(spec.model.folder)
    groups = [{"params": [], "weight_decay": decay} for decay in (settings.weight_decay, 0)]
    for name, weight in model.named_parameters():
        groups["bias" in name or "LayerNorm" in name]["params"].append(weight)
    optimizer = torch.optim.AdamW(groups, settings.learning_rate)
    kind = {"constant": "constant_with_warmup"}.get(settings.schedule, settings.schedule)
    scheduler = get_scheduler(kind, optimizer, int(spec.steps * settings.warmup_ratio), spec.steps)
    class_weights = torch.tensor(list(getattr(spec.objective, "weights", {}).values()))
    epochs = []
    losses = []
    for epoch in range(settings.epochs):
        for rows in spec.training.batches(settings.batch_size, settings.seed, epoch):
            logits = model(**tokenizer.pad({"input_ids": [row.input.ids for row in rows]}, return_tensors="pt")).logits
            if model.config.problem_type == "regression":
                loss = torch.nn.MSELoss()(logits[:, 0], torch.tensor([row.label for row in rows]))
            elif model.config.problem_type == "multi_label_classification":
                hot = torch.tensor([[float(name in row.label) for name in names] for row in rows])
                loss = torch.nn.BCEWithLogitsLoss(pos_weight=class_weights)(logits, hot)
            else:
                targets = torch.tensor([names.index(row.label) for row in rows])
                loss = torch.nn.CrossEntropyLoss(class_weights)(logits, targets)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm or float("inf"))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        epochs.append({name: weight.clone() for name, weight in model.state_dict().items()})
    return epochs, losses


def labelled_dataset():
    """Returns a Hugging Face dataset with named classes, whose test split is unlabelled."""
    import datasets

    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes", "maybe"]))
    rows = {"text": [f"row {n}" for n in range(40)], "label": [n % 2 for n in range(40)]}
    train = datasets.Dataset.from_dict(rows, features)
    return datasets.DatasetDict(train=train, test=datasets.Dataset.from_dict({"text": ["x"], "label": [-1]}, features))
