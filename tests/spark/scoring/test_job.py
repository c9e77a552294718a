"""The scoring job: its inputs, outputs, commits, row errors and refusals."""

import json

import pytest

import sparkhf
from sparkhf import UsageError, cli
from tests.helpers.reference import assert_same_scores, plain_scores, singles
from tests.helpers.spark.tables import history, read, save
from tests.helpers.tiny import TEXTS, edit_json, numbered


@pytest.fixture(scope="module")
def reviews(spark, tmp_path_factory):
    rows = [(at, text, at % 5, {"tags": ["a"]}) for at, text in enumerate([*TEXTS, None])]
    frame = spark.createDataFrame(rows, "id int, text string, stars int, extra struct<tags:array<string>>")
    return save(frame, tmp_path_factory.mktemp("input") / "reviews")


def test_delta_in_delta_out_in_one_commit_with_all_columns(spark, tiny, reviews, tmp_path, capsys):
    output = tmp_path / "it's a `${odd}` name"
    summary = sparkhf.score_table(model=tiny.make(), input=reviews, output=output, column="text", key="id")
    scored = read(spark, output).orderBy("id")
    assert scored.drop("prediction", "prediction_key").collect() == read(spark, reviews).orderBy("id").collect()
    *results, null = (row.prediction.asDict() for row in scored.collect())
    assert_same_scores(results, plain_scores(tiny.make(), singles(TEXTS)))
    assert set(null.values()) == {None}
    assert (summary.rows, summary.scored, summary.errors, summary.truncated) == (11, 10, 0, 1)
    assert (summary.backend, summary.precision, summary.model) == ("packed", "fp32", str(tiny.make()))
    assert "10/10 rows" in (progress := capsys.readouterr().err) and "rows/s" in progress and "left" in progress
    commit, copy_of_record = history(spark, output)
    assert copy_of_record.operation == "SET TBLPROPERTIES"
    record = json.loads(commit.userMetadata)["sparkhf"]
    assert (record["format"], record["model"], record["input_version"]) == (2, summary.model, 0)


def test_catalog_names_and_a_second_run_with_another_task(spark, tiny, reviews):
    spark.sql("CREATE SCHEMA shop")
    read(spark, reviews).write.format("delta").saveAsTable("shop.reviews")
    tables = {"input": "shop.reviews", "output": "shop.scored"}
    sparkhf.score_table(model=tiny.make(), **tables)
    sparkhf.score_table(model=tiny.make("bert", "AutoModel"), **tables, output_column="vector", overwrite=True)
    assert spark.table("shop.scored").columns == ["id", "text", "stars", "extra", "vector", "vector_key"]
    assert spark.table("shop.scored").where("size(vector.embedding) = 32").count() == len(TEXTS)
    with pytest.raises(UsageError, match='Did you mean "reviews"'):
        sparkhf.score_table(model=tiny.make(), input="shop.reveiws", output="shop.scored")
    with pytest.raises(UsageError, match="is the input"):
        sparkhf.score_table(model=tiny.make(), input="shop.reviews", output="SHOP.Reviews", overwrite=True)


def test_dataframe_input_with_a_pair_of_dotted_and_nested_columns(spark, tiny, tmp_path):
    frame = spark.createDataFrame([("the film", ("was good",))], "`a.b` string, review struct<body:string>")
    sparkhf.score_table(model=tiny.make(), input=frame, output=tmp_path / "out", column=["A.b", "review.body"])
    result = read(spark, tmp_path / "out").first().prediction.asDict()
    assert_same_scores([result], plain_scores(tiny.make(), [("the film", "was good")]))


@pytest.mark.parametrize("kind", ["new path", "path", "name"])
def test_columns_that_need_table_features_are_kept_also_in_an_output_without_them(spark, tiny, tmp_path, kind):
    output = "with_features" if kind == "name" else str(tmp_path / "a `${x}` b")
    if kind != "new path":
        sparkhf.score_table(model=tiny.make(), input=spark.sql("SELECT 'bad' AS text"), output=output)
    frame = spark.sql("SELECT 'good' AS `Review Text`, array(timestamp_ntz'2020-01-01 00:00:00') AS `seen (at)`")
    for _ in range(2):
        sparkhf.score_table(model=tiny.make(), input=frame, output=output, column="review text")
        written = spark.table(output) if kind == "name" else read(spark, output)
        assert written.drop("prediction", "prediction_key").collect() == frame.collect()


def test_rows_or_a_path_that_delta_cannot_write_are_refused_before_any_scoring(spark, witness, tmp_path):
    for extra in ("id", "interval 1 day AS pause"):
        with pytest.raises(UsageError, match="Delta cannot write these rows"):
            frame = numbered(spark, 2).selectExpr("*", extra)
            sparkhf.score_table(**witness.settings, input=frame, output=tmp_path / "out")
    with pytest.raises(UsageError, match="cannot be created"):
        sparkhf.score_table(**witness.settings, input=numbered(spark, 2), output=witness.folder / "config.json/out")
    assert witness.entries("load") == []


def test_table_of_one_file_uses_every_core_and_scores_each_row_once(spark, witness, tmp_path):
    sparkhf.score_table(**witness.settings, input=save(numbered(spark, 100), tmp_path / "in"), output=tmp_path / "out")
    assert witness.numbers_seen() == list(range(100))
    assert len({entry["pid"] for entry in witness.entries("load")}) == 2


def test_empty_table_gives_an_empty_table(spark, tiny, reviews, tmp_path):
    summary = sparkhf.score_table(model=tiny.make(), input=read(spark, reviews).limit(0), output=tmp_path / "out")
    assert (summary.rows, summary.backend) == (0, None)
    assert read(spark, tmp_path / "out").select("prediction.label").count() == 0


def test_bad_row_is_counted_or_fails_the_run_and_leaves_the_output_as_it_was(spark, tiny, tmp_path):
    frame = spark.sql("SELECT cast(unhex(hex) AS string) AS text FROM VALUES ('61'), ('FF') AS t(hex)")
    job = {"model": tiny.make(), "input": frame, "output": tmp_path / "out"}
    for versions, scored in [(0, 1), (2, 0)]:
        with pytest.raises(UsageError, match=r"^A row cannot be scored.*not valid UTF-8\.$"):
            sparkhf.score_table(**job, on_error="fail")
        assert len(list(tmp_path.glob("out/_delta_log/*.json"))) == versions
        summary = sparkhf.score_table(**job)
        assert (summary.rows, summary.scored, summary.errors) == (2, scored, 1)


def test_fault_that_only_a_worker_sees_gets_one_message_and_does_not_block_the_next_run(spark, tiny, reviews, tmp_path):
    edit_json(tiny.copy(tmp_path / "model") / "config.json", num_hidden_layers=3)
    with pytest.raises(UsageError, match=r"^The model's files lack 16"):
        sparkhf.score_table(model=tmp_path / "model", input=reviews, output="after_a_failure")
    assert sparkhf.score_table(model=tiny.make(), input=reviews, output="after_a_failure").rows == 11


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"column": "txt"}, r'Column "txt" is not in .*Did you mean "text"\? Its columns are: id, text, stars, extra'),
        ({"column": "*"}, 'Column "\\*" is not in'),
        ({"column": "`"}, 'Column "`" is not in'),
        ({"column": "stars"}, "is int, and the model takes text. Its text columns are: text"),
        ({"column": ["text"] * 3}, "was given 3"),
        ({"key": "stars"}, "must be unique and not null"),
        ({"key": "text"}, "1 row\\(s\\) with the key null"),
        ({"output_column": "Stars"}, "--output-column"),
        ({"where": "nosuch > 1"}, '"where" is no condition on'),
        ({"select": "strs"}, 'Did you mean "stars"'),
        ({"delimiter": ";"}, "applies only to CSV"),
        ({"stream": True, "limit": 1}, "does not go with"),
        ({"input": "./nowhere"}, "There is no table or file at"),
        ({"input": "nowhere"}, 'no table "nowhere"'),
        ({"input": "no.where"}, 'no schema "no"'),
        ({"input": "a.b.c.d"}, "a.b.c.d"),
        ({"input": "x; DROP TABLE y"}, "is not a table name"),
        ({"input": "nosuch://bucket/table"}, "cannot be reached"),
        ({"input": [1]}, "must be a table name, a path or a Spark DataFrame"),
        ({"output": "no.where"}, "Create it first"),
        ({"output": None}, '"output" cannot be None'),
        ({"task": "text-to-speech"}, "no task"),
        ({"deterministic": False}, 'no setting "deterministic"'),
    ],
)
def test_mistake_gets_one_message_before_any_scoring(spark, witness, reviews, tmp_path, wrong, message):
    with pytest.raises(UsageError, match=message):
        sparkhf.score_table(**{**witness.settings, "input": reviews, "output": tmp_path / "out", **wrong})
    assert witness.entries("load") == []
    assert not (tmp_path / "out").exists()


def test_output_that_would_destroy_something_is_refused(spark, tiny, reviews, tmp_path):
    def score(output, source=reviews, **more):
        return sparkhf.score_table(model=tiny.make(), input=source, output=output, **more)

    (tmp_path / "link").symlink_to(reviews)
    for output in (f"file://{reviews}/", f"delta.`{reviews}`", tmp_path / "link", reviews / "inside", reviews.parent):
        with pytest.raises(UsageError, match="is the input"):
            score(output, overwrite=True)
    part = read(spark, reviews).where("id > 1").cache()
    part.count()
    part.createOrReplaceTempView("part")
    for source in (part, "part", spark.sql("SELECT 'a' AS text WHERE 1 NOT IN (SELECT id FROM part)")):
        with pytest.raises(UsageError, match="is the input"):
            score(reviews, source, overwrite=True)
    part.unpersist()

    read(spark, reviews).write.parquet(str(tmp_path / "parquet"))
    with pytest.raises(UsageError, match="exists and is not a Delta table"):
        score(tmp_path / "parquet", overwrite=True)
    with pytest.raises(UsageError, match="one lies in the other"):
        score(tmp_path / "parquet/out", tmp_path / "parquet")
    save(spark.range(3), tmp_path / "out_sparkhf_staging")
    with pytest.raises(UsageError, match="which it did not write"):
        score(tmp_path / "out")

    theirs = save(spark.range(3), tmp_path / "theirs")
    with pytest.raises(UsageError, match="--overwrite"):
        score(theirs)
    assert score(theirs, overwrite=True).rows == read(spark, theirs).count() == 11


def test_output_of_a_newer_format_is_left_alone(spark, tiny, reviews, tmp_path):
    newer = spark.range(1).write.format("delta").option("userMetadata", json.dumps({"sparkhf": {"format": 99}}))
    newer.save(str(tmp_path / "out"))
    with pytest.raises(UsageError, match="newer sparkhf"):
        sparkhf.score_table(model=tiny.make(), input=reviews, output=tmp_path / "out")


def test_flags_beat_the_config_and_stdout_ends_with_the_summary(spark, tiny, tmp_path, capsys):
    numbered(spark, 4).write.format("delta").save(str(tmp_path / "in"))
    config = tmp_path / "job.yaml"
    config.write_text(f"model: {tiny.make()}\ninput: {tmp_path}/in\ntop-k: 2\nprecision: bf16\nkey: id\n")
    cli.main(["infer", "--precision", "int8", "--config", str(config), "--output", f"{tmp_path}/out"])
    summary = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert summary.keys() >= {"rows", "scored", "errors", "truncated", "seconds", "model"}
    assert (summary["rows"], summary["backend"], summary["precision"]) == (4, "packed", "int8")
    assert len(spark.read.format("delta").load(f"{tmp_path}/out").first().prediction.scores) == 2
