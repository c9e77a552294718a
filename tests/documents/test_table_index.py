"""Texts and files in a table are cut into chunks, by the job and by `chunk_udf` alike."""

import pytest
from pyspark.errors import PythonException
from pyspark.sql import functions as sql

import sparkhf
from tests.helpers.documents import article, assert_chunks_cover, docx_of, html_of, paragraphs, pdf_of
from tests.helpers.reference import assert_same_scores, plain_scores, singles
from tests.helpers.spark.tables import edit, read, save

CHUNKS = {"chunk_tokens": 40, "chunk_overlap": 6}
TEXTS = {1: article(8), 2: "The film was good and i loved it 😀.\n\n" * 20, 3: None, 4: " ", 5: article(8)}


@pytest.fixture
def articles(spark, tmp_path):
    rows = [(number, f"title {number}", text) for number, text in TEXTS.items()]
    return save(spark.createDataFrame(rows, "id long, title string, body string"), tmp_path / "articles")


def test_job_and_udf_give_the_same_chunks_and_the_table_follows_its_input(spark, tiny, articles, tmp_path):
    model = tiny.make()
    output = tmp_path / "chunks"
    template = "was it good ? {body}"

    def run():
        return sparkhf.score_table(model, input=articles, output=output, key="id", template=template, **CHUNKS)

    first = run()
    table = read(spark, output)
    assert table.columns[:7] == ["id", "title", "chunk_id", "chunk_index", "chunk_text", "chunk_start", "chunk_end"]
    assert not {"body", "chunk_page"} & set(table.columns)
    rows = table.orderBy("id", "chunk_index").collect()
    chunks = [row for row in rows if row.chunk_text is not None]
    assert [row.id for row in rows if row.chunk_text is None] == [3, 4]
    assert len({row.chunk_id for row in rows}) == len(rows) == first.rows
    assert first.scored == len({row.chunk_text for row in chunks}) < len(chunks) / 2
    expected = plain_scores(model, singles(template.format(body=row.chunk_text) for row in chunks))
    assert_same_scores([row.prediction.asDict() for row in chunks], expected)

    udf = sparkhf.chunk_udf(model, template=template, **CHUNKS)
    by_udf = dict(read(spark, articles).select("id", udf("body")).collect())
    assert (by_udf[3], by_udf[4]) == (None, [])
    assert by_udf[1][0].asDict().keys() == {"index", "text", "start", "end"}
    assert [(number, *chunk) for number in (1, 2, 5) for chunk in by_udf[number]] == [
        (row.id, row.chunk_index, row.chunk_text, row.chunk_start, row.chunk_end) for row in chunks
    ]
    with pytest.raises(PythonException, match="takes a column of text"):
        read(spark, articles).select(udf("id")).collect()
    assert_chunks_cover(TEXTS[2], [(chunk.start, chunk.end, chunk.text) for chunk in by_udf[2]])

    assert (run().read, first.parsed) == ("log", 0)
    edit(spark, articles, "UPDATE {t} SET title = 'new', body = if(id = 5, 'Bad.', body) WHERE id IN (1, 5)")
    second = run()
    new_rows = read(spark, output).orderBy("id", "chunk_index").collect()
    assert second.scored == 1
    assert [(row.chunk_id, "new") for row in rows if row.id == 1] == [
        (row.chunk_id, row.title) for row in new_rows if row.id == 1
    ]
    assert [row.chunk_text for row in new_rows if row.id == 5] == ["Bad."]


def test_binary_column_is_parsed_and_select_may_ask_for_the_text(spark, tiny, tmp_path):
    texts = paragraphs(3)
    files = [pdf_of(texts), docx_of("", texts), html_of("", texts), "\n".join(texts).encode(), b"\xff\xd8\xff", None]
    source = spark.createDataFrame(list(enumerate(files)), "id long, content binary")
    model = tiny.make("bert", "AutoModel")
    output = tmp_path / "index"
    summary = sparkhf.score_table(model, input=source, output=output, key="id", parse=True, select="text", **CHUNKS)
    rows = read(spark, output).collect()
    assert "content" not in rows[0]
    assert {row.id: row.text and row.text.split() for row in rows} == {
        **dict.fromkeys(range(4), " ".join(texts).split()),
        **dict.fromkeys((4, 5)),
    }
    assert all(row.chunk_text == row.text[row.chunk_start : row.chunk_end] for row in rows if row.text)
    assert {row.id for row in rows if row.chunk_page} == {0}
    assert [(each.examples, "no PDF" in each.error) for each in summary.error_causes] == [(["4"], True)]


@pytest.mark.long
def test_several_models_share_the_chunks_and_a_second_job_is_refused(spark, tiny, articles, tmp_path):
    settings = {"input": articles, "output": tmp_path / "chunks", "key": "id", "column": "body", **CHUNKS}
    predictions = {
        "vector": {"model": tiny.make("bert", "AutoModel"), "prefix": "the plot of a film "},
        "label": {"model": tiny.make(), "where": "chunk_index = 0"},
    }
    assert sparkhf.score_table(predictions=predictions, **settings).truncated == 0
    table = read(spark, tmp_path / "chunks")
    assert table.where("label.label IS NOT NULL").count() == 3
    assert table.where("vector.embedding IS NULL").count() == 2
    with pytest.raises(sparkhf.UsageError, match='"vector", which this run does not make'):
        sparkhf.score_table(predictions={"label": predictions["label"]}, **settings)


@pytest.mark.long
def test_stream_on_ranks_scores_chunks_and_records_an_unreadable_file(spark, tiny, tmp_path):
    files = spark.createDataFrame([(1, html_of("Plot", paragraphs(4))), (2, b"%PDF-1.4")], "id long, content binary")
    tables = {"input": save(files, tmp_path / "files"), "output": tmp_path / "chunks", "key": "id", "parse": True}
    how = {"stream": "available-now", "launcher": "single", "work_dir": tmp_path / "work"}
    summary = sparkhf.score_table(tiny.make(), **tables, **how, **CHUNKS)
    assert (summary.parsed, summary.scored, summary.launcher) == (2, summary.rows - 1, "single")
    assert [cause.error for cause in summary.error_causes] == ["The PDF file is broken, or was cut short."]


def test_mistakes_are_refused_with_their_cure(spark, tiny, articles, tmp_path):
    rows = read(spark, articles)
    usual = {"input": articles, "output": tmp_path / "chunks", "key": "id", "column": "body", **CHUNKS}
    mistakes = [
        ({"key": []}, 'needs a "key"'),
        ({"chunk_tokens": None}, '"chunk_overlap" needs "chunk_tokens"'),
        ({"chunk_tokens": 100}, "Give 48 or fewer"),
        ({"column": ["title", "body"]}, "task on one text"),
        ({"column": "bodies"}, 'Did you mean "body"'),
        ({"input": rows.withColumn("body", sql.lit(pdf_of(["a"]))), "max_error_rate": 0}, 'Set "parse"'),
        ({"parse": True}, '"parse" takes the bytes of files'),
        ({"input": rows.withColumn("Chunk_ID", sql.lit(1))}, 'has a column "Chunk_ID"'),
        ({"input": rows.union(rows.where("id = 2"))}, r"2 row\(s\) with the key 2"),
    ]
    for changes, message in mistakes:
        with pytest.raises((sparkhf.UsageError, sparkhf.RunStopped), match=message):
            sparkhf.score_table(tiny.make(), **usual | changes)
    assert not (tmp_path / "chunks").exists()
