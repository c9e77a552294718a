"""Two models on one sample, held against the plain pipeline and sentence-transformers."""

import json
from collections import Counter

import numpy as np
import pytest
from pyspark.sql import functions as sql
from scipy import stats
from sentence_transformers import CrossEncoder, SentenceTransformer

import sparkhf
from sparkhf import UsageError, cli
from sparkhf.spark.jobs.compare.sample import draw_sample
from tests.helpers.pairs import graded, pairs, reranking_reference, retrieval_reference
from tests.helpers.reference import plain_scores, singles
from tests.helpers.saved.sentence import sentence_model
from tests.helpers.scripted_server import completion, prompt_of, refusal, scripted
from tests.helpers.spark.tables import read, save

OLD = {"num_labels": 2, "id2label": {0: "escalate", 1: "normal"}}
NEW = {"num_labels": 2, "id2label": {0: "NORMAL", 1: "ESCALATE"}}


def test_two_classifiers_with_labels(tiny, tickets, ticket_table):
    old, new = tiny.make(**OLD), tiny.make("distilbert", **NEW)
    report = sparkhf.compare(old, new, input=ticket_table, label="label", metric="accuracy")
    _, _, texts, true = map(np.array, zip(*tickets, strict=True))
    old_scores, new_scores = (plain_scores(model, singles(texts.tolist())) for model in (old, new))
    old_labels, new_labels = (np.array([next(iter(row)) for row in scores]) for scores in (old_scores, new_scores))
    agrees = old_labels == np.char.lower(new_labels)
    assert 0 < agrees.sum() < 400
    assert (report.rows, report.agreement) == (400, agrees.mean())
    assert report.interval == pytest.approx(tuple(stats.binomtest(agrees.sum(), 400).proportion_ci(method="wilson")))
    moves = {(before, after): count for before, row in report.transitions.items() for after, count in row.items()}
    assert moves == Counter(zip(old_labels, new_labels, strict=True))

    gaps = np.array([abs(a["normal"] - b["NORMAL"]) for a, b in zip(old_scores, new_scores, strict=True)])
    differences = report.differences.collect()
    assert {row.id for row in differences} == set(np.flatnonzero(~agrees))
    assert [row.distance for row in differences] == pytest.approx(sorted(gaps[~agrees], reverse=True), abs=1e-4)

    old_right, new_right = old_labels == true, np.char.lower(new_labels) == true
    assert report.metrics["candidate"]["accuracy"] == new_right.mean()
    assert report.difference == pytest.approx(new_right.mean() - old_right.mean())
    mcnemar = stats.binomtest((new_right & ~old_right).sum(), (new_right != old_right).sum()).pvalue
    assert (report.p_value, report.is_significant) == (pytest.approx(mcnemar, abs=0.025), mcnemar < 0.05)
    assert report.precisions == {"model": "fp32", "candidate": "fp32"}
    speeds = report.rows_per_second
    assert report.speedup == pytest.approx(speeds["candidate"] / speeds["model"], abs=0.01)


def test_sample_is_uniform_over_rows_and_decided_by_the_seed_alone(spark):
    table = spark.range(3000).selectExpr("id", "if(id % 2 = 0, 'common', string(id)) AS text")

    def ids(rows, seed):
        return sorted(row._row.id for row in draw_sample(rows, [sql.col("text")], 300, seed).collect())

    drawn = ids(table, 1)
    assert len(set(drawn)) == 300 and 120 < sum(number % 2 for number in drawn) < 180
    assert ids(table.repartition(3), 1) == drawn != ids(table, 2)


def test_two_prompts_at_an_endpoint_from_the_command_line_pay_for_each_row_once(spark, tmp_path, capsys):
    rows = spark.range(100).selectExpr("id", "concat('ticket ', id) AS text", "if(id % 2 = 0, 'yes', 'no') AS gold")
    save(rows, tmp_path / "tickets")

    def answer(body):
        *prompt, number = prompt_of(body).split()
        is_careful = prompt[0] == "Careful!"
        return completion(json.dumps({"answer": "no" if is_careful and int(number) % 2 else "yes"}))

    with scripted(answer) as server:
        (tmp_path / "job.yaml").write_text(
            f"model: m\nendpoint: {server.url}\nchoices: [yes, no]\ncompare:\n  rows: 40\n  label: gold\n"
            "  candidate_settings: {template: 'Careful! {text}'}\n"
        )
        tables = ["--input", str(tmp_path / "tickets"), "--rows-output", str(tmp_path / "differences")]
        cli.main(["compare", "--config", str(tmp_path / "job.yaml"), *tables])
    report = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert len(server.prompts) == len(set(server.prompts)) == 80
    changed = read(spark, tmp_path / "differences")
    # These columns are a stored format.
    assert changed.columns == ["id", "text", "gold", "model_result", "candidate_result", "distance"]
    odd = sum(int(prompt.split()[-1]) % 2 for prompt in server.prompts) // 2
    assert (changed.where("id % 2 = 1").count(), changed.count()) == (odd, odd)
    assert report["transitions"] == {"yes": {"yes": 40 - odd, "no": odd}}
    assert (report["metric"], report["positive_label"], report["difference"], report["is_significant"]) == (
        "f1",
        "no",
        1,
        True,
    )


@pytest.mark.long
def test_embedders_of_two_widths_are_compared_by_their_neighbours(spark, tiny, tickets, ticket_table, tmp_path):
    model = sentence_model(tiny, tmp_path / "embedder")
    report = sparkhf.compare(model, input=ticket_table.where("id < 80"), candidate_settings={"dimensions": 8})
    texts = sorted({text for _, _, text, _ in tickets[:80]})
    vectors = SentenceTransformer(str(model), device="cpu").encode(texts)

    def neighbours(vectors):
        unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        return map(set, np.argsort(-unit @ unit.T)[:, 1:11])

    overlaps = [
        len(wide & narrow) / 10 for wide, narrow in zip(neighbours(vectors), neighbours(vectors[:, :8]), strict=True)
    ]
    assert (report.agreement_of, report.agreement) == ("neighbours", pytest.approx(np.mean(overlaps)))
    assert report.interval[0] < report.agreement < report.interval[1] < 1
    assert report.differences.first().distance == pytest.approx(1 - min(overlaps))


@pytest.mark.long
def test_embedders_on_pairs_and_rerankers_on_grades(spark, tiny, tmp_path):
    folders = [sentence_model(tiny, tmp_path / mode, pooling=mode) for mode in ("mean", "max")]
    report = sparkhf.compare(*folders, input=spark.createDataFrame(pairs(60), ["q", "p"]), column=["q", "p"])
    old, new = (retrieval_reference(SentenceTransformer(str(folder), device="cpu"), pairs(60)) for folder in folders)
    assert report.metrics == {"model": pytest.approx(old), "candidate": pytest.approx(new)}
    assert report.difference == pytest.approx(new["ndcg_at_10"] - old["ndcg_at_10"])

    folders = [tiny.make(architecture, num_labels=1) for architecture in ("bert", "roberta")]
    rows = graded(30)
    table = spark.createDataFrame(rows, ["query", "text", "grade"])
    report = sparkhf.compare(*folders, task="text-ranking", input=table, label="grade", metric="mrr")
    rerankers = [CrossEncoder(str(folder), device="cpu") for folder in folders]
    correlation = stats.spearmanr(*(reranker.predict([row[:2] for row in rows]) for reranker in rerankers))[0]
    assert (report.agreement_of, report.agreement) == ("scores", pytest.approx(correlation, abs=1e-3))
    old, new = (reranking_reference(reranker, rows)["mrr"] for reranker in rerankers)
    assert report.difference == pytest.approx(new - old)


@pytest.mark.long
def test_embedders_at_an_endpoint_pay_for_each_text_of_their_triplets_once(spark):
    def answer(body):
        vectors = [np.random.default_rng(list(text.encode())).normal(size=8).tolist() for text in body["input"]]
        return 200, {"data": [{"index": index, "embedding": vector} for index, vector in enumerate(vectors)]}

    triplets = [(f"query {number}", f"text {number}", f"text {number + 3}") for number in range(8)]
    table = spark.createDataFrame(triplets, ["query", "positive", "negative"])
    with scripted(answer) as server:
        report = sparkhf.compare(
            "a", "b", endpoint=server.url, task="feature-extraction", input=table, column=table.columns
        )
    paid = Counter((body["model"], text) for body in server.bodies for text in body["input"])
    assert paid == {(model, text): 1 for model in "ab" for triplet in triplets for text in triplet}
    assert (report.agreement, report.difference) == (1, 0)


@pytest.mark.long
def test_fast_agrees_at_a_threshold_and_rows_that_fail_are_shown(spark, tiny, ticket_table):
    settings = {"threshold": 0.3, "positive_label": "escalate", "candidate_settings": {"precision": "fast"}}
    report = sparkhf.compare(tiny.make(**OLD), input=ticket_table, rows=100, top_k=1, **settings)
    assert report.warnings == ['The scores of all labels are compared, so "top_k" has no effect.']
    assert (report.agreement, report.rows, report.differences.count(), report.metrics) == (1, 100, 0, {})

    def answer(body):
        return (
            refusal(400)
            if (body["model"], prompt_of(body)) == ("b", "3")
            else completion(prompt_of(body)[:1] + body["model"] * (prompt_of(body) == "4"))
        )

    with scripted(answer) as server:
        report = sparkhf.compare("a", "b", endpoint=server.url, input=spark.range(6).selectExpr("string(id) AS text"))
    assert (report.agreement, report.errors) == (4 / 5, {"model": 0, "candidate": 1})
    assert [(row.text, row.distance) for row in report.differences.collect()] == [("4", 1), ("3", None)]
    assert "The candidate could not score 1 row(s)" in report.warnings[0]


def test_mistakes(tiny, ticket_table):
    mistakes = {
        "nothing to compare": {},
        'In "candidate_settings": There is no setting "precison". Did you mean': {
            "candidate_settings": {"precison": "fast"}
        },
        "different kinds of result": {"candidate": tiny.make("bert", "AutoModel")},
        '"metric" applies only with "label"': {"candidate": tiny.make(**NEW), "metric": "f1"},
        "less than or equal to 100000": {"candidate": tiny.make(**NEW), "rows": 10**6},
    }
    for message, settings in mistakes.items():
        with pytest.raises(UsageError, match=message):
            sparkhf.compare(tiny.make(**OLD), input=ticket_table, **settings)
