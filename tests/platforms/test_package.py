"""sparkhf installed outside the checkout, and its doctor."""

import json
import shutil

from sparkhf import cli
from sparkhf.spark.jobs.doctor import find_problems
from tests.helpers.reference import ROOT
from tests.helpers.spark.commands import BIN, python_without_sparkhf, run, summary
from tests.helpers.tiny import numbered


def test_wheel_and_git_url_install_alike_and_run_on_executors_that_lack_sparkhf(spark, tiny, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "tests"))
    who = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for git in (["init", "-q"], ["add", "."], [*who, "commit", "-qm", "All"]):
        run(["git", *git], source)
    pip = [BIN / "python", "-m", "pip", "--quiet", "--disable-pip-version-check"]
    run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, "."], source, PYTHONPATH="")
    installed = []
    for name, what in {"wheel": next(tmp_path.glob("*.whl")), "git": f"git+file://{source}"}.items():
        python = python_without_sparkhf(tmp_path / name)
        run(
            [python, *pip[1:], "install", "--no-deps", "--ignore-installed", "--no-compile", what],
            tmp_path,
            PYTHONPATH="",
        )
        (package,) = (tmp_path / name).glob("lib/*/site-packages/sparkhf")
        installed.append(
            {file.relative_to(package): file.read_bytes() for file in package.rglob("*") if file.is_file()}
        )
        assert (
            "--output-column" in run([python.with_name("sparkhf"), "infer", "--help"], tmp_path, PYTHONPATH="").stdout
        )
    assert installed[0] == installed[1]

    numbered(spark, 10).write.format("delta").save(str(tmp_path / "in"))
    job = [python.with_name("sparkhf"), "infer", "--model", tiny.make(), "--input", "./in", "--output", "./out"]
    bare = python_without_sparkhf(tmp_path / "bare")
    run([bare, "-c", "import sparkhf"], tmp_path, expect=1, PYTHONPATH="")
    assert summary(run(job, tmp_path, PYSPARK_PYTHON=str(bare), PYTHONPATH=""))["scored"] == 10


def test_doctor_reports_a_healthy_cluster_and_each_fault_with_its_cure(spark, capsys):
    import torch

    cli.main(["doctor"])
    shown = capsys.readouterr()
    report = json.loads(shown.out.splitlines()[-1])
    (executor,) = report["executors"]
    driver = report["driver"]
    assert (report["problems"], report["delta"], report["slots"]) == ([], True, 2)
    assert executor["versions"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    assert "Executor" in shown.err and "horovod 0.28" in shown.err

    versions = {name: own for name, own in executor["versions"].items() if name not in ("pandas", "horovod")}
    sick = {"versions": {**versions, "transformers": "4.2.0"}, "cards": 1, "gpus": [], "tools": ["g++"]}
    cures = [
        "pip install pandas==",
        "pip install transformers==",
        "build-horovod",
        "again",
        "CUDA build",
        "install ninja",
    ]
    found = find_problems({**executor, **sick, "broken": {"torch": "no libcudart"}}, driver)
    assert all(cure in problem for cure, problem in zip(cures, found, strict=True))
