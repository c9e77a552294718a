"""Counts what a block of code costs in Spark. The counts come from the status store, which also feeds Spark's UI."""

from contextlib import contextmanager
from dataclasses import dataclass, field

from py4j.protocol import Py4JJavaError


@dataclass(frozen=True)
class SparkJob:
    """A Spark job that has ended. `rows_read` has the rows of files, and the batches of cached DataFrames."""

    query: int | None
    origin: str
    started: float
    seconds: float
    tasks: int
    rows_read: int
    bytes_shuffled: int
    bytes_written: int


@dataclass
class Costs:
    jobs: list[SparkJob] = field(default_factory=list)

    def total(self, name):
        """Returns the sum of one of SparkJob's fields."""
        return sum(getattr(job, name) for job in self.jobs)


@contextmanager
def counting_costs(spark):
    """Yields a Costs, which has the jobs of the block once that has ended."""
    context = spark.sparkContext._jsc.sc()
    first_job = context.dagScheduler().numTotalJobs()
    costs = Costs()
    yield costs
    context.listenerBus().waitUntilEmpty()
    counted_stages = set()
    for job_id in range(first_job, context.dagScheduler().numTotalJobs()):
        costs.jobs.append(_read_job(context.statusStore(), job_id, counted_stages))


def _read_stage(store, stage_id):
    """Returns a stage's last attempt, or None if the store has dropped it."""
    try:
        return store.lastStageAttempt(stage_id)
    except Py4JJavaError as error:
        if "No stage with id" not in str(error):
            raise
        return None


def _read_job(store, job_id, counted_stages):
    """Returns a job, with the costs of its stages but for those that an earlier job ran."""
    job_and_query = store.jobWithAssociatedSql(job_id)
    job = job_and_query._1()
    query = job_and_query._2()
    stage_ids = {job.stageIds().apply(index) for index in range(job.stageIds().size())} - counted_stages
    counted_stages |= stage_ids
    stages = [stage for stage_id in stage_ids if (stage := _read_stage(store, stage_id))]
    # Once the store holds 1,000 stages, it drops the skipped ones first, however new they are. Those cost nothing.
    assert len(stage_ids) - len(stages) <= job.numSkippedStages()
    started = job.submissionTime().get().getTime() / 1000
    ended = job.completionTime().get().getTime() / 1000 if job.completionTime().isDefined() else started
    description = job.description().get() if job.description().isDefined() else job.name()
    return SparkJob(
        query=query.get() if query.isDefined() else None,
        origin=" ".join(description.split()),
        started=started,
        seconds=ended - started,
        tasks=job.numCompletedTasks(),
        rows_read=sum(stage.inputRecords() for stage in stages),
        bytes_shuffled=sum(stage.shuffleWriteBytes() for stage in stages),
        bytes_written=sum(stage.outputBytes() for stage in stages),
    )
