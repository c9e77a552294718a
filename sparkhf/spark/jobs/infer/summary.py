"""What the scoring job returns."""

from dataclasses import dataclass, field

from sparkhf.spark.io.readers.listing import SkippedFiles
from sparkhf.spark.jobs.infer.outcome import ErrorCause


@dataclass(frozen=True)
class ScoreSummary:
    """The result of `sparkhf.score_table`.

    Rows with equal values in the columns that the model reads are one *input*, which is scored once. For a stream,
    `to_score`, `scored`, `rescored`, `written` and `deleted` add up all runs, and the other counts are the last run's.

    Attributes:
        rows: The run's rows in the output, whenever they were scored. In a dry run, the run's rows in the input.
        to_score: The distinct inputs that had no error-free result.
        scored: The inputs that ran through the model. In a dry run, those of the sample.
        rescored: The inputs, among `scored`, that a lower precision left as close calls and that were run again in
            fp32. This has nothing to do with on_model_change="rescore".
        errors: Those of `rows` whose result is an error.
        error_causes: Those rows by their error, the most frequent first.
        truncated: Those of `rows` whose input was cut to fit the model.
        written: The rows that the commit inserted or updated.
        deleted: The rows that the commit deleted. It is 0 if the table was written anew.
        read: How the changes were found: "change feed"; "log" if the input's Delta log showed that rows were only
            appended, or that none changed; or "table" if all of the input's rows were read.
        version: The output's Delta version that has this run's rows. It is None after a dry run with no output table.
        seconds: The time of the whole job.
        estimated_seconds: A dry run's estimate of the time for scoring, without start-up and publishing. It is None
            for other runs, and if the output is up to date.
        model: The hub id and commit, the registered version, or the folder.
        task: The task that the model ran.
        backend: The backend that ran, such as "packed". Where nodes differed, the names are joined by "+". It is None
            if nothing was scored.
        precision: The precision that ran, such as "fp32", in the same form as `backend`.
        device: The device that ran, such as "cpu", in the same form as `backend`.
        launcher: The launcher that started the ranks, or None for the UDF.
        workers: The number of ranks, or None for the UDF.
        output: The output table's name or path.
        warnings: The warnings that were logged.
        skipped_files: The files in the input's folder or pattern that were not read, by kind.
    """

    rows: int
    to_score: int
    scored: int
    rescored: int
    errors: int
    error_causes: list[ErrorCause]
    truncated: int
    written: int
    deleted: int
    read: str
    version: int | None
    seconds: float
    estimated_seconds: float | None
    model: str
    task: str
    backend: str | None
    precision: str | None
    device: str | None
    launcher: str | None
    workers: int | None
    output: str
    warnings: list[str]
    skipped_files: list[SkippedFiles] = field(default_factory=list)
