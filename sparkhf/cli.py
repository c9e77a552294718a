"""The command line: `sparkhf JOB --flag ...`, which the scripts in jobs/ call too. Flags are made from the settings."""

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

from pydantic.fields import FieldInfo

from sparkhf.errors import RunStopped, UsageError, did_you_mean
from sparkhf.settings.base import Settings, dbfs_to_local_path, fields_of, hint_for
from sparkhf.settings.config_file import read_config
from sparkhf.settings.distilling import TEACHER_OPTIONS, DistillSettings
from sparkhf.settings.doctor import DoctorSettings
from sparkhf.settings.documents import RetrieveSettings
from sparkhf.settings.judging import EVALUATED_OPTIONS, CompareSettings, EvaluateSettings, PromoteSettings
from sparkhf.settings.scoring import HistorySettings, InferSettings
from sparkhf.settings.training import PrepareSettings, TrainSettings, TuneSettings
from sparkhf.tasks.options import TASK_OPTIONS

EXIT_PROBLEMS_FOUND = 1
EXIT_USAGE_ERROR = 2
EXIT_RUN_STOPPED = 3


class Job(NamedTuple):
    """A command of the CLI.

    Attributes:
        settings: The class whose fields are its flags, and whose docstring is its help.
        module: The module in sparkhf.spark that has its function. It is imported only when the job runs.
        function: The function that takes its settings and returns its summary.
        example: The flags of the example in its help.
        task_options: The options of single tasks, if it takes them.
    """

    settings: type[Settings]
    module: str
    function: str
    example: str
    task_options: Mapping[str, FieldInfo] = {}

    @property
    def names(self) -> list[str]:
        """The names of all its settings and options."""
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
    "distill": Job(
        DistillSettings,
        "api.distill",
        "distill",
        "--model google/flan-t5-base --labels billing delivery other --input ./tickets --register topics",
        {name: TASK_OPTIONS[name] for name in TEACHER_OPTIONS},
    ),
    "evaluate": Job(
        EvaluateSettings,
        "api.evaluate",
        "evaluate",
        f"{TRAINED} --input ./mail/validation",
        {name: TASK_OPTIONS[name] for name in EVALUATED_OPTIONS},
    ),
    "compare": Job(
        CompareSettings,
        "jobs.compare.job",
        "compare_for_cli",
        f"{TRAINED} --candidate models:/spam/7 --input ./inbox",
        {name: option for name, option in TASK_OPTIONS.items() if name not in CompareSettings.model_fields},
    ),
    "promote": Job(PromoteSettings, "api.promote", "promote", "--model spam --alias champion"),
    "retrieve": Job(RetrieveSettings, "jobs.retrieve.job", "print_matches", '--index ./index --query "Who may sign?"'),
    "history": Job(HistorySettings, "jobs.history", "print_history", "--output ./scored"),
    "doctor": Job(DoctorSettings, "jobs.doctor", "doctor", ""),
}


class _Parser(argparse.ArgumentParser):
    """A parser that raises its errors, so that they are shown like any other mistake."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


class _StoreNamesOrTrue(argparse.Action):
    """Adds a flag's values to those that it already has. A flag without any stands for true."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        earlier = getattr(namespace, self.dest, [])
        setattr(namespace, self.dest, True if earlier is True or not values else [*earlier, *values])


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a job, and prints its summary as the last line of stdout. An error that a user can act on is one line."""
    gc.set_threshold(50_000)  # At Python's 700, looking for garbage is a third of the time that imports take.
    try:
        job, settings = _parse(sys.argv[1:] if arguments is None else arguments)
        run = getattr(import_module(f"sparkhf.spark.{job.module}"), job.function)
        summary = run(**settings)
    except (UsageError, RunStopped) as error:
        print(f"sparkhf: {error}", file=sys.stderr)
        sys.exit(EXIT_RUN_STOPPED if isinstance(error, RunStopped) else EXIT_USAGE_ERROR)
    print(json.dumps(asdict(summary)), flush=True)
    # A job that went well just returns: Databricks fails a task that raises SystemExit, even with the code 0.
    if getattr(summary, "problems", None):
        sys.exit(EXIT_PROBLEMS_FOUND)


def _parse(arguments: Sequence[str]) -> tuple[Job, dict[str, Any]]:
    """Returns the job, and the settings that its config file and flags give. They are not checked yet."""
    parser = _build_parser()
    parsed, unknown = parser.parse_known_args(arguments)
    flags = vars(parsed)
    job_name = flags.pop("job")
    if job_name is None:
        parser.error(f"name a job: {', '.join(JOBS)}")
    job = JOBS[job_name]
    if unknown:
        _refuse_argument(unknown[0], job)
    if "config" not in flags:
        return job, flags
    from_file = read_config(flags.pop("config"), job_name, {name: each.names for name, each in JOBS.items()})
    return job, {**from_file, **flags}


def _build_parser() -> _Parser:
    parser = _Parser(prog="sparkhf", description="Run and fine-tune Hugging Face models on Spark tables.")
    with suppress(metadata.PackageNotFoundError):  # It is run from a checkout, or from --py-files.
        parser.add_argument("--version", action="version", version=metadata.version("sparkhf"))
    commands = parser.add_subparsers(dest="job")
    for name, job in JOBS.items():
        command = commands.add_parser(
            name,
            usage=f"%(prog)s [--FLAG VALUE ...]\n  as in: %(prog)s {job.example}".strip(),
            help=job.settings.__doc__,
            description=job.settings.__doc__,
            argument_default=argparse.SUPPRESS,  # A flag that is left out stays out of the settings.
            allow_abbrev=False,
        )
        command.add_argument(
            "--config",
            type=lambda path: Path(dbfs_to_local_path(path)),
            metavar="FILE",
            help="a YAML file of settings; flags override it",
        )
        _add_flags(command, fields_of(job.settings))
        _add_flags(command.add_argument_group("options of single tasks"), job.task_options)
    return parser


def _refuse_argument(argument: str, job: Job) -> NoReturn:
    """Raises the error for an unknown argument. It never shows a value, which may be a token."""
    flag = argument.partition("=")[0]
    if not flag.startswith("-"):
        raise UsageError("One of the arguments belongs to no flag. Put a value that has spaces in quotes.")
    known = [_flag_for(name) for name in ("config", *job.names)]
    hint = hint_for(flag.lstrip("-").replace("-", "_")) or did_you_mean(flag, known)
    raise UsageError(f"There is no flag {flag}.{hint} Spark's own go before the job's file.")


def _flag_for(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _add_flags(parser: Any, fields: Mapping[str, FieldInfo]) -> None:
    """Adds a flag for each field. Values stay text, since the settings convert and check them."""
    for name, field in fields.items():
        help_text = f"{field.description}{_describe_default(field)}".replace("%", "%%")
        parser.add_argument(_flag_for(name), help=help_text, **_argparse_options(field))


def _argparse_options(field: FieldInfo) -> dict[str, Any]:
    """Returns how many values the field's flag takes, and how the help shows them."""
    types = (field.annotation, *typing.get_args(field.annotation))
    choices = [choice for each in types if typing.get_origin(each) is Literal for choice in typing.get_args(each)]
    takes_names = any(typing.get_origin(each) is list for each in types)
    if bool in types and takes_names:
        return {"nargs": "*", "action": _StoreNamesOrTrue, "metavar": "NAME"}
    if bool in types:
        return {"nargs": "?", "const": True, "metavar": "|".join(choices or ["true", "false"])}
    if takes_names:
        return {"nargs": "+", "action": "extend", "metavar": "NAME"}
    return {"metavar": "|".join(choices)} if choices else {}


def _describe_default(field: FieldInfo) -> str:
    if field.is_required():
        return " (required)"
    default = " ".join(field.default) if isinstance(field.default, list) else field.default
    return f" (default: {default})" if default else ""
