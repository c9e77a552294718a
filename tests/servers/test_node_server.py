"""server="transformers" and an endpoint under the real command line, in applications that are killed."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import pandas as pd
import psutil
import pytest

from tests.helpers.generating import loaded, plain_texts
from tests.helpers.model_servers import CHAT_MODEL
from tests.helpers.reference import ROOT
from tests.helpers.scripted_server import scripted
from tests.helpers.spark.commands import assert_all_end, run, summary, users_environment

TEXTS = [f"What is {number} plus {number}?" for number in range(16)]


@pytest.fixture
def job_flags(tmp_path):
    pd.DataFrame({"text": TEXTS}).to_csv(tmp_path / "rows.csv", index=False)
    return ["--input", str(tmp_path / "rows.csv"), "--output", str(tmp_path / "out")]


def start_job(flags, tmp_path):
    command = [sys.executable, ROOT / "jobs/infer.py", "--model", CHAT_MODEL, "--server", "transformers", *flags]
    command += ["--generation", "{max_new_tokens: 4}"]
    environment = users_environment(SPARKHF_CACHE_DIR=str(tmp_path / "node"))
    return subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True)


def wait_for_answering_server(job, tmp_path):
    """Returns the one server that the job has started, and all of its processes, once it has answered a row."""
    while not any("POST /v1/chat" in log.read_text() for log in tmp_path.glob("node/servers/*/log")):
        assert job.poll() is None
        time.sleep(0.1)
    keepers = []
    for process in psutil.Process(job.pid).children(recursive=True):
        with suppress(psutil.Error):
            keepers += [process] * any(part.endswith("keeper.py") for part in process.cmdline())
    ((server,),) = (keeper.children() for keeper in keepers)
    return server, [process.pid for process in [*keepers, *keepers[0].children(recursive=True)]]


def test_tasks_share_a_server_that_is_started_again_and_ends_with_the_job(spark, job_flags, tmp_path):
    job = start_job(job_flags, tmp_path)
    server, pids = wait_for_answering_server(job, tmp_path)
    assert {each.laddr.ip for each in server.net_connections() if each.status == "LISTEN"} == {"127.0.0.1"}
    server.kill()
    result = json.loads(job.communicate()[0].splitlines()[-1])
    assert (result["scored"], result["errors"], result["backend"]) == (len(TEXTS), 0, "server")
    assert "was started again" in result["warnings"][0]
    (state,) = tmp_path.glob("node/servers/*/state.json")
    assert_all_end([*pids, json.loads(state.read_text())["keeper_pid"]])
    rows = spark.read.format("delta").load(str(tmp_path / "out")).collect()
    template = loaded(CHAT_MODEL)[0].apply_chat_template
    ids = [template([{"role": "user", "content": row.text}], add_generation_prompt=True)["input_ids"] for row in rows]
    expected = [plain_texts(CHAT_MODEL, prompt, max_new_tokens=4)[0][0] for prompt in ids]
    # The server runs the model in bf16, the type that it is stored in.
    assert sum(row.prediction.text == text for row, text in zip(rows, expected, strict=True)) >= 0.75 * len(TEXTS)


@pytest.mark.parametrize("killed", ["python", "java"])
def test_server_ends_when_the_application_is_killed(job_flags, tmp_path, killed):
    job = start_job(job_flags, tmp_path)
    _, pids = wait_for_answering_server(job, tmp_path)
    (java,) = (child for child in psutil.Process(job.pid).children() if child.name() == "java")
    os.kill(job.pid if killed == "python" else java.pid, 9)
    assert_all_end(pids)
    job.communicate()


def test_key_on_the_command_line_reaches_no_log_or_event_and_a_worker_imports_no_torch(job_flags, tmp_path):
    key = "sk-very-private"
    (tmp_path / "events").mkdir()
    mapped_files = set()

    def look_at_workers(body):
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if "pyspark.daemon" in process.cmdline():
                    mapped_files.update(each.path for each in process.memory_maps())
        return 200, {"choices": [{"message": {"content": "Four."}}]}

    with scripted(look_at_workers) as server:
        events = {"enabled": "true", "dir": tmp_path / "events", "compress": "false"}
        confs = [part for name, value in events.items() for part in ("--conf", f"spark.eventLog.{name}={value}")]
        flags = [*job_flags, "--model", "m", "--endpoint", server.url, "--api-key", key, "--limit", "2"]
        finished = run(["spark-submit", *confs, ROOT / "jobs/infer.py", *flags], tmp_path)
    assert summary(finished)["scored"] == 2 and server.keys == {f"Bearer {key}"}
    written = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert (
        b"sun.java.command" in written and key.encode() not in written and key not in finished.stdout + finished.stderr
    )
    assert any("pydantic_core" in path for path in mapped_files) and not any("torch" in path for path in mapped_files)
