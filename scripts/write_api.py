"""Writes the public functions' parameters and the docs' tables of settings from the pydantic fields: `make api`.

tests/unit/test_api.py fails if one of them differs from its fields.
"""

import ast
import json
import re
import subprocess
import sys
import textwrap
import typing
from collections.abc import Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple

from pydantic import SecretStr
from pydantic.fields import FieldInfo

from sparkhf.cli import JOBS
from sparkhf.settings.base import fields_of
from sparkhf.settings.documents import ChunkUdfSettings
from sparkhf.settings.remote import UdfSettings
from sparkhf.tasks.options import TASK_OPTIONS

ROOT = Path(__file__).parents[1]
SETTINGS_PAGE = ROOT / "docs/reference/settings.md"
LINE_LENGTH = 120
Fields = Mapping[str, FieldInfo]

# The settings whose fields take any value, or convert one, with the types that a caller can give.
TYPES_BY_NAME = {
    "model": "ModelLike",
    "tokenizer": "Any",
    "input": "TableLike",
    "output": "PathLike",
    "run_log": "PathLike",
    "index": "PathLike",
    "rows_output": "PathLike",
    "candidate": "ModelLike",
    "student": "PathLike",
    "calibration": "TableLike",
    "teacher_labels": "PathLike",
    "positive_label": "str | int",
    "rerank": "ModelLike",
    "predictions": "Arguments",
    "validation": "TableLike",
    "work_dir": "PathLike",
    "deepspeed": "PathLike | Mapping[str, Any]",
    "class_weights": "Mapping[Any, float] | str",
    "schema": "SchemaLike",
    "tools": "Tools",
    "labels": "Labels",
}


class Declaration(NamedTuple):
    """A public function or constructor. `leading` is the text of a constructor's own parameters."""

    file: str
    name: str
    fields: Fields
    positional: tuple[str, ...] = ("model",)
    leading: str = ""


def job_fields(job: str) -> Fields:
    return {**fields_of(JOBS[job].settings), **JOBS[job].task_options}


def without(fields: Fields, *names: str) -> Fields:
    return {name: field for name, field in fields.items() if name not in names}


UDF_FIELDS = {**fields_of(UdfSettings), **TASK_OPTIONS}
STAGE_PARAMETERS = 'self, model: PathLike | None = None, *, inputCols: Names = "text", {}outputCol: str = "prediction",'
DECLARATIONS = [
    Declaration("api/predict_udf.py", "predict_udf", UDF_FIELDS, positional=("model", "task")),
    Declaration("api/chunk_udf.py", "chunk_udf", {**fields_of(ChunkUdfSettings), **TASK_OPTIONS}),
    Declaration("api/score_table.py", "score_table", job_fields("infer")),
    Declaration("api/history.py", "history", job_fields("history"), positional=("output",)),
    Declaration("api/prepare.py", "prepare", job_fields("prepare"), positional=("input",)),
    Declaration("api/compare.py", "compare", job_fields("compare"), positional=("model", "candidate")),
    *(
        Declaration(f"api/{job}.py", job, job_fields(job))
        for job in ("train", "tune", "distill", "evaluate", "promote", "retrieve")
    ),
    Declaration(
        "ml.py", "Transformer", without(UDF_FIELDS, "model", "token", "api_key"), (), STAGE_PARAMETERS.format("")
    ),
    Declaration(
        "ml.py",
        "Estimator",
        without(job_fields("train"), "model", "token", "input", "column", "label"),
        (),
        STAGE_PARAMETERS.format('labelCol: str = "label", '),
    ),
]


def type_text(annotation: Any) -> str:
    """Returns a field's annotation as source code, in the types of sparkhf/spark/api/declaring.py."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is typing.Annotated:
        return type_text(arguments[0])
    if origin in (typing.Union, UnionType):
        return " | ".join(type_text(argument) for argument in arguments if argument is not NoneType)
    if origin is Literal:
        return f"Literal{json.dumps(arguments)}"
    return {list: "Names", dict: "Arguments", SecretStr: "str"}.get(origin or annotation) or annotation.__name__


def parameter_text(name: str, field: FieldInfo) -> str:
    is_registered_name = name == "model" and field.annotation is str  # `promote` takes no other kind of model.
    annotation = (
        TYPES_BY_NAME[name] if name in TYPES_BY_NAME and not is_registered_name else type_text(field.annotation)
    )
    if name == "threshold" and field.annotation is Any:  # In training, it may also be a goal.
        annotation = "float | str | Mapping[str, float]"
    if field.is_required():
        return f"{name}: {annotation},"
    if field.default is None:
        return f"{name}: {annotation if annotation == 'Any' else f'{annotation} | None'} = None,"
    default = tuple(field.default) if isinstance(field.default, list) else field.default
    return f"{name}: {annotation} = {default!r},"


def sentence(field: FieldInfo) -> str:
    """Returns a field's description, which is written for `--help`, as a sentence."""
    text = (field.description or "").removesuffix(".")
    is_a_name = re.match(r"\S*[A-Z\d_\"]", text)
    return f"{text if is_a_name else text[0].upper() + text[1:]}."


def find_function(tree: ast.Module, name: str) -> ast.FunctionDef:
    """Returns the function of that name, or the constructor of the class of that name."""
    (node,) = (node for node in tree.body if getattr(node, "name", None) == name)
    if isinstance(node, ast.ClassDef):
        (node,) = (method for method in node.body if getattr(method, "name", None) == "__init__")
    assert isinstance(node, ast.FunctionDef)
    return node


def write_declaration(declaration: Declaration) -> Path:
    """Replaces a declaration's parameters, and the descriptions at the end of its "Args" section."""
    path = ROOT / "sparkhf/spark" / declaration.file
    source = path.read_text()
    function = find_function(ast.parse(source), declaration.name)
    old = ast.get_source_segment(source, function) or ""
    order = [*declaration.positional, *without(declaration.fields, *declaration.positional)]
    parameters = [parameter_text(name, declaration.fields[name]) for name in order]
    if len(parameters) > len(declaration.positional):
        parameters.insert(len(declaration.positional), declaration.leading or "*,")

    indent = " " * (function.col_offset + 8)
    by_hand = re.findall(rf"^{indent}(?:model|\w+Cols?): .*\n", old, re.MULTILINE) if declaration.leading else []
    descriptions = [
        textwrap.fill(
            f"{name}: {sentence(declaration.fields[name])}",
            LINE_LENGTH,
            initial_indent=indent,
            subsequent_indent=indent + "    ",
            break_on_hyphens=False,
        )
        + "\n"
        for name in order
    ]
    new = re.sub(r"\(.*?\) -> ", lambda _: f"({' '.join(parameters)}) -> ", old, count=1, flags=re.DOTALL)
    new = re.sub(r"(?<=Args:\n)(.+\n)*", lambda _: "".join(by_hand + descriptions), new, count=1)
    path.write_text(source.replace(old, new))
    return path


def settings_table(fields: Fields) -> str:
    lines = ["| Setting | Default | Meaning |", "| --- | --- | --- |"]
    for name, field in fields.items():
        if field.is_required():
            default = "required"
        else:
            default = "" if field.default in (None, []) else f"`{json.dumps(field.default)}`"
        choices = re.search(r"Literal\[(.*?)\]", type_text(field.annotation) if field.annotation is not Any else "")
        meaning = sentence(field) + (f" One of {choices[1]}.".replace('"', "`") if choices else "")
        lines.append(f"| `{name}` | {default} | {meaning.replace('|', '&#124;')} |")
    return "\n".join(lines) + "\n"


def write_settings_page() -> None:
    """Replaces the table after each line `<!-- settings: NAME -->`."""
    tables = {job: fields_of(JOBS[job].settings) for job in JOBS}
    tables |= {"predict_udf": fields_of(UdfSettings), "chunk_udf": fields_of(ChunkUdfSettings)}
    tables["task options"] = TASK_OPTIONS
    page = re.sub(
        r"(<!-- settings: (.+) -->\n)(\|.*\n)*",
        lambda match: match[1] + settings_table(tables[match[2]]),
        SETTINGS_PAGE.read_text(),
    )
    SETTINGS_PAGE.write_text(page)


if __name__ == "__main__":
    paths = [str(write_declaration(declaration)) for declaration in DECLARATIONS]
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", *paths], check=True)
    write_settings_page()
