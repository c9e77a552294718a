"""`retrieve` finds what sentence-transformers' own exact search finds."""

import json

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

import sparkhf
from sparkhf import cli
from sparkhf.spark.udf import vector_search
from tests.helpers.documents import paragraphs
from tests.helpers.saved.sentence import PROMPTS, sentence_model
from tests.helpers.spark.tables import read, save

# The first three passages come again at the end.
PASSAGES = [*paragraphs(60), *paragraphs(3)]
QUESTIONS = ["was the film good ?", "a dull plot", "i loved it", "a dull plot"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("retrieve")


@pytest.fixture(scope="module")
def model(tiny, folder):
    return sentence_model(tiny, folder / "model", prompts=PROMPTS)


@pytest.fixture(scope="module")
def index(spark, model, folder):
    rows = spark.createDataFrame([*enumerate(PASSAGES), (99, None)], "id long, passage string")
    options = {"prompt_name": "document", "dimensions": 24}
    sparkhf.score_table(
        model, input=save(rows, folder / "passages"), output=folder / "index", key="id", column="passage", **options
    )
    return folder / "index"


@pytest.fixture(scope="module")
def encode(model):
    reference = SentenceTransformer(str(model), truncate_dim=24)
    return lambda texts, prompt_name: reference.encode(texts, prompt_name=prompt_name, normalize_embeddings=True)


@pytest.fixture(scope="module")
def similarities(encode):
    return encode(QUESTIONS, "query") @ encode(PASSAGES, "document").T


@pytest.fixture
def questions(spark):
    return spark.createDataFrame(list(enumerate([*QUESTIONS, None])), "id long, question string")


def assert_best(rows, scores, k):
    """Asserts that each query has its k highest scores in order, each with the passage that has that score."""
    for number, row_scores in enumerate(scores):
        matches = sorted((row for row in rows if row.id == number), key=lambda row: row["rank"])
        best = sorted(row_scores[row_scores > -np.inf], reverse=True)[:k]
        assert [row["rank"] for row in matches] == list(range(1, len(best) + 1))
        assert len({row.match.id for row in matches}) == len(best)
        assert [row.score for row in matches] == pytest.approx(best, abs=1e-4)
        assert [row_scores[row.match.id] for row in matches] == pytest.approx(best, abs=1e-4)


def test_queries_get_their_nearest_rows_with_the_indexs_model_and_the_query_prompt(index, questions, similarities):
    matches = sparkhf.retrieve(index=index, input=questions, k=5)
    assert matches.columns == ["id", "question", "rank", "score", "match"]
    assert matches.schema["match"].dataType.names == ["id", "passage"]
    rows = matches.collect()
    assert_best(rows, similarities, 5)
    assert [tuple(row) for row in rows if row.id == 4] == [(4, None, None, None, None)]
    assert "CartesianProduct" not in (plan := matches._jdf.queryExecution().executedPlan().toString())
    assert "NestedLoop" not in plan


def test_many_groups_on_both_sides_give_the_same_matches(index, model, questions, similarities, monkeypatch):
    monkeypatch.setattr(vector_search, "QUERY_GROUP_BYTES", 400)
    monkeypatch.setattr(vector_search, "MAX_INDEX_GROUP_BYTES", 1000)
    floor = float(np.quantile(similarities, 0.8))
    matches = sparkhf.retrieve(model, index=index, input=questions, k=4, index_where="id % 2 = 0", min_similarity=floor)
    is_allowed = (np.arange(len(PASSAGES)) % 2 == 0) & (similarities >= floor)
    assert_best(matches.collect(), np.where(is_allowed, similarities, -np.inf), 4)


@pytest.mark.long
def test_queries_that_were_scored_with_the_query_prompt_are_not_embedded_again(
    index, model, questions, similarities, tmp_path
):
    options = {"prompt_name": "query", "dimensions": 24, "column": "question", "key": "id", "select": "id"}
    sparkhf.score_table(model, input=questions, output=tmp_path / "queries", **options)
    assert_best(sparkhf.retrieve(index=index, input=tmp_path / "queries", k=3).collect(), similarities, 3)


def test_reranker_orders_the_nearest_rows_anew(tiny, index, questions, similarities):
    reranker = tiny.make(num_labels=1)
    where = "id < 60"
    rows = sparkhf.retrieve(
        index=index, input=questions, k=3, rerank=reranker, candidates=8, index_where=where
    ).collect()
    pairs = [(question, passage) for question in QUESTIONS for passage in PASSAGES[:60]]
    scores = CrossEncoder(str(reranker)).predict(pairs).reshape(len(QUESTIONS), 60)
    is_candidate = similarities[:, :60] >= np.sort(similarities[:, :60])[:, -8, None]
    assert_best(rows, np.where(is_candidate, scores, -np.inf), 3)


def test_table_against_itself_finds_its_near_duplicates(spark, index, encode):
    vectors = encode(PASSAGES, "document")
    scores = vectors @ vectors.T
    np.fill_diagonal(scores, -np.inf)
    some_rows = read(spark, index).where("id < 10")
    assert_best(sparkhf.retrieve(index=index, input=some_rows, k=2).collect(), scores[:10], 2)
    duplicates = sparkhf.retrieve(index=index, input=index, min_similarity=1).where("rank IS NOT NULL")
    assert duplicates.columns == ["id", "passage", "rank", "score", "match"]
    expected = np.argwhere(scores > 1 - 1e-6).tolist()
    assert sorted([row.id, row.match.id] for row in duplicates.collect()) == expected
    assert [0, 60] in expected


@pytest.mark.long
def test_copies_in_a_flattened_table_without_a_key_match_each_other_by_the_models_dot_product(spark, tiny, tmp_path):
    model = sentence_model(tiny, tmp_path / "model", similarity_fn_name="dot")
    texts = ["good", "good", "a dull plot"]
    rows = spark.createDataFrame([(text,) for text in texts], "text string")
    sparkhf.score_table(model, input=rows, output=tmp_path / "index", flatten=True)
    matches = sparkhf.retrieve(index=tmp_path / "index", input=tmp_path / "index").collect()
    vectors = SentenceTransformer(str(model)).encode(texts)
    pairs = [(first, second) for first in range(3) for second in range(3) if first != second]
    assert sorted((row.text, row.match.text, row.score) for row in matches) == [
        (*names, pytest.approx(score, abs=1e-3))
        for *names, score in sorted((texts[a], texts[b], vectors[a] @ vectors[b]) for a, b in pairs)
    ]


def test_command_prints_matches_or_writes_them(spark, index, similarities, tmp_path, capsys):
    cli.main(["retrieve", "--index", str(index), "--query", QUESTIONS[0], "--k", "2"])
    *lines, summary = capsys.readouterr().out.splitlines()
    assert lines[0] == QUESTIONS[0]
    assert lines[1].startswith(f"  1. {similarities[0].max():.3f}  id: ")
    assert lines[2].strip() == f"passage: {PASSAGES[similarities[0].argmax()]}"
    assert json.loads(summary)["rows"] == 2

    (tmp_path / "questions.csv").write_text(f"Id;Question\n0;{QUESTIONS[0]}\n")
    files = ["--input", str(tmp_path / "questions.csv"), "--column", "question", "--output", str(tmp_path / "matches")]
    cli.main(["retrieve", "--index", str(index), "--work-dir", str(tmp_path / "work"), *files])
    rows = read(spark, tmp_path / "matches").selectExpr("int(Id) AS id", "rank", "score", "match").collect()
    assert_best(rows, similarities[:1], 10)


def test_another_models_vectors_and_other_mistakes_are_refused(spark, tiny, index, folder, questions, tmp_path):
    usual = {"index": index, "input": questions}
    foreign = read(spark, index).selectExpr("id", "prediction", "concat('0', prediction_key) AS prediction_key")
    mistakes = [
        ({"model": tiny.make("distilbert", "AutoModel")}, "can be searched only with"),
        ({"model": sentence_model(tiny, tmp_path / "m", "max", prompts=PROMPTS)}, "vectors do not compare"),
        ({"input": foreign}, "63 row.s. of the DataFrame have embeddings from another model"),
        ({"index": folder / "passages"}, "The scoring job has not written"),
        ({"index": folder / "model"}, "Make the index with score_table"),
        ({"index": read(spark, index)}, 'Filter it with "index_where"'),
        ({"min_similarity": 95}, "a cosine is at most 1"),
        ({"index_where": "year = 1"}, '"index_where" is no condition'),
        ({"index_column": "predictions"}, 'Did you mean "prediction"'),
        ({"column": "questoin"}, 'Did you mean "question"'),
        ({"input": questions.withColumnRenamed("id", "Score")}, 'has a column "Score"'),
        ({"query": "a film"}, 'either "input" or "query"'),
        ({"output": index}, "is the input"),
        ({"output": folder / "passages"}, "sparkhf did not write"),
    ]
    for changes, message in mistakes:
        with pytest.raises(sparkhf.UsageError, match=message):
            sparkhf.retrieve(**usual | changes)


def test_filter_that_leaves_no_row_gives_no_match(index):
    assert sparkhf.retrieve(index=index, query="a film", index_where="id < 0").collect() == []
