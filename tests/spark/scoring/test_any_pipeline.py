"""Pipeline objects that run as they are."""

import json
import sys

import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Pipeline, pipeline

import sparkhf
from sparkhf.errors import UsageError
from tests.helpers.reference import open_scorer, singles
from tests.helpers.spark.commands import run


class Spread(Pipeline):
    """A custom pipeline that gives the logits of a text or a pair, and their standard deviation."""

    def _sanitize_parameters(self, scale=1):
        return {}, {}, {"scale": scale}

    def preprocess(self, texts):
        if texts == "refused":
            raise ValueError(f"{texts} is private")
        return self.tokenizer(*([texts] if isinstance(texts, str) else texts), return_tensors="pt")

    def _forward(self, inputs):
        if inputs["input_ids"].shape[1] == 2:
            raise RuntimeError("the machine is on fire")
        return self.model(**inputs)

    def postprocess(self, output, scale):
        return {"spread": output.logits.std() * scale, "logits": output.logits[0].numpy()}


@pytest.fixture(scope="module")
def spread(tiny):
    model = AutoModelForSequenceClassification.from_pretrained(tiny.make())
    return Spread(model=model, tokenizer=AutoTokenizer.from_pretrained(tiny.make()), device="cpu")


def test_custom_pipeline_gives_json_and_only_a_rows_own_fault_is_its_error(spread):
    scorer = open_scorer(spread, arguments={"scale": 2})
    good, refused, long = scorer.score(singles(["good", "refused", "good " * 99]))
    assert json.loads(good["json"])["spread"] == pytest.approx(2 * float(spread("good")["spread"]))
    assert refused == {"error": "The pipeline's preprocess refused the row with ValueError."}
    assert "more tokens" in long["error"]
    with pytest.raises(RuntimeError, match="on fire"):
        scorer.score([("",)])


def test_custom_pipeline_reaches_workers_with_the_users_schema(spark, spread):
    rows = spark.createDataFrame([("good", "a film"), (None, "a")], "one string, other string")
    udf = sparkhf.predict_udf(spread, schema="spread double, logits array<float>")
    found, null = (row[0] for row in rows.select(udf("one", "other")).collect())
    assert found.logits == pytest.approx(spread(("good", "a film"))["logits"], abs=1e-5)
    assert (list(null.asDict()), set(null)) == (["spread", "logits", "truncated", "error"], {None})


def test_pipeline_of_transformers_that_no_task_stands_for_runs_too(spark, tiny):
    plain = pipeline("fill-mask", str(tiny.make("bert", "AutoModelForMaskedLM")), targets=["good"], device="cpu")
    udf = sparkhf.predict_udf(plain, schema="array<struct<sequence:string,score:float>>")
    rows = spark.createDataFrame([("it was [MASK]",), ("no mask",)], "text string")
    found, failed = (row[0] for row in rows.select(udf("text")).collect())
    assert (found.value[0].sequence, failed.value) == ("it was good", None) and "preprocess" in failed.error


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"schema": "spread doubel"}, "no Spark type"),
        ({"schema": "error string"}, 'cannot have the field "error"'),
        ({"schema": "day date"}, "cannot hold this date"),
        ({"precision": "fast"}, 'no "precision"'),
        ({"task": "text-classification"}, "runs as it is"),
    ],
)
def test_what_does_not_apply_is_refused(spark, spread, settings, message):
    with pytest.raises(UsageError, match=message):
        sparkhf.predict_udf(spread, **settings)


def test_result_that_does_not_fit_the_schema_fails_the_task(spread):
    schema = json.dumps({"type": "struct", "fields": [{"name": "spread", "type": "string"}]})
    with pytest.raises(UsageError, match=r'result.spread is of the type float, and "schema" has string'):
        open_scorer(spread, schema=schema).score([("good",)])


PROGRAM = """
import sys, transformers
from sparkhf.models import resolve_model
from sparkhf.settings.model import ModelChoice
for answer in (1, 2):
    class Own(transformers.TextClassificationPipeline):
        def postprocess(self, output, **how):
            return {"answer": answer, **super().postprocess(output)}
    own = transformers.pipeline("text-classification", sys.argv[1], pipeline_class=Own, device="cpu")
    for _ in sys.argv[2:]:
        own("a call before", truncation=True)
    with resolve_model(ModelChoice(model=own)) as resolved:
        print(resolved.fingerprint)
"""


def test_fingerprint_holds_between_programs_and_changes_with_the_code(tiny, tmp_path):
    first, second = (
        run([sys.executable, "-c", PROGRAM, str(tiny.make()), *more], tmp_path, PYTHONHASHSEED=seed).stdout.split()
        for seed, more in (("1", []), ("2", ["call"]))
    )
    assert first == second and len(set(first)) == 2
