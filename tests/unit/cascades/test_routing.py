"""A cascade's scorer, without Spark: who answers, in what batches, and with what fields."""

import json
import random
import shutil
from collections import Counter
from dataclasses import asdict
from itertools import count, islice

import numpy as np
import pytest

from sparkhf import UsageError
from sparkhf.engine.cascade import scorer as routing
from sparkhf.engine.cascade.record import CascadeRecord
from sparkhf.engine.cascade.scorer import CascadeScorer, join_cells
from sparkhf.tasks.base import MESSAGES
from sparkhf.tasks.classifier import CONFIDENCE_THRESHOLD_ENTRY
from tests.helpers.cascades import assert_as_plain, imitate, make_texts, plain_cascade
from tests.helpers.reference import open_scorer, plain_scores, singles
from tests.helpers.remote import remote_scorer, run
from tests.helpers.scripted_server import completion, scripted
from tests.helpers.tiny import edit_json

TEXTS = make_texts(300)
LABELS = ["LABEL_0", "LABEL_1", "LABEL_2"]


@pytest.fixture(scope="module")
def student(tiny, tmp_path_factory):
    return imitate(tiny.make(), tmp_path_factory.mktemp("routing") / "student")


@pytest.fixture(scope="module")
def threshold(student):
    """Returns a threshold that the student reaches for 70% of the texts, and that none is near."""
    confidences = np.sort([max(scores.values()) for scores in plain_scores(student, singles(TEXTS))])
    return float(confidences[89:91].mean())


def open_student(student, folder, threshold, **settings):
    shutil.copytree(student, folder / "copy")
    edit_json(folder / "copy/config.json", **{CONFIDENCE_THRESHOLD_ENTRY: threshold})
    return open_scorer(folder / "copy", **settings)


def record_batches(scorer):
    """Returns a list that gains the number of sequences in each call of the scorer's model."""
    sizes = []
    start = scorer.runner.start
    scorer.runner.start = lambda model_inputs: sizes.append(len(model_inputs)) or start(model_inputs)
    return sizes


def test_results_are_plain_transformers_whatever_the_neighbours(tiny, student, threshold, tmp_path):
    teacher = open_scorer(tiny.make())
    cascade = CascadeScorer(open_student(student, tmp_path, threshold), lambda: teacher, {}, is_remote=False)
    expected = dict(zip(TEXTS, plain_cascade(tiny.make(), student, threshold, TEXTS), strict=True))
    draw = random.Random(0)
    for first_rows in (1, 7, 4096):
        batches = [draw.choices([*TEXTS, *[None] * 30], k=draw.randint(0, 120)) for _ in range(6)]
        texts = [text for batch in batches for text in batch]
        results = [each for part in cascade.stream(map(singles, batches), Counter(), first_rows) for each in part]
        assert [not result for result in results] == [text is None for text in texts]
        assert_as_plain(filter(None, results), [expected[text] for text in filter(None, texts)])


def test_teacher_gets_only_deferred_rows_and_gathers_them_over_arrow_batches(tiny, student, threshold, tmp_path):
    teacher = open_scorer(tiny.make())
    sizes = record_batches(teacher)
    cascade = CascadeScorer(open_student(student, tmp_path, threshold), lambda: teacher, {}, is_remote=False)
    counts = Counter()
    batches = [singles(TEXTS[start : start + 10]) for start in range(0, 300, 10)]
    assert sum(map(len, cascade.stream(batches, counts, first_rows=4))) == counts["scored"] == 300
    assert sizes == [4, 16, 64, 6]


def test_teacher_is_not_loaded_until_a_row_needs_it(tiny, student, tmp_path):
    loads = []

    def load_teacher():
        loads.append(1)
        return open_scorer(tiny.make())

    cascade = CascadeScorer(open_student(student, tmp_path, 0.0), load_teacher, {"top_k": 1}, is_remote=False)
    results, _ = run(cascade, [*TEXTS, None])
    assert not loads and {len(result.get("scores", ())) for result in results} == {0, 1}
    (unreadable,), _ = run(cascade, [b"\xfe"])
    assert loads == [1] and unreadable == {"error": "The text is not valid UTF-8.", "answered_by": "teacher"}


@pytest.mark.parametrize("is_remote", [False, True])
def test_one_deferred_row_does_not_hold_an_endless_stream_back(tiny, student, tmp_path, monkeypatch, is_remote):
    monkeypatch.setattr(routing, "MAX_WAITING_ROWS", 500)
    monkeypatch.setattr("sparkhf.engine.remote.scorer.MAX_WAITING_ROWS", 500)
    with scripted() as server:
        teacher = remote_scorer(server.url, labels=LABELS) if is_remote else open_scorer(tiny.make())
        cascade = CascadeScorer(open_student(student, tmp_path, 0.0), lambda: teacher, {}, is_remote)
        numbers = count()
        batches = ([("good",)] * 100 if number else [(b"\xfe",)] for number in numbers)
        results = list(islice((each for part in cascade.stream(batches, Counter(), 32) for each in part), 2000))
    assert [result["answered_by"] for result in results] == ["teacher"] + ["student"] * 1999
    assert next(numbers) < 100


def test_student_of_a_model_with_choices_gives_its_fields(student, threshold, tmp_path):
    options = {"choices": LABELS, "template": "{a} or {b}?"}
    with scripted(lambda body: completion("LABEL_1")) as server:
        teacher = remote_scorer(server.url, **options)
        cascade = CascadeScorer(open_student(student, tmp_path, threshold), lambda: teacher, options, is_remote=True)
        rows = [tuple(text.split(" ", 1)) for text in TEXTS]
        results, metrics = run(cascade, rows)
    assert len(server.prompts) == 90 and (metrics.counts["scored"], metrics.counts["input_tokens"]) == (300, 900)
    for result, scores in zip(results, plain_scores(student, singles(TEXTS)), strict=True):
        is_by_student = max(scores.values()) >= threshold
        assert result["answered_by"] == ("student" if is_by_student else "teacher")
        assert result["texts"] == [result["text"]] == [next(iter(scores)) if is_by_student else "LABEL_1"]
        assert result.keys() == {*teacher.task.fields, "truncated", "answered_by"}


def test_student_reads_the_texts_of_a_conversation():
    messages = [
        {"role": "user", "content": "Où?"},
        {"role": "assistant", "content": [{"type": "text", "text": "Here."}]},
    ]
    assert join_cells((MESSAGES + json.dumps(messages).encode(),)) == "Où?\nHere.".encode()
    assert join_cells(("a", bytearray(b"b"))) == b"a\nb"
    assert join_cells(("a", None)) is None


def test_lower_precision_routes_as_fp32_once_its_close_calls_run_again(student, threshold, tmp_path):
    scorer = open_student(student, tmp_path, threshold, precision="bf16")
    expected = [max(scores.values()) >= threshold for scores in plain_scores(student, singles(TEXTS))]

    def route():
        return [result["score"] >= threshold for result in scorer.score(singles(TEXTS))]

    assert route() != expected
    scorer.plan.close_margin = 0.5  # "fast" sets it from the errors that it has measured.
    assert route() == expected


def make_record(**changes):
    teacher = {"teacher": "a/b@0", "teacher_files": "", "needs_server_command": False, "precision": "exact"}
    promise = {"agreement": 0.95, "confidence": 0.95, "per_label": [], "student_share": 0.8, "agreement_bound": 0.951}
    settings = {"model": "a/b", "task": "zero-shot-classification", "max_length": 512}
    return CascadeRecord(**{**teacher, **promise, "settings": settings, "options": {"labels": ["a", "b"]}, **changes})


@pytest.mark.parametrize(
    ("stored", "given", "message"),
    [
        ({}, {"precision": "int8"}, 'proven for the precision "exact", and not for "int8"'),
        ({"precision": "int8"}, {"precision": "fast"}, 'proven for the precision "int8"'),
        ({"options": {"choices": ["a", "b"]}}, {"precision": "fast"}, 'not for "fast"'),
        ({}, {"max_length": 64}, 'its own "max_length"'),
        ({}, {"tokenizer": "c/d"}, 'its own "tokenizer"'),
        ({}, {"endpoint": "http://127.0.0.1:1/v1"}, 'without "endpoint"'),
        ({"needs_server_command": True}, {}, 'Give it as "server"'),
    ],
)
def test_setting_that_would_void_the_promise_is_refused(tmp_path, stored, given, message):
    with pytest.raises(UsageError, match=message):
        make_record(**stored).settings_to_run(tmp_path, given)


def test_settings_that_keep_the_promise_are_taken(tmp_path):
    given = {"model": "models:/m/1", "precision": "fast", "max_length": 512, "device": "cpu"}
    assert make_record().settings_to_run(tmp_path, given) == {
        **given,
        "model": "a/b",
        "task": "zero-shot-classification",
    }
    assert make_record(precision="int8").settings_to_run(tmp_path, {})["precision"] == "int8"
    assert make_record().options_to_run({"top_k": 1}) == {"labels": ["a", "b"], "top_k": 1}
    with pytest.raises(UsageError, match='its own "labels"'):
        make_record().options_to_run({"labels": ["a", "c"]})


def test_record_of_a_newer_release_is_refused(tmp_path):
    (tmp_path / "cascade.json").write_text(json.dumps({**asdict(make_record()), "format": 2}))
    with pytest.raises(UsageError, match="format 2, from a newer sparkhf"):
        CascadeRecord.read(tmp_path)
