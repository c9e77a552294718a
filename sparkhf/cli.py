"""`sparkhf JOB --flag ...`, and the scripts in jobs/."""

import argparse
import gc
import json
import sys
import typing
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

import yaml
from pydantic.fields import FieldInfo

from sparkhf.errors import RunStopped, UsageError, did_you_mean
from sparkhf.settings.base import Settings, dbfs_to_local_path, fields_of
from sparkhf.settings.scoring import DoctorSettings, InferSettings
from sparkhf.settings.training import EvaluateSettings, PrepareSettings, PromoteSettings, TrainSettings, TuneSettings
from sparkhf.tasks.options import TASK_OPTIONS


class Job(NamedTuple):
    settings: type[Settings]
    module: str
    function: str
    example: str
    task_options: Mapping[str, FieldInfo] = {}

    @property
    def names(self) -> list[str]:
        return [*fields_of(self.settings), *self.task_options]


TRAINED = "--model models:/spam@champion"
TO_TRAIN = "--model distilbert/distilbert-base-uncased --input ./mail/train"
JOBS = {
    "infer": Job(
        InferSettings, "api.score_table", "score_table", f"{TRAINED} --input ./inbox --output ./scored", TASK_OPTIONS
    ),
    "prepare": Job(PrepareSettings, "api.prepare", "prepare", "--input mail.csv --output ./mail"),
    "train": Job(TrainSettings, "api.train", "train", f"{TO_TRAIN} --register spam --promote champion"),
    "tune": Job(TuneSettings, "api.tune", "tune", f'{TO_TRAIN} --search "{{learning_rate: [2e-5, 5e-5]}}"'),
    "evaluate": Job(EvaluateSettings, "api.evaluate", "evaluate", f"{TRAINED} --input ./mail/validation"),
    "promote": Job(PromoteSettings, "api.promote", "promote", "--model spam --alias champion"),
    "doctor": Job(DoctorSettings, "jobs.doctor", "doctor", ""),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a job and ends stdout with its summary. A user's mistake gets one message and exit code 2; a stop, 3."""
    gc.set_threshold(50_000)  # at Python's 700, looking for garbage is a third of the time that imports take
    try:
        job, settings = _parse(sys.argv[1:] if arguments is None else arguments)
        summary = getattr(import_module(f"sparkhf.spark.{job.module}"), job.function)(**settings)
    except (UsageError, RunStopped) as error:
        print(f"sparkhf: {error}", file=sys.stderr)
        sys.exit(3 if isinstance(error, RunStopped) else 2)
    print(json.dumps(asdict(summary)), flush=True)
    # A good job returns: Databricks fails a task that raises SystemExit, even with 0.
    if getattr(summary, "problems", None):
        sys.exit(1)


def _parse(arguments: Sequence[str]) -> tuple[Job, dict[str, Any]]:
    parser = _Parser(prog="sparkhf", description="Run and fine-tune Hugging Face models on Spark tables.")
    with suppress(metadata.PackageNotFoundError):  # run from a checkout or --py-files
        parser.add_argument("--version", action="version", version=metadata.version("sparkhf"))
    commands = parser.add_subparsers(dest="job")
    for name, job in JOBS.items():
        about = job.settings.__doc__
        usage = f"%(prog)s [--FLAG VALUE ...]\n  as in: %(prog)s {job.example}".strip()
        command = commands.add_parser(
            name, usage=usage, help=about, description=about, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        command.add_argument(
            "--config",
            type=lambda name: Path(dbfs_to_local_path(name)),
            metavar="FILE",
            help="a YAML file of settings; flags beat it",
        )
        _add_flags(command, fields_of(job.settings))
        _add_flags(command.add_argument_group("options of single tasks"), job.task_options)
    parsed, unknown = parser.parse_known_args(arguments)
    flags = vars(parsed)
    if (name := flags.pop("job")) is None:
        parser.error(f"name a job: {', '.join(JOBS)}")
    job = JOBS[name]
    if unknown:
        # Only the flag is shown: its value may be a token.
        flag = unknown[0].partition("=")[0]
        if not flag.startswith("-"):
            raise UsageError("One of the arguments belongs to no flag. Put a value that has spaces in quotes.")
        known = map(_flag, ["config", *job.names])
        raise UsageError(f"There is no flag {flag}.{did_you_mean(flag, known)} Spark's own go before the job's file.")
    return job, {**(_part_for(name, _read_config(flags.pop("config"))) if "config" in flags else {}), **flags}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _add_flags(parser: Any, fields: Mapping[str, FieldInfo]) -> None:
    """Values stay text here: the settings convert and check them, as they do Python keywords and YAML."""
    for name, field in fields.items():
        kinds = (field.annotation, *typing.get_args(field.annotation))
        how: dict[str, Any] = {}
        choices = [choice for kind in kinds if typing.get_origin(kind) is Literal for choice in typing.get_args(kind)]
        if bool in kinds:
            how = {"nargs": "?", "const": True, "metavar": "|".join(choices or ["true", "false"])}
        elif any(typing.get_origin(kind) is list for kind in kinds):
            how = {"nargs": "+", "action": "extend", "metavar": "NAME"}
        elif choices:
            how = {"metavar": "|".join(choices)}
        if field.is_required():
            note = " (required)"
        else:
            default = " ".join(field.default) if isinstance(field.default, list) else field.default
            note = f" (default: {default})" if default else ""
        parser.add_argument(_flag(name), help=f"{field.description}{note}".replace("%", "%%"), **how)


def _read_config(path: Path) -> dict[str, Any]:
    try:
        # Every value is read as text, like a flag's, so that `revision: 0123456` or `column: no` stay as written.
        settings = yaml.load(path.read_bytes(), _TextLoader) or {}
    except OSError as error:
        raise UsageError(f"The config file {path} cannot be read: {error.strerror}.") from None
    except yaml.YAMLError as error:
        # Without the quoted line, which may hold a token.
        mark = getattr(error, "problem_mark", None)
        cause = f"line {mark.line + 1}: {error.problem}" if mark else "it is not UTF-8 text"  # type: ignore[attr-defined]
        raise UsageError(f"The config file {path} is not valid YAML: {cause}.") from None
    if not isinstance(settings, dict):
        raise UsageError(f'The config file {path} must hold one setting a line, such as "model: my/model".')
    return _spelled(settings)


def _spelled(settings: Mapping[Any, Any]) -> dict[str, Any]:
    spelled = {str(name).replace("-", "_"): value for name, value in settings.items() if value is not None}
    # These go to libraries that take no text for a number, and so are read again with their types.
    typed = [name for name in ("generation", "arguments", "schema", "search") if isinstance(spelled.get(name), dict)]
    texts = {name: yaml.dump(spelled[name], Dumper=_TextDumper, sort_keys=False) for name in typed}
    return {**spelled, **{name: json.dumps(yaml.safe_load(text)) for name, text in texts.items()}}


def _part_for(job: str, config: dict[str, Any]) -> dict[str, Any]:
    """A file may have a section for each job. What stands above them is then for every job that has that setting."""
    sections = {name: _spelled(value) for name, value in config.items() if name in JOBS and isinstance(value, dict)}
    if "train" in sections:
        sections["tune"] = {**sections["train"], **sections.get("tune", {})}
    of_others = {name for other in JOBS.values() for name in other.names} - set(JOBS[job].names) if sections else set()
    shared = {name: value for name, value in config.items() if name not in sections and name not in of_others}
    return {**shared, **sections.get(job, {})}


class _TextLoader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        start: [resolver for resolver in resolvers if resolver[0].endswith(":null")]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


class _TextDumper(yaml.SafeDumper):
    yaml_implicit_resolvers = _TextLoader.yaml_implicit_resolvers
