"""Fine-tuning and evaluation for entities, answers and images."""

import random

import pandas as pd
import pytest
from seqeval import metrics as seqeval

import sparkhf
from sparkhf.errors import UsageError
from sparkhf.settings.training import LabelSettings
from sparkhf.spark.io.tables import Input
from sparkhf.spark.labels.labelled import open_labelled, select_labelled, with_task_defaults
from sparkhf.tasks import task_named
from tests.helpers.entities import PLAIN, SPANS, WORD_TAGS, encoder, tagged
from tests.helpers.spark.tables import save
from tests.helpers.text_tasks import tagger

QUICK = {"learning_rate": 5e-3, "dropout": 0, "precision": "fp32"}


def labels_of(spark, task, row, schema, **settings):
    source = Input(spark.createDataFrame([row], schema).coalesce(1), "the table")
    kind = task_named(task)
    job = with_task_defaults(LabelSettings(**settings), source, kind, {})
    with open_labelled(select_labelled(source, job, kind), job, kind, source.name) as labelled:
        return labelled.rows.first().asDict(recursive=True)["label"]


WORDS = ["😀", "São", "Paulo"]


@pytest.mark.parametrize(
    ("row", "schema", "settings"),
    [
        ((WORDS, ["O", "B-city", "I-city"]), WORD_TAGS, {}),
        ((WORDS, ["o", " b_city", "L-city"]), WORD_TAGS, {}),
        ((WORDS, [0, 1, 1]), "tokens array<string>, ner_tags array<int>", {"label_names": ["O", "city"]}),
        (("😀 São Paulo", [("city", 2, 11)]), "text string, label array<struct<Type:string,Start:long,End:long>>", {}),
    ],
)
def test_entities_are_read_alike_in_every_form(spark, row, schema, settings):
    assert labels_of(spark, "ner", row, schema, **settings)["spans"] == [{"start": 2, "end": 11, "label": "city"}]


@pytest.mark.parametrize(
    ("row", "schema", "message"),
    [
        ((WORDS, ["O"]), WORD_TAGS, "has 1 for 3 words"),
        ((WORDS, ["O", None, "O"]), WORD_TAGS, "blank tag"),
        ((WORDS, [0, 1, 1]), "tokens array<string>, tags array<int>", '"label_names"'),
        (("a b", ["O", "O"]), "text string, tags array<string>", "must be an array of those words"),
        (("a b", [(2, 4, "x")]), f"text string, entities {SPANS}", "from 2 to 4, which does not lie in its text of 3"),
        (("a b", [(2, 3, "x"), (0, 3, "y")]), f"text string, entities {SPANS}", "overlaps"),
        (("a b", "x"), "text string, label string", "Entities are an array"),
    ],
)
def test_entities_that_cannot_be_right_are_refused(spark, row, schema, message):
    with pytest.raises(UsageError, match=message):
        labels_of(spark, "ner", row, schema)


@pytest.mark.parametrize(
    ("value", "kind", "expected"),
    [
        ((["b", "c"], [2, 4]), "struct<text:array<string>,answer_start:array<int>>", [("b", 2), ("c", 4)]),
        (([], []), "struct<text:array<string>,answer_start:array<int>>", []),
        ([("b", 2)], "array<struct<text:string,answer_start:long>>", [("b", 2)]),
        (("b", 2), "struct<answer:string,start:int>", [("b", 2)]),
        (" b ", "string", [("b", None)]),
        ("", "string", []),
    ],
)
def test_answers_are_read_alike_in_every_form(spark, value, kind, expected):
    row = ("?", "a b c", value)
    schema = f"question string, context string, answers {kind}"
    assert [(one["text"], one["start"]) for one in labels_of(spark, "question-answering", row, schema)] == expected


def test_evaluate_gives_seqevals_f1_for_the_tags_that_the_udf_gives(spark, tiny):
    kinds = {"work": "LOC", "person": "per"}
    rows = [(words, [tag[:2] + kinds.get(tag[2:], "") for tag in tags]) for words, tags in tagged(150)]
    table = spark.createDataFrame(rows, WORD_TAGS).coalesce(1)
    found = []
    for (words, _), (result,) in zip(
        rows, table.select(sparkhf.predict_udf(tagger(tiny))("tokens")).collect(), strict=True
    ):
        starts = [len(" ".join([*words[:at], ""])) for at in range(len(words))]
        tags = ["O"] * len(words)
        for entity in result.entities:
            for number, at in enumerate(at for at, start in enumerate(starts) if entity.start <= start < entity.end):
                tags[at] = f"{'I' if number else 'B'}-{entity.label}"
        found.append(tags)
    expected = seqeval.f1_score([[tag.upper() for tag in tags] for _, tags in rows], found)
    assert sparkhf.evaluate(tagger(tiny), input=table).metrics["f1"] == pytest.approx(expected) and expected > 0


@pytest.mark.usefixtures("rank_in_this_process")
def test_answers_are_learned_across_windows_and_so_is_having_none(spark, tiny, mlflow, tmp_path):
    draw = random.Random(0)
    rows = [("it ?", "the", "absent")]
    for number in range(500):
        words = draw.choices(PLAIN, k=draw.choice([5, 12, 70]))
        answer = "great film" * (number % 5 > 0)
        words.insert(draw.randint(0, len(words)), answer)
        rows.append(("it ?", " ".join(words), answer))
    table = save(spark.createDataFrame(rows, "question string, context string, answer string"), tmp_path / "in")
    run = sparkhf.train(encoder(tiny), task="question-answering", input=table, workers=1, **QUICK)
    assert run.metrics == {"exact_match": pytest.approx(1, abs=0.05), "f1": pytest.approx(1, abs=0.05)}
    assert (run.errors, run.rows + run.validation_rows) == (1, 500)
    asked = pd.DataFrame({"question": "it ?", "context": ["the " * 200 + "great film and", "it is not"]})
    assert mlflow.pyfunc.load_model(run.model_uri).predict(asked)["answer"].tolist() == ["great film", ""]
