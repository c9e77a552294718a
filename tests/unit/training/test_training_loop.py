"""The training loop, its checkpoints and its shards, on one rank and without Spark."""

import json
import tempfile
from pathlib import Path

import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import CONFIG_MAPPING

from sparkhf import UsageError
from sparkhf.settings.training import LoopSettings
from sparkhf.training import deepspeed_config, shards
from sparkhf.training.checkpoints import TrainingState, open_run
from sparkhf.training.schedule import assign_rows, micro_batches
from tests.helpers.rank_work import fit_until
from tests.helpers.reference import assert_same_scores, open_scorer, plain_scores, singles
from tests.helpers.tiny import ARCHITECTURES, edit_json
from tests.helpers.training import (
    MOODS,
    alone,
    assert_same_weights,
    base_model,
    best_weights,
    curve,
    elsewhere,
    examples,
    make_training_spec,
    plain_training,
    single_process_group,
)


@pytest.mark.parametrize(
    ("problem", "settings"),
    [
        ("classification", {}),
        ("classification", {"weights": {"bad": 4, "good": 0.5}, "gradient_accumulation": 3, "schedule": "cosine"}),
        ("multi-label", {"weights": {"dull": 3}, "max_grad_norm": 0.05, "weight_decay": 2, "warmup_ratio": 0.4}),
        ("regression", {"gradient_accumulation": 2, "max_grad_norm": 0, "schedule": "constant", "seed": 7}),
    ],
)
def test_weights_and_losses_equal_those_of_a_plain_loop(tiny, tmp_path, problem, settings):
    spec = alone(make_training_spec(tmp_path, base_model(tiny), problem, **settings))
    epochs, losses = plain_training(spec)
    assert curve(spec, "loss") == pytest.approx(losses, abs=1e-4)
    # The plain loop lets these drift with floating-point noise; they change no output.
    trained = {name: weight for name, weight in best_weights(spec).items() if "key.bias" not in name}
    assert_same_weights(trained, {name: epochs[spec.run.state().best_epoch - 1][name] for name in trained})


@pytest.mark.parametrize("architecture", sorted({*ARCHITECTURES} & {*CONFIG_MAPPING.keys()} - {"bert", "fnet"}))
def test_any_architecture_learns_and_then_scores_as_in_validation(tiny, tmp_path, architecture):
    model = base_model(tiny, architecture)
    if architecture == "t5":  # its classifier reads the EOS token
        model = tiny.copy(tmp_path / "t5", "t5", "AutoModel", initializer_factor=0.3)
        edit_json(model / "config.json", eos_token_id=3, decoder_start_token_id=1)
    spec = alone(make_training_spec(tmp_path / "run", model, rows=64, epochs=3))
    state = spec.run.state()
    assert sum(curve(spec, "loss")[-8:]) < sum(curve(spec, "loss")[:8])
    spec.model.copy_supporting_files(folder := spec.run.path / state.best)
    texts, labels = zip(*examples(11, seed=1), strict=True)
    expected = plain_scores(folder, singles(texts))
    assert_same_scores(open_scorer(folder).score(singles(texts)), expected)
    loss = -torch.tensor([scores[label] for scores, label in zip(expected, labels, strict=True)]).log().mean()
    assert state.epochs[state.best_epoch - 1]["loss"] == pytest.approx(float(loss), abs=1e-4)


def test_model_that_padding_disturbs_is_refused(tiny, tmp_path):
    with pytest.raises(UsageError, match="Padding changes the answers of a FNet"):
        alone(make_training_spec(tmp_path, base_model(tiny, "fnet")))


def test_head_of_another_size_is_replaced_but_missing_layers_are_refused(tiny, tmp_path):
    spec = alone(make_training_spec(tmp_path / "a", tiny.make(num_labels=7), epochs=1))
    assert best_weights(spec)["classifier.weight"].shape[0] == len(MOODS)
    edit_json(tiny.copy(tmp_path / "deeper") / "config.json", num_hidden_layers=3)
    with pytest.raises(UsageError, match=r"layer\.2.* is missing"):
        alone(make_training_spec(tmp_path / "b", tmp_path / "deeper"))


@pytest.mark.parametrize(("step", "checkpoint"), [(1, 0), (4, 3), (5, 5), (9, 9)])
def test_interrupted_run_with_dropout_goes_on_to_the_very_same_weights(tiny, tmp_path, step, checkpoint):
    whole = alone(make_training_spec(tmp_path / "whole", base_model(tiny), dropout=0.3, checkpoint_steps=3))
    broken = elsewhere(whole, tmp_path / "broken")
    fit_until(broken, single_process_group(), step)
    assert broken.run.state().step == checkpoint
    assert len(list(broken.run.path.glob("saved-checkpoint-*"))) == bool(checkpoint)
    assert_same_weights(best_weights(alone(broken)), best_weights(whole), within=0)
    assert broken.run.state().curve == whole.run.state().curve


def test_seed_changes_the_weights(tiny, tmp_path):
    one, other = (best_weights(alone(make_training_spec(tmp_path / str(n), base_model(tiny), seed=n))) for n in (1, 2))
    assert not torch.allclose(one["classifier.weight"], other["classifier.weight"], atol=1e-2)


def test_run_stops_early_and_keeps_the_best_epoch(tiny, tmp_path):
    # The better it learns, the worse it does on rows that are all labelled with the rarest class.
    contrary = [(text, "bad") for text, label in examples(30, seed=1) if label == "good"]
    spec = alone(
        make_training_spec(tmp_path, base_model(tiny), validation=contrary, epochs=9, patience=2, warmup_ratio=0)
    )
    state = spec.run.state()
    losses = [metrics["loss"] for metrics in state.epochs]
    assert state.best_epoch == losses.index(min(losses)) + 1 == len(losses) - 2 < 7
    best = best_weights(spec)["classifier.weight"]
    (epochs, _) = plain_training(spec)
    assert torch.allclose(best, epochs[state.best_epoch - 1]["classifier.weight"], atol=1e-4)
    assert [path.name for path in tmp_path.glob("saved-*")] == [state.best]


def test_named_metric_picks_the_epoch(tiny, tmp_path):
    state = alone(make_training_spec(tmp_path, base_model(tiny), rows=64, epochs=12, metric="accuracy")).run.state()
    accuracies, losses = ([metrics[name] for metrics in state.epochs] for name in ("accuracy", "loss"))
    assert state.best_epoch == accuracies.index(max(accuracies)) + 1 != losses.index(min(losses)) + 1


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_fp32_and_saves_fp32(tiny, tmp_path, precision):
    exact = alone(make_training_spec(tmp_path / "exact", base_model(tiny), precision="auto"))
    mixed = alone(make_training_spec(tmp_path / "mixed", base_model(tiny), precision=precision))
    assert (exact.run.state().precision, mixed.run.state().precision) == (
        "fp32",
        precision,
    ) or torch.cuda.is_available()
    assert curve(exact, "loss") != curve(mixed, "loss") or torch.cuda.is_available()
    assert curve(mixed, "loss") == pytest.approx(curve(exact, "loss"), abs=0.03)
    assert {weight.dtype for weight in best_weights(mixed).values()} == {torch.float32}


def test_newer_attempt_takes_over_and_a_failed_one_keeps_only_its_checkpoint(tmp_path):
    with pytest.raises(FileNotFoundError), open_run(tmp_path, "key") as older:
        older.commit(TrainingState(step=3))
        with pytest.raises(KeyboardInterrupt), open_run(tmp_path, "key") as newer:
            assert newer.state().step == 3
            raise KeyboardInterrupt
        older.commit(TrainingState(step=4))
    assert [path.name for path in tmp_path.glob("*/*")] == ["state.json"]
    with open_run(tmp_path, "key") as last:
        assert last.state().step == 3
    assert not list(tmp_path.iterdir())


def test_checkpoint_from_a_newer_release_is_refused_and_kept(tmp_path):
    (state := tmp_path / "run-key/state.json").parent.mkdir()
    state.write_text(json.dumps({"format": 2}))
    with pytest.raises(UsageError, match="format 2"), open_run(tmp_path, "key") as run:
        run.state()
    assert state.exists()


@given(st.lists(st.integers(1, 99)), st.integers(1, 5), st.integers(1, 4))
def test_assigning_rows_gives_each_row_to_one_rank_and_all_ranks_equally_many_passes(lengths, ranks, passes):
    dealt = [assign_rows(lengths, rank, ranks, passes) for rank in range(ranks)]
    assert {len(parts) for parts in dealt} == {passes}
    assert sorted(index for parts in dealt for part in parts for index in part) == list(range(len(lengths)))
    tokens = [sum(lengths[index] for part in parts for index in part) for parts in dealt]
    assert max(tokens) - min(tokens) <= max(lengths, default=0)


def test_one_long_row_weighs_as_much_as_many_short_ones():
    assert [assign_rows([5, 5, 30, 5, 5, 5, 5], rank, 2, 1) for rank in (0, 1)] == [[[2]], [[0, 1, 3, 4, 5, 6]]]


@given(st.lists(st.integers(1, 500), min_size=1), st.integers(0, 300), st.booleans())
def test_micro_batches_keep_the_order_and_each_pays_for_itself(lengths, overhead, is_sorted):
    lengths = sorted(lengths, reverse=True) if is_sorted else lengths
    parts = [lengths[part] for part in micro_batches(lengths, overhead)]
    assert [length for part in parts for length in part] == lengths
    padded = sum(max(part) * len(part) for part in parts)
    assert padded + overhead * (len(parts) - 1) <= max(lengths) * len(lengths)
    assert micro_batches([400, 20, 19, 18], 96) == [slice(0, 1), slice(1, 4)]


def numbered_shards(folder, sizes):
    """Writes shards of the given sizes, whose rows are numbered in order."""
    files = []
    start = 0
    for size in sizes:
        numbers = range(start, start + size)
        table = pa.table({"ids": [[n] for n in numbers], "type_ids": pa.nulls(size), "label": numbers})
        with pa.ipc.new_file(path := Path(folder, f"{len(sizes)}-{start}"), table.schema) as writer:
            writer.write_table(table, max_chunksize=7)
        files.append((path, size))
        start += size
    return shards.Shards(files)


@given(st.lists(st.integers(1, 40), min_size=2, max_size=5), st.integers(1, 9), st.integers(0, 9), st.integers(0, 99))
def test_epoch_has_each_row_once_in_an_order_that_ignores_files_and_resumes_anywhere(sizes, size, skip, seed):
    def order(rows, epoch, skip=0):
        return [[row.label for row in batch] for batch in rows.batches(size, seed, epoch, skip)]

    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "BLOCK_ROWS", 3)
        cut = numbered_shards(folder, sizes)
        whole = numbered_shards(folder, [sum(sizes)])
        batches = order(cut, 0)
        assert sorted(row for batch in batches for row in batch) == list(range(sum(sizes)))
        assert {len(batch) for batch in batches[:-1]} <= {size}
        assert order(whole, 0) == batches
        assert order(cut, 0, skip) == batches[skip:]
        assert order(cut, 1) != batches or sum(sizes) < 8


def test_reading_holds_a_window_and_not_the_table(tmp_path):
    table = pa.table({"ids": pa.repeat([1] * 50, 400_000), "type_ids": pa.nulls(400_000), "label": range(400_000)})
    with pa.ipc.new_file(tmp_path / "shard", table.schema) as writer:
        writer.write_table(table, max_chunksize=256)
    before = pa.total_allocated_bytes()
    batches = shards.Shards([(tmp_path / "shard", 400_000)]).batches(64, 0, 0)
    assert len(next(batches)) == 64
    assert 0 < pa.total_allocated_bytes() - before < table.nbytes / 10


def test_deepspeed_config_fixes_settings_that_were_left_open_and_never_overrules_one():
    config = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 3, "gradient_clipping": "auto"}
    config.update(optimizer={"type": "AdamW", "params": {"lr": 1e-3, "eps": "auto"}}, bf16={"enabled": True})
    adopted = deepspeed_config.merge_into_settings(config, LoopSettings(max_grad_norm=0.5), workers=2)
    assert (adopted.batch_size, adopted.gradient_accumulation, adopted.learning_rate) == (24, 3, 1e-3)
    whole = deepspeed_config.fill_auto_values(config, adopted, 10, 2, adopted.precision)
    assert "auto" not in json.dumps(whole)
    assert (whole["train_batch_size"], whole["gradient_clipping"], whole["fp16"]) == (24, 0.5, {"enabled": False})
    with pytest.raises(UsageError, match='"batch_size" is 16, and the DeepSpeed config makes it 24'):
        deepspeed_config.merge_into_settings(config, LoopSettings(batch_size=16), workers=2)
    with pytest.raises(UsageError, match='"precision" is bf16'):
        deepspeed_config.merge_into_settings({"bf16": {"enabled": False}}, LoopSettings(precision="bf16"), workers=2)
