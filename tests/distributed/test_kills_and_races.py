"""Real kills at each stage, two runs at once, and streams."""

import json
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from sparkhf import RunStopped, cli, score_table
from sparkhf.spark.jobs.infer import job as infer
from sparkhf.spark.jobs.infer.publish import Publisher
from tests.helpers.reference import ROOT
from tests.helpers.spark.commands import assert_all_end, command_of, users_environment
from tests.helpers.spark.tables import edit, read, save, writes
from tests.helpers.tiny import edit_json, numbered

ROWS = 400


def wait_until(condition, alive=lambda: True, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert alive() and time.monotonic() < deadline
        time.sleep(0.005)


def commits(table):
    """Returns the number of a table's commits, without those that only copy a run's record into its properties."""
    return sum('"SET TBLPROPERTIES"' not in file.read_text() for file in table.glob("_delta_log/[0-9]*.json"))


class Driver:
    """A scoring job that runs under spark-submit, and that a test can watch and kill."""

    def __init__(self, folder, witness, *flags, master="local[2]"):
        command = ["spark-submit", "--master", master, ROOT / "jobs/infer.py"]
        command += ["--model", witness.folder, "--trust-remote-code", *flags]
        self.log = folder / "log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "--input", "./in", "--output", "./out"],
                cwd=folder,
                env=users_environment(),
                stdout=log,
                stderr=log,
            )

    def wait_until(self, condition):
        try:
            wait_until(condition, lambda: self.process.poll() is None)
        except AssertionError:
            self.kill()
            pytest.fail(self.log.read_text())

    def family(self):
        """Returns all the processes that the job has started."""
        return psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else []

    def kill(self):
        self.process.send_signal(signal.SIGSTOP)
        family = self.family()
        self.process.kill()
        for member in family:
            if member.is_running():
                member.kill()
        self.process.wait()
        assert_all_end([member.pid for member in family])


@pytest.fixture
def job(spark, witness, tmp_path):
    """Returns the settings of a job that scores numbered rows with the witness model."""
    return {**witness.settings, "input": save(numbered(spark, ROWS), tmp_path / "in"), "output": tmp_path / "out"}


def assert_whole(spark, output, rows=ROWS):
    """Asserts that the output has each row once, with a prediction."""
    assert sorted(row.id for row in read(spark, output).where("prediction.label IS NOT NULL").collect()) == list(
        range(rows)
    )


def test_executor_and_then_driver_killed_while_scoring_publishing_and_cleaning_up(spark, witness, job, tmp_path):
    output = tmp_path / "out"
    staging = tmp_path / "out_sparkhf_staging"
    edit_json(witness.folder / "config.json", seconds_a_row=0.01)
    driver = Driver(tmp_path, witness, "--checkpoint-rows", "80", master="local-cluster[2,1,1024]")
    driver.wait_until(lambda: commits(staging) >= 1)
    next(p for p in driver.family() if "CoarseGrainedExecutorBackend" in command_of(p)).kill()
    driver.wait_until(lambda: commits(staging) >= 4)
    driver.kill()
    assert not output.exists()
    staged = read(spark, staging).count()
    seen = len(witness.numbers_seen())
    assert 0.7 * ROWS < staged < ROWS

    driver = Driver(tmp_path, witness)
    driver.wait_until(lambda: any(output.glob("*.parquet")))
    driver.kill()
    assert (commits(output), len(witness.numbers_seen()) - seen) == (0, ROWS - staged)

    driver = Driver(tmp_path, witness)
    driver.wait_until(lambda: commits(output))
    driver.kill()
    assert staging.exists()
    assert_whole(spark, output)
    assert (score_table(**job).scored, commits(output), staging.exists()) == (0, 1, False)
    assert len(witness.numbers_seen()) - seen == ROWS - staged


def test_half_deleted_staging_table_is_not_read(spark, job, tmp_path):
    staging = save(spark.range(1), tmp_path / "out_sparkhf_staging")
    (staging / "_sparkhf_deleting").touch()
    next(staging.glob("*.parquet")).unlink()
    assert (score_table(**job).scored, staging.exists()) == (ROWS, False)


@pytest.mark.parametrize("launcher", [None, pytest.param("torch", marks=pytest.mark.long)])
def test_killed_worker_or_rank_costs_only_the_checkpoint_in_flight(spark, witness, job, tmp_path, launcher):
    edit_json(witness.folder / "config.json", dies_after=0.8 * ROWS)
    (witness.folder / "diary.jsonl.fuse").touch()
    job.update(checkpoint_rows=50, launcher=launcher, work_dir=tmp_path / "work")
    with pytest.raises(Exception, match=r"(?i)exited unexpectedly|SIGKILL"):
        score_table(**job)
    assert not job["output"].exists()
    assert 0 < score_table(**job).scored < 0.2 * ROWS + 75
    assert_whole(spark, job["output"])
    assert not list(tmp_path.glob("work/*"))


@pytest.mark.parametrize("exists", [pytest.param(False, marks=pytest.mark.long), True])
def test_run_that_is_overtaken_just_before_its_commit_says_so(spark, tiny, job, monkeypatch, exists):
    job["model"] = tiny.make()
    if exists:
        score_table(**job, where="id < 10")
    check = Publisher._idempotent_write_options
    versions = commits(job["output"])

    def overtaken(publisher):
        monkeypatch.setattr(Publisher, "_idempotent_write_options", check)
        staging = job["output"].with_name("out_sparkhf_staging")
        score_table(**job, where="id < 100")
        assert staging.exists()
        return check(publisher)

    monkeypatch.setattr(Publisher, "_idempotent_write_options", overtaken)
    with pytest.raises(RunStopped, match=f"Another run published version {2 if exists else 0} "):
        score_table(**job)
    assert commits(job["output"]) == versions + 1
    assert_whole(spark, job["output"], 100)


def test_of_two_runs_at_once_one_wins_whole(spark, tiny, job):
    def run(architecture, checkpoint_rows):
        try:
            return score_table(**{**job, "model": tiny.make(architecture)}, checkpoint_rows=checkpoint_rows)
        except RunStopped as stop:
            return stop

    tiny.make("roberta"), tiny.make("bert")
    # Delta itself changes this setting with each commit.
    last_commit = {"spark.databricks.delta.lastCommitVersionInSession": None}
    settings = spark.conf.getAll | last_commit
    with ThreadPoolExecutor(2) as threads:
        ends = list(threads.map(run, ["bert", "roberta"], [400, 40]))
    assert sorted(isinstance(end, RunStopped) for end in ends) == [False, True]
    assert spark.conf.getAll | last_commit == settings
    (commit,) = writes(spark, job["output"])
    keys = read(spark, job["output"]).selectExpr("substring(prediction_key, 1, 16)").distinct().collect()
    assert keys == [(json.loads(commit.userMetadata)["sparkhf"]["fingerprint"][:16],)]
    assert_whole(spark, job["output"])
    assert run("bert", None).rows == ROWS


def test_run_whose_ranks_are_taken_over_exits_with_code_3_and_loses_no_result(spark, witness, job, tmp_path, capsys):
    edit_json(witness.folder / "config.json", seconds_a_row=0.02)
    flags = ["infer", "--model", witness.folder, "--trust-remote-code", "--input", job["input"]]
    flags += ["--output", job["output"], "--launcher", "single", "--work-dir", tmp_path / "work"]
    flags = [*map(str, flags), "--checkpoint-rows", "20"]
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(cli.main, flags)
        wait_until(lambda: any(tmp_path.glob("work/*/results*/*.arrow")), lambda: not first.done())
        cli.main(flags)
        assert first.exception().code == 3
    shown = capsys.readouterr()
    assert "took over this one's ranks" in shown.err
    assert json.loads(shown.out.splitlines()[-1])["scored"] < ROWS
    assert_whole(spark, job["output"])


@pytest.mark.parametrize("key", [pytest.param([], marks=pytest.mark.long), ["id"]])
def test_stream_follows_appends_deletes_and_new_columns_once_across_restarts(spark, witness, tmp_path, key):
    source = save(numbered(spark, 10), tmp_path / "in", feed=bool(key))
    output = tmp_path / "out"
    job = {**witness.settings, "input": source, "output": output, "key": key}
    assert score_table(**job, stream="available-now").scored == 10
    edit(spark, source, "INSERT INTO {t} VALUES (10, '[MASK] 10')")
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(score_table, **job, stream=True)
        try:
            wait_until(lambda: spark.streams.active and commits(output) == 2, running.running)
            edit(spark, source, "DELETE FROM {t} WHERE id = 10")
            wait_until(lambda: commits(output) == 3, running.running, 90)
            assert_whole(spark, output, 10)
            edit(spark, source, "ALTER TABLE {t} ADD COLUMN n int", "INSERT INTO {t} VALUES (10, '[MASK] 11', 5)")
            wait_until(lambda: read(spark, output).count() == 11 and spark.streams.active, running.running, 90)
        finally:
            while not running.done():
                for query in spark.streams.active:
                    query.stop()
                time.sleep(0.5)
        assert running.result().deleted == 1
    assert read(spark, output).where("n = 5").count() == 1
    assert witness.numbers_seen() == list(range(12))


def test_run_that_pinned_older_input_does_not_undo_a_newer_one(spark, tiny, job, monkeypatch):
    job["model"] = tiny.make()
    ready_model = infer.open_model

    def slow_download(*arguments):
        monkeypatch.undo()
        edit(spark, job["input"], "DELETE FROM {t} WHERE id >= 10")
        score_table(**job)
        return ready_model(*arguments)

    monkeypatch.setattr(infer, "open_model", slow_download)
    with pytest.raises(RunStopped, match="newer input"):
        score_table(**job)
    assert_whole(spark, job["output"], 10)
