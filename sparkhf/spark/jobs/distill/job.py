"""The job that makes a cascade, step by step."""

import hashlib
import json
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sparkhf.engine.cascade.certification import OperatingPoint, Promise
from sparkhf.errors import without_password
from sparkhf.log import log_warnings, logger
from sparkhf.models.cascade_files import CASCADE_FOLDER, STUDENT_FOLDER
from sparkhf.models.mlflow.registry import RegisteredModel
from sparkhf.settings.distilling import TEACHER_OPTIONS, DistillSettings
from sparkhf.spark.io.cells import input_cells
from sparkhf.spark.io.output import Output
from sparkhf.spark.io.tables import Input, job_session, read_input
from sparkhf.spark.jobs.distill import registration
from sparkhf.spark.jobs.distill.budget import plan_budget
from sparkhf.spark.jobs.distill.calibration import (
    StudentRun,
    certify_or_stop,
    check_rows_suffice,
    overlap_warnings,
    read_promise,
    run_student,
)
from sparkhf.spark.jobs.distill.forecast import Forecast, make_forecast, measure_teacher
from sparkhf.spark.jobs.distill.labelling import LabelledSample, Labelling
from sparkhf.spark.jobs.distill.sampling import Population, open_population
from sparkhf.spark.jobs.distill.selection import label_training_rows
from sparkhf.spark.jobs.distill.student import StudentToTrain, TrainedStudent, open_student
from sparkhf.spark.jobs.distill.summary import DistillSummary
from sparkhf.spark.jobs.distill.teacher import list_labels, open_teacher
from sparkhf.spark.jobs.infer.predictions import with_columns
from sparkhf.tasks.options import split_settings
from sparkhf.tracking.run_logger import RunLogger, find_experiment, start_run


def run_distill(**given: Any) -> DistillSummary:
    """Runs the job with the settings that the user gave. `sparkhf.distill` describes them."""
    settings, options = split_settings(DistillSettings, given, TEACHER_OPTIONS)
    # This refuses too few rows before Spark starts. The job plans again once it knows the labels.
    plan_budget(settings, Promise(settings.agreement, settings.confidence))
    with ExitStack() as cleanup:
        return DistillJob(settings, options, cleanup).execute()


class DistillJob:
    """Opens and checks the tables, the two models and MLflow. Only `execute` pays the teacher."""

    def __init__(self, settings: DistillSettings, options: Mapping[str, Any], cleanup: ExitStack) -> None:
        self.started = time.monotonic()
        self.cleanup = cleanup
        self.spark = spark = job_session(settings.input, settings.calibration, settings.teacher_labels)
        self.source = read_input(spark, settings.input)
        self.calibration_source = (
            self.source if settings.calibration is None else read_input(spark, settings.calibration)
        )
        self.registered = (
            None if settings.register_as is None else RegisteredModel(settings.register_as, must_exist=False)
        )
        self.experiment_id = find_experiment(settings.experiment)

        self.teacher = cleanup.enter_context(open_teacher(settings, options))
        task = self.teacher.task
        self.settings = settings = with_columns(settings, self.source, self.teacher)
        task.columns.check(task.name, len(settings.column), task.trained_columns)
        for source in (self.source, self.calibration_source):
            input_cells(source, settings.column, task.columns)  # This refuses a column that is missing or unsuitable.
        self.promise = read_promise(settings, list_labels(task))
        self.budget = plan_budget(settings, self.promise)
        self.student = (
            StudentToTrain(spark, settings, task, cleanup)
            if settings.epochs
            else TrainedStudent(settings, task, cleanup)
        )
        self.labelling = Labelling(spark, settings, self.teacher, cleanup)
        self.warnings: list[str] = []

    def execute(self) -> DistillSummary:
        population = self._open_population(self.calibration_source)
        calibration = self._label_calibration_rows(population)
        sample_digest = hashlib.sha256(json.dumps(sorted(calibration.draws.items())).encode()).hexdigest()
        folder = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="sparkhf-")), CASCADE_FOLDER)
        with start_run(self.experiment_id, key=self._run_key(sample_digest)) as run_logger:
            run_logger.log_settings(self._run_parameters())
            training = self._make_student(folder / STUDENT_FOLDER, population, run_logger)
            with open_student(folder / STUDENT_FOLDER, self.settings) as student:
                student_run = run_student(student, calibration)
            confidence = self.promise.confidence
            self._warn(registration.reuse_warnings(run_logger, sample_digest, student.spec.files, confidence))
            self._warn([*student_run.warnings, *overlap_warnings(calibration, training, self.calibration_source.name)])
            point = certify_or_stop(student_run.trials, self.promise)
            registration.write_cascade(folder, self.settings, self.teacher, self.promise, point)
            return self._register(run_logger, folder, calibration, training, student_run, point)

    def _open_population(self, source: Input) -> Population:
        return self.cleanup.enter_context(open_population(source, self.settings.column, self.teacher.task.columns))

    def _label_calibration_rows(self, population: Population) -> LabelledSample:
        settings = self.settings
        seed = settings.seed if settings.calibration_seed is None else settings.calibration_seed
        draws = population.draw_with_replacement(self.budget.calibration_rows, f"calibration {seed}")
        calibration = self.labelling.label(population, draws, "calibrate on")
        check_rows_suffice(calibration.label_counts, self.promise)
        return calibration

    def _make_student(self, folder: Path, calibrated_on: Population, run_logger: RunLogger) -> LabelledSample | None:
        """Writes the student into `folder`, and returns the rows that it was trained on, if it was."""
        if isinstance(self.student, TrainedStudent):
            self.student.copy(folder)
            return None
        population = calibrated_on if self.source is self.calibration_source else self._open_population(self.source)
        training = label_training_rows(population, self.budget.training_rows, self.labelling, self.student, run_logger)
        self.student.train(folder, training, run_logger)
        return training

    def _run_key(self, sample_digest: str) -> str:
        """Returns what is the same for all attempts at this job, so that a killed one's MLflow run gets ended."""
        return hashlib.sha256(json.dumps([sample_digest, self._run_parameters()], default=str).encode()).hexdigest()

    def _run_parameters(self) -> dict[str, Any]:
        used: dict[str, Any] = {"student": self.student.name, **asdict(self.budget)}
        for role, source in {"input": self.source, "calibration": self.calibration_source}.items():
            used |= {role: source.reference or source.name, f"{role}_version": source.version}
        return registration.run_parameters(
            self.settings, self.teacher, {**used, "teacher_labels": self.labelling.table}
        )

    def _warn(self, warnings: list[str]) -> None:
        self.warnings += log_warnings(warnings)

    def _forecast(self, labelled_rows: int, student_run: StudentRun, point: OperatingPoint) -> Forecast | None:
        teacher_cost = measure_teacher(Output(self.spark, self.labelling.table))
        if teacher_cost is None:
            return None
        other_seconds = time.monotonic() - self.started - self.labelling.seconds
        return make_forecast(
            teacher_cost, student_run.seconds_per_row, point.student_share, labelled_rows, other_seconds
        )

    def _register(
        self,
        run_logger: RunLogger,
        folder: Path,
        calibration: LabelledSample,
        training: LabelledSample | None,
        student_run: StudentRun,
        point: OperatingPoint,
    ) -> DistillSummary:
        """Logs the cascade and what was found, registers it if the settings ask for that, and returns the summary."""
        trials = student_run.trials
        confidence = self.promise.confidence
        trained_on = training.draws.keys() if training else set()
        forecast = self._forecast(len(calibration.draws.keys() | trained_on), student_run, point)
        self._warn(forecast.warnings if forecast else [])
        logged_uri = registration.log_cascade(run_logger, folder, self.settings, self.teacher)
        version = self.registered.add_version(logged_uri) if self.registered else None
        logged_warnings = [*self.teacher.warnings, *self.student.warnings, *self.labelling.warnings, *self.warnings]
        summary = DistillSummary(
            model_uri=self.registered.uri(version) if self.registered and version else logged_uri,
            version=version,
            run_id=run_logger.run_id,
            **asdict(point),
            label_bounds={
                label: trials.with_label(label).measure(point.threshold, confidence).agreement_bound
                for label in self.promise.labels
            },
            student_agreement=1 - float(trials.is_wrong.mean()),
            curve=list(map(asdict, trials.trace_curve(confidence))),
            label_shares={
                label: calibration.label_counts[label] / len(trials) for label in list_labels(self.teacher.task)
            },
            expected_speedup=forecast.speedup if forecast else None,
            expected_cost=forecast.costs if forecast else None,
            break_even_rows=forecast.break_even_rows if forecast else None,
            training_rows=len(trained_on),
            calibration_rows=len(trials),
            paid_rows=self.labelling.paid_rows,
            teacher=self.teacher.resolved.name,
            student=self.student.name,
            teacher_labels=without_password(self.labelling.table),
            seconds=round(time.monotonic() - self.started, 1),
            warnings=list(dict.fromkeys(logged_warnings)),
        )
        registration.log_summary(run_logger, summary, self.promise)
        speed = f" It should be {forecast.speedup:.1f} times as fast as the teacher." if forecast else ""
        logger.info(
            f"The student of {summary.model_uri} answers {point.student_share:.1%} of the rows. The cascade gives the "
            f"teacher's label for at least {point.agreement_bound:.2%}, at a confidence of {100 * confidence:g}%."
            f"{speed}"
        )
        return summary
