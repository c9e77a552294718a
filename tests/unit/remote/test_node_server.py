"""The life of a node's server, with a scripted one that starts quickly and can be made to crash."""

import os
import shlex
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from sparkhf.engine.remote import keeper
from sparkhf.engine.remote.limits import Limits
from sparkhf.engine.remote.node_server import NodeServer
from sparkhf.engine.remote.server_commands import ServerCommand
from sparkhf.errors import UsageError
from tests.helpers import scripted_server
from tests.helpers.remote import ask, remote_scorer, run
from tests.helpers.spark.commands import assert_all_end

COMMAND = f"{shlex.join([sys.executable, '-P', scripted_server.__file__])} {{model}} {{port}}"
UNUSED_URL = "http://127.0.0.1:1/v1"


@pytest.fixture
def application():
    """Yields a process that stands for a Spark application. Its servers end with it."""
    process = subprocess.Popen(["sleep", "600"])
    yield process
    process.kill()
    process.wait()


def server_of(application, command=COMMAND, model="a", gpus=()):
    return NodeServer(ServerCommand(command), lambda: Path("a b"), f"{application.pid}{model}", gpus, application.pid)


def process_id(server):
    return int(ask(UNUSED_URL, ["who"], target=server)[0]["text"])


def test_tasks_share_one_server_for_each_gpu_which_ends_when_the_application_is_killed(application):
    with ThreadPoolExecutor(4) as pool:
        pids = list(pool.map(lambda gpu: process_id(server_of(application, gpus=[gpu])), "0001"))
    assert pids[0] == pids[1] == pids[2] != pids[3]
    assert [psutil.Process(pid).environ()["CUDA_VISIBLE_DEVICES"] for pid in pids[2:]] == ["0", "1"]
    assert psutil.Process(pids[0]).cmdline()[-2] == "a b"
    application.kill()
    assert_all_end(pids)


@pytest.mark.parametrize("killed", ["server", "keeper"])
def test_server_that_dies_is_started_again(application, killed):
    server = server_of(application)
    old_pid = process_id(server_of(application))

    def batches():
        os.kill(old_pid if killed == "server" else psutil.Process(old_pid).ppid(), 9)
        assert_all_end([old_pid])
        yield [("who",)]

    scorer = remote_scorer(UNUSED_URL, target=server)
    ((result,),) = scorer.stream(batches(), counts := Counter())
    assert int(result["text"]) != old_pid and "was started again" in min(scorer.report(counts).warnings)


def test_log_reaches_the_driver_if_the_server_keeps_dying(application):
    scorer = remote_scorer(UNUSED_URL, Limits(1), server_of(application), keeps_results=True)
    results, metrics = run(scorer, ["who", "crash"])
    (failure,) = metrics.failures
    assert "text" in results[0] and "has died 4 times" in failure and "caught fire" in failure and "code 7" in failure


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sh -c 'echo No GPU for $0; exit 3' {model} {port}", "(?s)ended before it answered.*No GPU for a b.*code 3"),
        ("no-such-server {model} {port}", 'has no program "no-such-server"'),
    ],
)
def test_server_that_does_not_start_says_why(application, command, message):
    with pytest.raises(UsageError, match=message):
        process_id(server_of(application, command))


def test_idle_server_makes_room_for_another_model_and_a_busy_one_stays(application):
    busy = server_of(application, model="busy")
    busy_pid = process_id(server_of(application, model="busy"))
    idle_pid = process_id(server_of(application, model="idle"))
    process_id(server_of(application, model="new"))
    assert_all_end([idle_pid])
    assert process_id(busy) == busy_pid


def test_checks_for_users_do_not_take_each_other_for_one(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(keeper.is_in_use, [tmp_path] * 2000))


def test_vllm_gets_the_flags_of_its_docs(monkeypatch, tmp_path):
    (tmp_path / "vllm").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    arguments = ServerCommand("vllm", embeds=True, trust_remote_code=True).arguments(Path("/m"), 8123)
    assert " ".join(arguments[1:]) == "serve /m --host 127.0.0.1 --port 8123 --trust-remote-code --runner pooling"
