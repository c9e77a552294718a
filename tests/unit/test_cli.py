"""The command line: its flags, config files, messages and imports."""

import shlex
import subprocess
import sys

import pytest

from sparkhf import UsageError, cli
from sparkhf.settings.base import parse_settings
from sparkhf.settings.scoring import InferSettings
from sparkhf.settings.training import LoopSettings
from sparkhf.spark.jobs.infer.predictions import parse_requests
from sparkhf.tasks import task_named
from sparkhf.tasks.objectives.classification import OBJECTIVES
from sparkhf.tasks.options import check_options, split_settings
from sparkhf.training import deepspeed_config
from tests.helpers.reference import ROOT

REQUIRED = ["--model", "m", "--input", "i", "--output", "o"]


def parse(*arguments):
    """Returns the settings and the task options of `sparkhf infer` with these arguments."""
    return split_settings(InferSettings, cli._parse(["infer", *map(str, arguments)])[1])


@pytest.mark.parametrize("job", cli.JOBS)
def test_job_has_a_script_and_a_valid_example_in_its_help(capsys, job):
    with pytest.raises(SystemExit, match="0"):
        cli.main([job, "--help"])
    shown = capsys.readouterr().out
    assert (ROOT / "jobs" / f"{job}.py").exists()
    parsed, settings = cli._parse(shlex.split(shown.splitlines()[1].removeprefix("  as in: sparkhf")))
    checked, _ = split_settings(parsed.settings, settings, parsed.task_options)
    assert isinstance(checked, cli.JOBS[job].settings)


def test_with_no_job_the_jobs_are_named(capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main([])
    assert "Name a job: infer, prepare, train" in capsys.readouterr().err


@pytest.mark.parametrize("task", ["cola", "mnli", "mnli-mm", "mrpc", "qnli", "qqp", "rte", "sst2", "stsb", "wnli"])
def test_glue_file_serves_every_job_with_its_columns_and_metric(task):
    jobs = {}
    for name in ("prepare", "train", "evaluate"):
        job, settings = cli._parse([name, "--config", str(ROOT / f"conf/glue/{task}.yaml")])
        jobs[name] = parse_settings(job.settings, settings)
    train = jobs["train"]
    evaluate = jobs["evaluate"]
    assert train.input == f"{jobs['prepare'].output}/train"
    assert (evaluate.input, evaluate.column, evaluate.metric) == (train.validation, train.column, train.metric)
    assert evaluate.model == f"models:/{train.register_as}@{train.promote}"
    assert len(train.column) == (1 if task in ("cola", "sst2") else 2)
    problem = train.problem or "classification"
    OBJECTIVES[problem](train.label_names).check_metric(train.metric, problem, train.label_names)


def test_setting_above_the_sections_does_not_start_to_reach_a_job_that_ignored_it(tmp_path, caplog):
    (tmp_path / "jobs.yaml").write_text("threshold: 0.3\nlabels: [a, b]\ntrain: {epochs: 1}\nevaluate: {label: y}\n")
    settings = {job: cli._parse([job, "--config", str(tmp_path / "jobs.yaml")])[1] for job in ("train", "evaluate")}
    assert settings == {"train": {"epochs": "1"}, "evaluate": {"threshold": "0.3", "label": "y"}}
    assert '"labels" stands above the sections, where it is not for evaluate' in caplog.messages[-1]


def test_sections_do_not_hide_a_misspelt_setting(tmp_path, capsys):
    (tmp_path / "job.yaml").write_text("colum: a\ntrain:\n  model: m\n  input: i\n  subset: s")
    with pytest.raises(SystemExit, match="2"):
        cli.main(["train", "--config", str(tmp_path / "job.yaml")])
    assert capsys.readouterr().err.count("There is no setting") == 2


def test_switches_and_lists():
    settings, options = parse(*REQUIRED, "--overwrite", "--normalize", "false", "--column", "a", "b", "--key", "k")
    assert (settings.overwrite, settings.column, settings.key) == (True, ["a", "b"], ["k"])
    assert options == {"normalize": "false"}


def test_task_options_take_lists_and_mappings(tmp_path):
    (tmp_path / "job.yaml").write_text("generation:\n  num_beams: 2\n  do_sample: false\n")
    for source in (["--config", tmp_path / "job.yaml"], ["--generation", "{num_beams: 2, do_sample: false}"]):
        options = check_options(task_named("automatic-speech-recognition"), parse(*REQUIRED, *source)[1])
        assert options == {"generation": {"num_beams": 2, "do_sample": False}}
    assert parse(*REQUIRED, "--labels", "good news", "007")[1] == {"labels": ["good news", "007"]}


def test_deepspeed_mapping_keeps_its_switches_and_numbers(tmp_path):
    zero = "zero_optimization: {stage: 3, reduce_bucket_size: 5e8}"
    mapping = "{fp16: {enabled: false}, optimizer: {params: {lr: 2e-5}}, " + zero + "}"
    (tmp_path / "job.yaml").write_text(f"train:\n  deepspeed: {mapping}\n")
    for source in (["--config", str(tmp_path / "job.yaml")], ["--deepspeed", mapping]):
        config = deepspeed_config.read_config(cli._parse(["train", *source])[1]["deepspeed"])
        assert config["zero_optimization"] == {"stage": 3, "reduce_bucket_size": 5e8}
        loop = deepspeed_config.merge_into_settings(config, LoopSettings(), workers=1)
        assert (loop.precision, loop.learning_rate) == (LoopSettings().precision, 2e-5)
    with pytest.raises(UsageError, match='the text "false" for "enabled"'):
        deepspeed_config.read_config({"fp16": {"enabled": "false"}})


def test_tools_and_quoted_values_keep_their_types(tmp_path):
    tools = "[{name: rate, parameters: {enum: ['1', 'no', 2, 2024-01-31]}}]"
    (tmp_path / "job.yaml").write_text(f"tools: {tools}\nchat-template-kwargs: {{enable_thinking: false}}\n")
    for source in (
        ["--config", tmp_path / "job.yaml"],
        ["--tools", tools, "--chat-template-kwargs", "{enable_thinking: no}"],
    ):
        assert check_options(task_named("text-generation"), parse(*REQUIRED, *source)[1]) == {
            "tools": [{"name": "rate", "parameters": {"enum": ["1", "no", 2, "2024-01-31"]}}],
            "chat_template_kwargs": {"enable_thinking": False},
        }


@pytest.mark.parametrize("file", sorted(ROOT.glob("conf/tasks/*.yaml")), ids=lambda path: path.name)
def test_task_file_serves_every_job(file):
    for name in ("prepare", "train", "evaluate"):
        job, settings = cli._parse([name, "--config", str(file), *(["--input", "files"] * (name == "prepare"))])
        assert file.stem in parse_settings(job.settings, settings).model_dump_json()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_values_stay_as_written(tmp_path, encoding):
    lines = ["revision: 0123456", "column: [no, 2024]", "overwrite: Yes", "max_length: 064", "task:", "prefix: 'é: '"]
    (tmp_path / "job.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    settings, options = parse(*REQUIRED, "--config", tmp_path / "job.yaml")
    assert (settings.revision, settings.column, settings.overwrite) == ("0123456", ["no", "2024"], True)
    assert (settings.max_length, settings.task, options) == (64, None, {"prefix": "é: "})


@pytest.mark.parametrize("example", sorted(ROOT.glob("conf/*.yaml")), ids=lambda path: path.name)
def test_example_configs_are_valid(example):
    _, given = cli._parse(["infer", "--config", str(example), "--input", "i", "--output", "o"])
    assert {"/" in request.settings.model for request in parse_requests(given)[1]} == {True}


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        (["--colum", "text", *REQUIRED], None, 'There is no flag --colum. Did you mean "--column"?'),
        (["--max-new-tokens", "5", *REQUIRED], None, 'It goes in "generation"'),
        (["--tokn=hf_secret", *REQUIRED], None, 'Did you mean "--token"?'),
        (["--master", "local", *REQUIRED], None, "Spark's own go before"),
        ([*REQUIRED, "hf_secret"], None, "belongs to no flag"),
        (["--model"], None, "expected one argument"),
        (["--model", "m"], None, '"input" is required. The setting "output" is required.'),
        (REQUIRED[2:], None, '"model" is required'),
        (["--max-length", "many", *REQUIRED], None, "\"max_length\" cannot be 'many'"),
        (["--config", "absent.yaml"], None, "absent.yaml cannot be read"),
        (REQUIRED, "presicion: fast", 'Did you mean "precision"?'),
        (REQUIRED, "- a list", "one setting a line"),
        (REQUIRED, "model: m\ntoken: hf_secret: x", "not valid YAML: line 2"),
    ],
)
def test_mistake_gets_one_line_and_exit_code_2(tmp_path, capsys, arguments, config, message):
    if config:
        (tmp_path / "job.yaml").write_text(config)
        arguments = [*arguments, "--config", str(tmp_path / "job.yaml")]
    with pytest.raises(SystemExit, match="2"):
        cli.main(["infer", *arguments])
    shown = capsys.readouterr()
    assert (shown.out, shown.err.count("\n")) == ("", 1)
    assert message in shown.err
    assert "hf_secret" not in shown.err


def test_importing_sparkhf_loads_neither_torch_nor_spark():
    code = "import sys, sparkhf, sparkhf.cli; print(sorted({'torch', 'pyspark', 'transformers'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_engine_runs_where_there_is_no_pyspark(tiny):
    code = f"""
import sys
sys.modules["pyspark"] = None
import sparkhf
from tests.helpers.reference import open_scorer
print(open_scorer({str(tiny.make())!r}).score([("good",)])[0]["label"])
try:
    sparkhf.predict_udf
except sparkhf.UsageError as error:
    print(error)
"""
    label, message = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT).splitlines()
    assert label.startswith("LABEL_")
    assert ".[spark]" in message


def test_version_is_the_packages_and_promote_keeps_its_own_flag(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert f"version = {capsys.readouterr().out}" in (ROOT / "setup.cfg").read_text()
    assert cli._parse(["promote", "--model", "a", "--version", "2"])[1] == {"model": "a", "version": "2"}
