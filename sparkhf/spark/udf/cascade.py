"""Opens a registered cascade on the driver. It is the teacher's checked model, with the student attached."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from sparkhf.engine.cascade.record import CascadeRecord
from sparkhf.engine.specify import build_spec
from sparkhf.errors import UsageError, prefixed_errors
from sparkhf.log import log_warnings
from sparkhf.models import ResolvedModel
from sparkhf.settings.distilling import settings_of_student, settings_of_teacher
from sparkhf.settings.model import ModelSettings, is_mlflow_uri
from sparkhf.settings.remote import RemoteSettings
from sparkhf.spark.udf.models import Cascade, CheckedModel

OpenModel = Callable[[ModelSettings, Mapping[str, Any]], AbstractContextManager[CheckedModel]]


def is_cascade(reference: str) -> bool:
    """Returns whether MLflow has a cascade under this name. If not, it may still be a name that an endpoint knows."""
    if not is_mlflow_uri(reference):
        return False
    from sparkhf.tracking.run_logger import read_record

    with suppress(UsageError):
        return bool(read_record(reference).get("cascade"))
    return False


@contextmanager
def open_cascade(
    resolved: ResolvedModel, settings: ModelSettings, task_options: Mapping[str, Any], open_model: OpenModel
) -> Iterator[CheckedModel]:
    """Checks that the settings keep the cascade's promise, and opens its teacher. `resolved` is the student."""
    folder = resolved.cascade_folder
    assert folder
    record = CascadeRecord.read(folder)
    given_names = settings.model_fields_set & RemoteSettings.model_fields.keys()
    given = {name: value for name, value in settings if name in given_names and value is not None}
    values = record.settings_to_run(folder, given)
    options = record.options_to_run(task_options)
    student_spec, student_task = build_spec(resolved, settings_of_student(resolved.name, values), {})
    student = CheckedModel(resolved, student_spec, student_task, fail_on_error=False, work_dir=settings.work_dir)
    with _open_teacher(record, values, options, open_model) as teacher:
        warnings = []
        if teacher.spec.files != record.teacher_files:
            warnings.append(
                f"The teacher of {resolved.name} is not exactly the one for which its agreement is proven: its files "
                'or its "server" differ.'
            )
        yield replace(
            teacher,
            resolved=replace(teacher.resolved, name=resolved.name, defaults=resolved.defaults),
            spec=replace(teacher.spec, student=student_spec.fingerprint),
            warnings=[*teacher.warnings, *log_warnings(warnings)],
            cascade=Cascade(student, record.agreement),
        )


@contextmanager
def _open_teacher(
    record: CascadeRecord, values: Mapping[str, Any], options: Mapping[str, Any], open_model: OpenModel
) -> Iterator[CheckedModel]:
    with ExitStack() as cleanup:
        with prefixed_errors(f"The cascade's teacher, {record.teacher}: "):
            teacher = cleanup.enter_context(open_model(settings_of_teacher(values), options))
        yield teacher
