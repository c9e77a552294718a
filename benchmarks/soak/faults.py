"""Changes the input, disturbs a run of the scoring job, and checks the output of the run after it."""

import random
import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import common
from benchmarks.soak.driver import Driver, run_sql, score
from tests.helpers.platforms.object_store import BUCKET, list_objects
from tests.helpers.reference import plain_scores, singles
from tests.helpers.spark.commands import command_of
from tests.helpers.tiny import WORDS

INPUT = f"s3a://{BUCKET}/texts"
FIRST_ROWS = 600
CHECKPOINT_ROWS = 200
TARGETS = ("driver", "executor", "Python worker")
# Each kind of run starts from the output of the one before, except for "first", which starts a new output.
RUN_KINDS = ("first", "append", "merge")


class Soak:
    """The input, the output and the driver, as they pass from one fault to the next.

    Attributes:
        texts: What the input should hold, by id.
        clean_seconds: How long each kind of run takes when nothing is killed.
    """

    def __init__(self, cluster, s3, tiny, seed):
        self.cluster = cluster
        self.s3 = s3
        self.tiny = tiny
        self.model = tiny.make()
        self.chance = random.Random(seed)
        self.driver = Driver(cluster)
        self.texts = {}
        self.expected_scores = {}
        self.outputs_made = 0
        self.clean_seconds = {}

    def close(self):
        self.driver.kill()

    @property
    def job(self):
        output = f"s3a://{BUCKET}/scored-{self.outputs_made}"
        return {"model": self.model, "input": INPUT, "output": output, "key": "id", "checkpoint_rows": CHECKPOINT_ROWS}

    def measure_clean_runs(self):
        """Makes the input, and runs each kind of run undisturbed. The first round only warms the JVMs up."""
        self._sql(f"CREATE TABLE delta.`{INPUT}` (id int, text string) USING delta")
        self._sql(f"ALTER TABLE delta.`{INPUT}` SET TBLPROPERTIES (delta.enableChangeDataFeed = true)")
        self._append(FIRST_ROWS)
        for kind in RUN_KINDS * 2:
            self.make_work(kind)
            self.clean_seconds[kind] = common.time_call(lambda: self.driver.call(score, **self.job))
            if problem := self.why_wrong():
                raise RuntimeError(f"A clean run is wrong: {problem}")

    def make_work(self, kind):
        """Changes the input, or names a new output, so that the next run is of that kind."""
        if kind == "first":
            self.outputs_made += 1
        elif kind == "append":
            self._append(30)
        else:
            deleted_and_changed = self.chance.sample(sorted(self.texts), 60)
            changes = dict.fromkeys(deleted_and_changed[:40]) | {key: self._text() for key in deleted_and_changed[40:]}
            changes |= self._new_rows(10)
            self._sql(
                f"MERGE INTO delta.`{INPUT}` old USING ({select_rows(changes)}) new ON old.id = new.id "
                "WHEN MATCHED AND new.text IS NULL THEN DELETE WHEN MATCHED THEN UPDATE SET * "
                "WHEN NOT MATCHED THEN INSERT *"
            )
            self.texts = {key: text for key, text in (self.texts | changes).items() if text}

    def run_and_kill(self, kind, target):
        """Starts a run and kills the target. Returns how the run ended, or None if it was over before the moment."""
        self.driver.start(score, **self.job)
        if self.driver.has_finished(self.chance.random() * self.clean_seconds[kind]):
            return self._require_success()
        if target == "driver":
            self.driver.kill()
            self.driver = Driver(self.cluster)
            return "killed"
        while not (victims := self._find_processes(target)):
            if self.driver.has_finished(0.1):
                return self._require_success()
        with suppress(psutil.NoSuchProcess):
            victims[self.chance.randrange(2) % len(victims)].kill()
        _, error = self.driver.finish()
        return "failed" if error else "went on"

    def run_on_full_disks(self):
        """Runs the job with a model that no node has, while their caches' disks are full. Returns the run's error."""
        self.model = self.tiny.make("distilbert")
        self.expected_scores = {}
        self.make_work("first")
        fillers = [
            Path(f"/proc/{each.pid}/root{each.environ()['SPARKHF_CACHE_DIR']}/filler") for each in self.cluster.workers
        ]
        for filler in fillers:
            filler.write_bytes(bytes(shutil.disk_usage(filler.parent).free))
        self.driver.start(score, **self.job)
        _, error = self.driver.finish()
        for filler in fillers:
            filler.unlink()
        return error

    def run_next(self):
        """Runs the job undisturbed, and returns what is wrong with that run or its output, or None."""
        self.driver.start(score, **self.job)
        _, error = self.driver.finish()
        return error or self.why_wrong()

    def why_wrong(self):
        """Returns how the output differs from the input with plain transformers' answers, or None if it does not."""
        output = self.job["output"]
        rows = self._sql(f"SELECT id, text, prediction FROM delta.`{output}`")
        if sorted((row["id"], row["text"]) for row in rows) != sorted(self.texts.items()):
            return f"its {len(rows)} rows are not the input's {len(self.texts)}"
        if new_texts := sorted(set(self.texts.values()) - self.expected_scores.keys()):
            self.expected_scores |= zip(new_texts, plain_scores(self.model, singles(new_texts)), strict=True)
        for row in rows:
            scores = row["prediction"]["scores"] or {}
            if any(
                abs(scores.get(label, -1) - value) > 1e-4 for label, value in self.expected_scores[row["text"]].items()
            ):
                return f"the row {row} has other scores than the plain model's"
        staging_prefix = f"{output.removeprefix('s3a://')}_"
        left_over = [path for path in list_objects(self.s3, "") if path.startswith(staging_prefix)]
        return f"it has left {left_over[0]}" if left_over else None

    def _require_success(self):
        _, error = self.driver.finish()
        if error:
            raise RuntimeError(f"An undisturbed run failed: {error}")

    def _find_processes(self, target):
        """Returns the executors or the Python workers, which all descend from the two worker daemons."""
        descendants = [process for worker in self.cluster.workers for process in worker.children(recursive=True)]
        if target == "executor":
            return [process for process in descendants if "CoarseGrainedExecutorBackend" in command_of(process)]
        python = [process for process in descendants if "pyspark.daemon" in command_of(process)]
        return [process for process in python if process.parent() in python]

    def _sql(self, statement):
        return self.driver.call(run_sql, statement=statement)

    def _text(self):
        return " ".join(self.chance.choices(WORDS, k=self.chance.randint(4, 20)))

    def _new_rows(self, count):
        first_key = max(self.texts, default=0) + 1
        return {key: self._text() for key in range(first_key, first_key + count)}

    def _append(self, count):
        rows = self._new_rows(count)
        self._sql(f"INSERT INTO delta.`{INPUT}` {select_rows(rows)}")
        self.texts |= rows


def select_rows(texts):
    """Returns a query that gives these rows. The texts are made of WORDS, so they need no escaping."""
    rows = (f"({key}, NULL)" if text is None else f"({key}, '{text}')" for key, text in texts.items())
    return f"SELECT * FROM VALUES {', '.join(rows)} AS given(id, text)"
