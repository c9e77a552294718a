"""The public signatures, the flags and the docs' tables all equal the pydantic fields. `make api` mends a failure."""

import dataclasses
import inspect
import json
import re
import subprocess
import sys
import typing

import pytest

import sparkhf
from sparkhf import UsageError, cli
from sparkhf.settings.base import fields_of
from sparkhf.settings.documents import ChunkUdfSettings
from sparkhf.settings.remote import UdfSettings
from sparkhf.spark.api.declaring import implemented_by
from sparkhf.tasks.options import TASK_OPTIONS
from tests.helpers.reference import ROOT

JOB_FIELDS = {name: {**fields_of(job.settings), **job.task_options} for name, job in cli.JOBS.items()}
UDF_FIELDS = {**fields_of(UdfSettings), **TASK_OPTIONS}
FIELDS = {
    "predict_udf": UDF_FIELDS,
    "chunk_udf": {**fields_of(ChunkUdfSettings), **TASK_OPTIONS},
    "Transformer": UDF_FIELDS,
    "Estimator": JOB_FIELDS["train"],
    "score_table": JOB_FIELDS["infer"],
    **{name: JOB_FIELDS[name] for name in ("prepare", "train", "tune", "evaluate", "promote", "history", "retrieve")},
    **{name: JOB_FIELDS[name] for name in ("compare", "distill")},
}
# A stage describes its model itself, has other names for its columns, and takes no token or key.
NOT_AS_IN_THE_FIELDS = {
    "Transformer": {"self", "model", "token", "api_key", "inputCols", "outputCol"},
    "Estimator": {"self", "model", "token", "inputCols", "outputCol", "labelCol", "input", "column", "label"},
}


def choices_of(annotation):
    """Returns the values of all the Literal types in an annotation."""
    if typing.get_origin(annotation) is typing.Literal:
        return set(typing.get_args(annotation))
    return {choice for argument in typing.get_args(annotation) for choice in choices_of(argument)}


@pytest.mark.parametrize("name", FIELDS)
def test_signature_and_docstring_equal_the_fields(name):
    public = getattr(sparkhf, name)
    function = public.__init__ if inspect.isclass(public) else public
    exempt = NOT_AS_IN_THE_FIELDS.get(name, set())
    parameters = inspect.signature(function).parameters
    assert parameters.keys() - exempt == FIELDS[name].keys() - exempt
    docstring = " ".join(inspect.getdoc(function).lower().split())
    assert "example: >>> " in docstring
    for setting in parameters.keys() - exempt:
        field = FIELDS[name][setting]
        parameter = parameters[setting]
        default = list(parameter.default) if isinstance(parameter.default, tuple) else parameter.default
        assert default == (parameter.empty if field.is_required() else field.default), setting
        assert parameter.annotation is not parameter.empty, setting
        assert choices_of(parameter.annotation) == choices_of(field.annotation), setting
        assert f" {setting}: {field.description.lower()}." in docstring


@pytest.mark.parametrize("job", cli.JOBS)
def test_flags_equal_the_fields(capsys, job):
    with pytest.raises(SystemExit, match="0"):
        cli.main([job, "--help"])
    flags = re.findall(r"^  --([\w-]+)", capsys.readouterr().out, re.MULTILINE)
    assert sorted(flags) == sorted(name.replace("_", "-") for name in ("config", *JOB_FIELDS[job]))


def test_tables_of_settings_equal_the_fields():
    expected = {name: fields_of(job.settings) for name, job in cli.JOBS.items() if job.names}
    expected |= {"predict_udf": fields_of(UdfSettings), "chunk_udf": fields_of(ChunkUdfSettings)}
    expected["task options"] = TASK_OPTIONS
    page = (ROOT / "docs/reference/settings.md").read_text()
    tables = dict(re.findall(r"<!-- settings: (.+) -->\n((?:\|.*\n)*)", page))
    assert tables.keys() == expected.keys()
    for title, fields in expected.items():
        rows = re.findall(r"^\| `(\w+)` \| (.*?) \| (.*) \|$", tables[title], re.MULTILINE)
        assert [name for name, _, _ in rows] == list(fields)
        for name, default, meaning in rows:
            field = fields[name]
            assert meaning.lower().startswith(f"{field.description.lower()}.")
            if field.is_required() or field.default in (None, []):
                assert default == ("required" if field.is_required() else "")
            else:
                assert json.loads(default.strip("`")) == field.default


def test_pages_on_tasks_have_every_option_and_no_other():
    pages = "".join((ROOT / f"docs/reference/{name}.md").read_text() for name in ("tasks", "generation"))
    tables = "".join(re.findall(r"^\| (?:Option|Whisper's options) .*\n(?:\|.*\n)*", pages, re.MULTILINE))
    assert set(re.findall(r"^\| `(\w+)`", tables, re.MULTILINE)) <= TASK_OPTIONS.keys()
    assert [name for name in TASK_OPTIONS if f"`{name}`" not in pages] == []


def test_every_field_of_a_summary_is_described():
    summaries = [
        value for value in (getattr(sparkhf, name) for name in sparkhf.__all__) if dataclasses.is_dataclass(value)
    ]
    assert len(summaries) == 11
    page = (ROOT / "docs/reference/api.md").read_text()
    for summary in summaries:
        docstrings = "".join(base.__doc__ for base in summary.__mro__)
        for field in dataclasses.fields(summary):
            assert f" {field.name}: " in docstrings, (summary, field.name)
            assert f"`{field.name}`" in page, (summary, field.name)


def test_code_gets_only_the_arguments_that_were_given():
    @implemented_by(dict)
    def job(model, *, epochs=3, label="label"): ...

    assert job("bert", epochs=3) == {"model": "bert", "epochs": 3}
    assert job(None) == {}
    with pytest.raises(TypeError):
        job("bert", 3)
    with pytest.raises(TypeError):
        job("bert", model="gpt2")


def test_setting_given_at_its_default_differs_from_one_left_out():
    with pytest.raises(UsageError, match='"lora_rank" applies only with "lora"'):
        sparkhf.train("bert", input="mail", lora_rank=16)


def test_misspelt_or_missing_setting_is_a_usage_error():
    with pytest.raises(UsageError, match='Did you mean "epochs"'):
        sparkhf.train("bert", input="mail", epoch=1)
    with pytest.raises(UsageError, match='"output" is required'):
        sparkhf.score_table(model="bert", input="mail")


@pytest.mark.examples
def test_mypy_checks_a_users_calls(tmp_path):
    lines = [
        "import sparkhf",
        'summary: sparkhf.ScoreSummary = sparkhf.score_table("a/b", input="t", output="u", key=["id"], top_k=2)',
        'sparkhf.score_table("a/b", input="t", output="u", precision="quick")',
        'sparkhf.train("a/b", input="t", epoch=1)',
        "summary.socred",
    ]
    (tmp_path / "program.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", tmp_path / "program.py"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert re.findall(r"program.py:(\d): error", report) == ["3", "4", "5"], report
