"""Runs the scripts in examples/ in this process, on the tests' Spark session and MLflow store."""

import re
import sys

from tests.helpers.reference import ROOT

SCRIPTS = sorted(path.stem for path in ROOT.glob("examples/*.py"))


def run_example(name, folder, monkeypatch, model=None, tagger=None, embedder=None):
    """Runs a script as if from `folder`, on any models that are given in place of its own. Returns its variables."""
    source = (ROOT / "examples" / f"{name}.py").read_text()
    for constant, folder_of_model in {"MODEL": model, "NER": tagger, "EMBEDDER": embedder, "STUDENT": embedder}.items():
        if folder_of_model is not None:
            source = re.sub(rf'^{constant} = ".*"', f'{constant} = "{folder_of_model}"', source, flags=re.MULTILINE)
    # The session's JVM keeps the working directory that it started in.
    source = source.replace('"./', f'"{folder}/')
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "argv", [name])
    variables = {"__name__": "__main__"}
    exec(compile(source, f"examples/{name}.py", "exec"), variables)
    return variables
