"""What the job leaves in MLflow: the run's parameters and findings, and the cascade as one logged model."""

import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sparkhf.engine.cascade.certification import OperatingPoint, Promise
from sparkhf.engine.cascade.record import CascadeRecord
from sparkhf.models.cascade_files import STUDENT_FOLDER, TEACHER_FOLDER
from sparkhf.models.files import edit_json
from sparkhf.models.hub import HUB_MODEL
from sparkhf.settings.base import SECRET_SETTINGS
from sparkhf.settings.distilling import DistillSettings
from sparkhf.settings.remote import KNOWN_SERVERS, REQUEST_SETTINGS
from sparkhf.spark.jobs.distill.summary import DistillSummary
from sparkhf.spark.udf.models import CheckedModel
from sparkhf.tasks.classifier import CONFIDENCE_THRESHOLD_ENTRY
from sparkhf.tracking.flavors import cascade_flavor
from sparkhf.tracking.plots import plot_agreement_curve
from sparkhf.tracking.run_logger import RunLogger

# These tags of a run identify its calibration rows and its student.
SAMPLE_TAG = "sparkhf.calibration_sample"
STUDENT_TAG = "sparkhf.student"
LOGGED_METRICS = (
    *("student_share", "agreement", "agreement_bound", "student_agreement", "threshold"),
    *("expected_speedup", "break_even_rows", "paid_rows"),
)


def run_parameters(settings: DistillSettings, teacher: CheckedModel, used: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings and the teacher's options, without any that may hold a secret. `used` overrides them."""
    used = {**used, "model": teacher.resolved.name, "task": teacher.spec.task}
    given = settings.model_dump(by_alias=True, exclude={*SECRET_SETTINGS, "tokenizer", "student_settings", *used})
    student_settings = {f"student_{name}": value for name, value in (settings.student_settings or {}).items()}
    return {**given, **student_settings, **teacher.spec.options, **used}


def reuse_warnings(run_logger: RunLogger, sample_digest: str, student_digest: str, confidence: float) -> list[str]:
    """Tags the run, and returns a warning if the experiment's runs have tested other students on the same rows."""
    run_logger.set_tags({SAMPLE_TAG: sample_digest, STUDENT_TAG: student_digest})
    students = {tags[STUDENT_TAG] for tags in run_logger.find_runs(SAMPLE_TAG, sample_digest)}
    if len(students) < 2:
        return []
    joint_confidence = max(0, 1 - len(students) * (1 - confidence))
    return [
        f"{len(students)} students have now been tested on these calibration rows. If you choose among them by their "
        f"results, the confidence is only {joint_confidence:.0%}. Certify your choice on fresh "
        'rows: run distill with it as the student, epochs=0 and another "calibration_seed".'
    ]


def write_cascade(
    folder: Path, settings: DistillSettings, teacher: CheckedModel, promise: Promise, point: OperatingPoint
) -> None:
    """Adds the threshold, the record and any files of the teacher to the folder that has the student."""
    edit_json(folder / STUDENT_FOLDER / "config.json", without=(), **{CONFIDENCE_THRESHOLD_ENTRY: point.threshold})
    stored = {"task": teacher.spec.task, "max_length": teacher.spec.max_length or None}
    stored |= settings.model_dump(include={"endpoint", *REQUEST_SETTINGS}, exclude_defaults=True)
    on_hub = HUB_MODEL.fullmatch(teacher.resolved.name) if settings.tokenizer is None else None
    if settings.endpoint:
        stored |= {"model": settings.model, "revision": settings.revision}
    elif on_hub:
        stored |= {"model": on_hub[1], "revision": on_hub[2]}
    else:
        shutil.copytree(teacher.resolved.folder, folder / TEACHER_FOLDER)
    # A command may hold a secret, and a model must not make those who score with it run one.
    if settings.server in KNOWN_SERVERS:
        stored["server"] = settings.server
    template = teacher.task.columns.template
    CascadeRecord(
        teacher=teacher.resolved.name,
        teacher_files=teacher.spec.files,
        settings={name: value for name, value in stored.items() if value is not None},
        options={**teacher.spec.options, **({"template": template.text} if template else {})},
        needs_server_command=settings.server not in (None, *KNOWN_SERVERS),
        precision=settings.precision,
        agreement=promise.agreement,
        confidence=promise.confidence,
        per_label=list(promise.labels),
        student_share=point.student_share,
        agreement_bound=point.agreement_bound,
    ).write(folder)


def log_cascade(run_logger: RunLogger, folder: Path, settings: DistillSettings, teacher: CheckedModel) -> str:
    """Logs the cascade in `folder` as one model, and returns its URI."""
    teacher_folder = None if teacher.is_remote else teacher.resolved.folder
    flavor = cascade_flavor(folder, teacher.task, settings.column, teacher_folder, settings.trust_remote_code)
    return run_logger.log_flavor(flavor, {"cascade": True, "column": settings.column})


def log_summary(run_logger: RunLogger, summary: DistillSummary, promise: Promise) -> None:
    metrics = {name: getattr(summary, name) for name in LOGGED_METRICS}
    metrics |= {f"label_share/{label}": share for label, share in summary.label_shares.items()}
    metrics |= {f"agreement_bound/{label}": bound for label, bound in summary.label_bounds.items()}
    for model, cost in (summary.expected_cost or {}).items():
        metrics |= {f"{model}_{unit}_per_million_rows": amount for unit, amount in cost.items()}
    # A warning about a table may quote a row of it.
    findings = {name: value for name, value in asdict(summary).items() if name not in ("warnings", "teacher_labels")}
    figure = plot_agreement_curve(summary.curve, summary.student_share, summary.agreement_bound, promise.agreement)
    run_logger.log_findings(metrics, findings, figure, name="agreement")
