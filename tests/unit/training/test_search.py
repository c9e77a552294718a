"""The hyperparameter search's space, and its record of trials."""

import pytest

from sparkhf import UsageError, cli
from sparkhf.settings.base import parse_settings
from sparkhf.settings.training import TuneSettings
from sparkhf.training.checkpoints import TrainingState, open_run
from sparkhf.tuning.search import Search
from sparkhf.tuning.space import SearchSpace


def space_of(search, **settings):
    return SearchSpace(parse_settings(TuneSettings, {"model": "m", "input": "i", "search": search, **settings}))


def test_grid_runs_in_the_order_given_from_a_flag_or_a_file(tmp_path):
    text = "{learning-rate: [2e-5, 1e-3, 0.001], lora: [no, yes]}"
    (tmp_path / "job.yaml").write_text(f"train:\n  model: m\n  input: i\ntune:\n  search: {text}")
    from_file = SearchSpace(
        parse_settings(TuneSettings, cli._parse(["tune", "--config", str(tmp_path / "job.yaml")])[1])
    )
    for space in (space_of(text), from_file):
        tried = [tuple(space.settings_at(point).values()) for point in space.grid()]
        assert tried == [(2e-5, False), (2e-5, True), (1e-3, False), (1e-3, True)]
    sample = space_of({"seed": list(range(999)), "epochs": list(range(1, 999))}, trials=50).grid()
    assert len({tuple(point.values()) for point in sample}) == 50


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ({}, "names no setting"),
        ({"learnig_rate": [1]}, 'Did you mean "learning_rate"'),
        ({"model": ["a", "b"]}, 'cannot vary "model"'),
        ({"epochs": [2, 0]}, '"epochs" cannot be 0'),
        ({"epochs": 3}, "needs a list of values, or a range"),
        ({"epochs": []}, "needs a list of values, or a range"),
        ({"dropout": {"low": 0, "high": 0.5, "log": True}}, "with log, above 0"),
        ({"dropout": {"low": 0.5, "high": 0.1}}, "low below high"),
        ({"qat": {"low": 0, "high": 1}}, r"\[false, true\]"),
        ({"lora_rank": [4, 8]}, 'applies only with "lora"'),
        ({"seed": list(range(50)), "epochs": list(range(1, 50))}, "2,450 trials"),
    ],
)
def test_mistakes_in_the_search(search, message):
    with pytest.raises(UsageError, match=message):
        space_of(search)


def test_ranges_are_sampled_and_a_resumed_search_judges_against_the_earlier_trials(tmp_path):
    space = space_of("{learning_rate: {low: 1e-5, high: 1e-1, log: true}, batch_size: {low: 4, high: 64}}", trials=12)

    def run(search, accuracies):
        trial = search.new_trial()
        for epochs in range(1, len(accuracies) + 1):
            if trial.status == "running":
                search.judge(
                    trial, TrainingState(epochs=[{"accuracy": a} for a in accuracies[:epochs]], finished=epochs == 4)
                )
        if trial.status == "running":
            search.end(trial, "finished")
        return trial.status, len(trial.scores)

    with pytest.raises(KeyboardInterrupt), open_run(tmp_path, "key") as folder:
        assert run(Search(folder, space, "accuracy", 3, 1), [0.5, 0.6, 0.7, 0.65]) == ("finished", 4)
        raise KeyboardInterrupt
    with open_run(tmp_path, "key") as folder:
        search = Search(folder, space, "accuracy", 3, 1)
        assert run(search, [0.4, 0.9, 0.9, 0.9]) == ("stopped", 1)
        assert run(search, [None, 0.9, 0.9, 0.9]) == ("stopped", 1)
        assert run(search, [0.55, 0.6, 0.6, 0.9]) == ("stopped", 3)
        assert run(search, [0.6, 0.8, 0.7, 0.7]) == ("finished", 4)
        assert [trial.number for trial in search.ranking()] == [4, 0, 3, 1, 2]
        points = [trial.point for trial in (*search.trials, *iter(search.new_trial, None))]
    assert len({point["learning_rate"] for point in points[:12]}) == 12
    assert all(1e-5 <= one["learning_rate"] <= 0.1 and one["batch_size"] in range(4, 65) for one in points)


def test_first_at_a_rung_stops_if_a_trial_behind_it_is_better_already(tmp_path):
    with open_run(tmp_path, "key") as folder:
        search = Search(folder, space_of({"seed": [1, 2]}), "loss", 3, 1)
        behind = search.new_trial()
        ahead = search.new_trial()
        for trial, losses in [(behind, [6]), (ahead, [5]), (ahead, [5, 8]), (behind, [6, 4]), (ahead, [5, 8, 9])]:
            assert trial.status == "running"
            search.judge(trial, TrainingState(epochs=[{"loss": loss} for loss in losses]))
        search.judge(behind, TrainingState(epochs=[{"loss": loss} for loss in (6, 4, 7)]))
    assert (behind.status, ahead.status) == ("running", "stopped")
