"""Two real ranks under each launcher, held against one worker."""

import ipaddress
import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import sparkhf
from sparkhf import UsageError
from sparkhf.distributed.rank_info import RankInfo
from sparkhf.distributed.supervisor import Assignment, supervise
from sparkhf.errors import RankError
from sparkhf.spark.cluster.work_dir import shared_folder
from sparkhf.spark.launchers import Launch, plan_launch
from sparkhf.tasks.objectives.embedders import InBatchNegatives
from sparkhf.training.deepspeed_config import read_config
from sparkhf.training.rank_entry import train_on_rank
from tests.helpers.pairs import make_pair_spec, pairs, trained_folder
from tests.helpers.rank_work import assert_correct_exchange, fail_on_rank_1, fit_all, report_exchange
from tests.helpers.reference import ROOT
from tests.helpers.saved.sentence import rich_embedder
from tests.helpers.spark.commands import assert_all_end
from tests.helpers.spark.tickets import assert_column_is_right, rows_by_id, tickets
from tests.helpers.training import (
    alone,
    assert_same_run,
    assert_same_weights,
    base_model,
    best_weights,
    curve,
    elsewhere,
    make_training_spec,
)

LAUNCHERS = ["horovod", "torch"]
# Each has a DeepSpeed config, and a number of passes.
EMBEDDER_RUNS = {"embedder": (None, 1), "embedder in passes": (None, 2), "embedder under zero3": ("zero3", 2)}
DEEPSPEED_CONFIGS = {"plain": None, "zero1": "zero1", "zero2": "zero2", "zero3": "zero3"}
DEEPSPEED_CONFIGS.update(
    {name: str(ROOT / "conf/deepspeed" / name) for name in ("zero1.json", "zero3.json", "zero3-offload.json")}
)


@pytest.fixture(scope="module")
def one_worker(tiny, tmp_path_factory):
    """Returns the spec of a finished run on one worker, against which the others are held."""
    # 33 rows in steps of 8: the last step has a row for only one of the ranks, and for only one of its passes.
    settings = {"rows": 33, "gradient_accumulation": 2, "weights": {"bad": 3}, "max_grad_norm": 2, "weight_decay": 0.5}
    return alone(make_training_spec(tmp_path_factory.mktemp("one"), base_model(tiny), **settings))


@pytest.fixture(scope="module")
def one_embedder(tiny, tmp_path_factory):
    """Returns a finished run of an embedder with Dense weights, whose last step has too few texts for all passes."""
    folder = tmp_path_factory.mktemp("embedder")
    start = rich_embedder(tiny, folder / "start")
    return alone(make_pair_spec(folder / "run", start, InBatchNegatives(), pairs(25), learning_rate=2e-4))


@pytest.fixture(scope="module", params=LAUNCHERS)
def two_workers(request, spark, one_worker, one_embedder, tmp_path_factory):
    """Trains every variant on two ranks in one launch, and returns their specs and the ranks' report by name."""
    folder = tmp_path_factory.mktemp(request.param)

    def variant(name, deepspeed, **settings):
        loop = one_worker.settings.model_copy(update=settings)
        config = deepspeed and read_config(deepspeed)
        return elsewhere(one_worker, folder / name, deepspeed=config, settings=loop, checkpoint_steps=3)

    runs = {name: variant(name, deepspeed) for name, deepspeed in DEEPSPEED_CONFIGS.items()}
    runs["own optimizer"] = variant("own", str(ROOT / "conf/deepspeed/zero2.json"), warmup_ratio=0)
    runs["bf16"] = variant("bf16", "zero2", precision="bf16")
    runs["zero3 in bf16"] = variant("zero3 in bf16", "zero3", precision="bf16")
    runs["gcq"] = variant("gcq", None, gcq=True)
    for name, (deepspeed, passes) in EMBEDDER_RUNS.items():
        loop = one_embedder.settings.model_copy(update={"gradient_accumulation": passes})
        runs[name] = elsewhere(
            one_embedder, folder / name, deepspeed=deepspeed and read_config(deepspeed), settings=loop
        )
    stopped = {"interrupted": variant("interrupted", "zero3" if request.param == "horovod" else "zero2")}
    stopped["interrupted gcq"] = variant("interrupted gcq", None, gcq=True)
    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    work = partial(fit_all, list(runs.values()), list(stopped.values()), os.getpid(), folder / "report")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_DEBUG", "set on the driver")
        Launch(request.param, 2, 1, ("lo",)).run(spark, work, folder)
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == handlers
    return {**runs, **stopped, **json.loads((folder / "report").read_text())}


@pytest.mark.parametrize("config", DEEPSPEED_CONFIGS)
def test_two_workers_reach_the_weights_of_one(two_workers, one_worker, config):
    assert_same_run(two_workers[config], one_worker)


@pytest.mark.parametrize("name", EMBEDDER_RUNS)
def test_two_workers_gather_their_negatives_and_reach_the_embedder_of_one(two_workers, one_embedder, name):
    assert_same_run(two_workers[name], one_embedder)
    dense_layers = [
        load_file(trained_folder(spec) / "2_Dense/model.safetensors") for spec in (two_workers[name], one_embedder)
    ]
    assert_same_weights(*dense_layers, within=1e-5)


def test_deepspeed_config_with_its_own_optimizer_and_scheduler_is_followed(two_workers, one_worker):
    rates = curve(two_workers["own optimizer"], "learning_rate")
    assert max(rates) == pytest.approx(one_worker.settings.learning_rate)
    assert rates[-1] < max(rates) / 2
    assert curve(two_workers["own optimizer"], "loss") == pytest.approx(curve(one_worker, "loss"), abs=0.3)


def test_deepspeed_in_bf16_saves_its_fp32_originals(two_workers, one_worker):
    from transformers import AutoModelForSequenceClassification

    run = two_workers["bf16"].run
    assert run.state().precision == "bf16"
    assert curve(two_workers["bf16"], "loss") == pytest.approx(curve(one_worker, "loss"), abs=0.1)
    head = AutoModelForSequenceClassification.from_pretrained(run.path / run.state().best).classifier.weight
    assert head.dtype == torch.float32
    assert not torch.equal(head, head.bfloat16().float())


def test_zero3_never_moves_the_whole_model_to_one_device(two_workers, one_worker):
    moved_whole = dict(zip(DEEPSPEED_CONFIGS, two_workers["moved_whole"], strict=False))
    assert moved_whole == {name: not name.startswith("zero3") for name in DEEPSPEED_CONFIGS}
    assert curve(two_workers["zero3 in bf16"], "loss") == pytest.approx(curve(one_worker, "loss"), abs=0.1)


def test_zero3_saves_whole_weights_that_plain_transformers_loads(two_workers, one_worker):
    from transformers import AutoModelForSequenceClassification

    run = two_workers["zero3"].run
    model = AutoModelForSequenceClassification.from_pretrained(run.path / run.state().best)
    assert_same_weights(model.state_dict(), best_weights(one_worker))


def test_deepspeed_goes_on_from_its_checkpoint(two_workers, one_worker):
    assert two_workers["resumed_from"] == [6, 6]
    assert_same_run(two_workers["interrupted"], one_worker)


def test_compressed_gradients_train_nearly_alike_and_resume_with_their_residuals(two_workers, one_worker):
    compressed = two_workers["gcq"]
    assert curve(compressed, "loss") == pytest.approx(curve(one_worker, "loss"), abs=0.05)
    assert curve(compressed, "loss") != pytest.approx(curve(one_worker, "loss"), abs=1e-4)
    assert_same_weights(best_weights(two_workers["interrupted gcq"]), best_weights(compressed), within=0)


def test_compressed_exchange_under_each_launcher(two_workers):
    assert_correct_exchange(two_workers["exchange"])


def test_interfaces_and_the_drivers_nccl_variables_reach_the_ranks(spark, two_workers):
    expected = {"NCCL_DEBUG": "set on the driver", "NCCL_SOCKET_IFNAME": "=lo", "GLOO_SOCKET_IFNAME": "lo"}
    assert {**expected, "HOROVOD_GLOO_IFACE": "lo"} == two_workers["variables"]
    with pytest.raises(UsageError, match=r'has no interface "nonesuch0".* It has .*"lo"'):
        plan_launch(spark, "torch", 2, 2, interfaces=["lo", "nonesuch0"])


def test_every_server_and_connection_is_on_loopback(two_workers):
    assert two_workers["listening"] > 0
    addresses = [ipaddress.ip_address(address.removeprefix("::ffff:")) for address in two_workers["addresses"]]
    assert [address for address in addresses if not address.is_loopback] == []


def test_bytes_sent_are_at_least_the_gradients(two_workers):
    spec = two_workers["plain"]
    gradients = sum(weight.nbytes for weight in best_weights(spec).values()) * spec.steps
    assert spec.run.state().bytes_sent > 1.9 * gradients


@pytest.mark.long
def test_deepspeed_on_one_worker(spark, one_worker, tmp_path):
    spec = elsewhere(one_worker, tmp_path, deepspeed=read_config("zero3"))
    Launch("single", 1, 2).run(spark, partial(train_on_rank, spec), spec.run.attempt)
    assert_same_run(spec, one_worker)


@pytest.mark.parametrize("launcher", ["horovod", pytest.param("torch", marks=pytest.mark.long)])
@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raises", r"Rank 1 .*OSError: the disk is on fire\nIts last output:\n.*last words"),
        ("dies", r"Rank 1 .*SIGKILL.*last words"),
        ("loses its supervisor", r"The launcher \w+ lost a rank"),
    ],
)
def test_rank_that_fails_ends_the_run_with_its_own_error(spark, tmp_path, launcher, how, message):
    with pytest.raises(RankError, match=f"(?s)^{message}"):
        Launch(launcher, 2, 1).run(spark, partial(fail_on_rank_1, how, tmp_path / "pids"), tmp_path)
    assert_all_end(json.loads((tmp_path / "pids").read_text()))
    left = spark.sparkContext.parallelize(range(2), 2).flatMap(lambda _: list(os.environ)).collect()
    assert not {"RANK", "WORLD_SIZE", "HOROVOD_HOSTNAME"} & set(left)


def test_defaults_and_more_workers_than_task_slots(spark):
    assert plan_launch(spark, "auto", None, 2) == Launch("single", 1, 2)
    assert plan_launch(spark, "auto", 2, 2) == Launch("horovod", 2, 1)
    assert plan_launch(spark, "torch", None, 8, ["deepspeed"]) == Launch("torch", 2, 1)
    with pytest.raises(UsageError, match='"workers" is 3, but the cluster has 2 task slot'):
        plan_launch(spark, "horovod", 3, 2)


def test_work_dir_that_executors_do_not_see_is_refused(spark, tmp_path, monkeypatch):
    # This path leads each process to its own working directory.
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=r"An executor on .* cannot see"), shared_folder(spark, "/proc/self/cwd/work"):
        pass
    with pytest.raises(UsageError, match=r"rank 0 cannot see"):
        Launch("single", 1, 1).run(spark, print, type(tmp_path)("/proc/self/cwd/work"))


@pytest.mark.parametrize("ranks", [3, pytest.param(4, marks=pytest.mark.long)])
def test_more_ranks_than_spark_has_task_slots_here_stay_identical_and_lose_nothing(tmp_path, ranks):
    with socket.create_server(("127.0.0.1", 0)) as free:
        environment = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    assignment = Assignment(partial(report_exchange, tmp_path / "report"), tmp_path, ranks, 1, "cpu")
    with ThreadPoolExecutor(ranks) as pool:
        list(pool.map(lambda rank: supervise(assignment, RankInfo("torch", rank), environment), range(ranks)))
    assignment.raise_failure()
    assert_correct_exchange(json.loads((tmp_path / "report").read_text()))


def test_ranks_and_the_udf_score_predictions_of_the_same_run(spark, tiny, tmp_path):
    predictions = {"mood": {"column": "body", "launcher": "single"}, "echo": {"column": "mood.label"}}
    job = {"input": tickets(spark), "output": tmp_path / "out", "key": "id", "work_dir": tmp_path / "work"}
    ran = sparkhf.score_table(tiny.make(), **job, predictions=predictions)
    rows = rows_by_id(spark, job["output"]).values()
    assert (ran.launcher, ran.predictions["mood"].scored, list(job["work_dir"].iterdir())) == ("single", 6, [])
    assert_column_is_right(rows, "mood", tiny.make(), lambda row: row.body)
    assert_column_is_right(rows, "echo", tiny.make(), lambda row: row.mood.label)
