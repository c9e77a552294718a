"""Each further kind of teacher gives a cascade that agrees with that teacher alone as often as it has promised."""

import numpy as np
import pytest

import sparkhf
from tests.helpers.cascades import answer_with_mood, make_moody_texts, make_texts
from tests.helpers.generating import chatter, writer
from tests.helpers.media import make_image, saved
from tests.helpers.reference import plain_scores, singles
from tests.helpers.scripted_server import scripted
from tests.helpers.training import MOODS, base_model

pytestmark = pytest.mark.long

TEXTS = make_texts(150)


@pytest.fixture
def check(spark, mlflow, tiny, rank_in_this_process, tmp_path):
    def check(model, rows, schema, columns, student=None, options=None, **training):
        table = spark.createDataFrame([(number, *row) for number, row in enumerate(rows)], f"id long, {schema}")
        training = {"rows": 700, "epochs": 3, "learning_rate": 3e-3, "workers": 1, "agreement": 0.9, **training}
        options = options or {}
        student = student or base_model(tiny)
        run = sparkhf.distill(
            model, input=table, column=columns, student=student, work_dir=tmp_path, **training, **options
        )
        assert any("The student was trained on the inputs of" in warning for warning in run.warnings)
        udfs = (sparkhf.predict_udf(model, **options), sparkhf.predict_udf(run.model_uri))
        alone, cascade = (
            [row[0].asDict() for row in table.orderBy("id").select(udf(*columns)).collect()] for udf in udfs
        )
        label = "text" if "choices" in options else "label"
        assert np.mean([one[label] == other[label] for one, other in zip(alone, cascade, strict=True)]) >= 0.9
        assert np.mean([each["answered_by"] == "student" for each in cascade]) == pytest.approx(
            run.student_share, abs=0.08
        )
        assert cascade[0].keys() - alone[0].keys() == {"answered_by"}
        return run, cascade

    return check


def test_pair_classifier_with_top_k(check, tiny):
    rows = [text.split(" ", 2)[1:] for text in TEXTS]
    _, results = check(tiny.make(), rows, "a string, b string", ["a", "b"], options={"top_k": 2})
    assert {len(result["scores"]) for result in results} == {2}


def test_two_labels_with_a_threshold_and_a_template(check, tiny):
    teacher = tiny.make(num_labels=2)
    threshold = float(np.median([scores["LABEL_1"] for scores in plain_scores(teacher, singles(TEXTS))]))
    rows = [text.split(" ", 1) for text in TEXTS]
    options = {"threshold": threshold, "template": "{a} {b}"}
    run, _ = check(teacher, rows, "a string, b string", ["a", "b"], options=options, epochs=40)
    assert abs(threshold - 0.5) > 0.1 and run.student_agreement > 0.75


def test_zero_shot_by_entailment_as_a_pipeline_object(check, tiny):
    from transformers import pipeline

    label2id = {"contradiction": 0, "neutral": 1, "entailment": 2}
    model = tiny.make(id2label=dict(enumerate(label2id)), label2id=label2id)
    teacher = pipeline("zero-shot-classification", str(model), device="cpu")
    check(teacher, singles(TEXTS), "text string", ["text"], options={"labels": MOODS})


def test_language_model_with_labels(check, tiny):
    check(writer(tiny, "t5"), singles(TEXTS), "text string", ["text"], options={"labels": MOODS, "max_length": 200})


def test_chat_model_with_choices_on_conversations(check, tiny, tmp_path):
    rows = [([("user", text[:20]), ("assistant", "a"), ("user", text[20:40])],) for text in TEXTS]
    schema = "messages array<struct<role:string,content:string>>"
    check(chatter(tiny, tmp_path / "chat"), rows, schema, ["messages"], options={"choices": MOODS})


def test_zero_shot_at_an_endpoint_without_probabilities(check):
    with scripted(answer_with_mood) as server:
        options = {"endpoint": server.url, "labels": MOODS}
        check("large", singles(make_moody_texts(150)), "text string", ["text"], options=options)


def test_image_classifier(check, tiny):
    rows = [(saved(make_image(seed)),) for seed in range(150)]
    teacher = tiny.make("vit", "AutoModelForImageClassification")
    check(teacher, rows, "image binary", ["image"], student=tiny.make("resnet", "AutoModelForImageClassification"))


@pytest.mark.parametrize("training", [{"launcher": "horovod"}, {"launcher": "torch", "deepspeed": "zero2"}], ids=str)
def test_student_trains_on_two_ranks(check, tiny, training):
    check(tiny.make(), singles(TEXTS), "text string", ["text"], workers=2, **training)
