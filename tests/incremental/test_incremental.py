"""No row is paid for twice, and the output is what a run from scratch would give."""

import random
import shutil

import pytest
from delta.tables import DeltaTable

from sparkhf import RunStopped, UsageError, score_table
from sparkhf.spark.jobs.infer.hashing import input_hash
from tests.helpers.spark.tables import assert_in_step, edit, history, read, reviews, save
from tests.helpers.tiny import WORDS, numbered

BAD = "cast(unhex('FF{:02}') AS string)"


@pytest.mark.parametrize(
    ("key", "feed"),
    [
        ([], False),
        pytest.param(["id"], False, marks=pytest.mark.long),
        pytest.param(["id"], True, marks=pytest.mark.long),
    ],
)
def test_runs_after_random_edits_score_only_new_texts_and_match_the_input(spark, tiny, tmp_path, key, feed):
    source = save(reviews(spark), tmp_path / "in", feed)
    output = tmp_path / "out"
    chance = random.Random(len(key))
    job = {"model": tiny.make(), "input": source, "output": output, "key": key}
    assert score_table(**job).scored == 20
    again = score_table(**job)
    assert (again.rows, again.scored, again.written, len(history(spark, output))) == (30, 0, 0, 2)
    rows = [tuple(row) for row in read(spark, source).collect()]
    for round_ in range(2):
        known = {row[1] for row in rows}
        texts = [None, "film 3", *(" ".join(chance.sample(WORDS, 3)) for _ in range(3))]
        chance.shuffle(rows)
        edited = [(at, text, stars) for (at, _, stars), text in zip(rows[:5], texts, strict=True)]
        added = [(100 + 10 * round_ + at, text, None) for at, text in enumerate(texts)]
        copies = [] if key else [rows[-1], rows[-1], added[0]]
        rows = [*edited, (*rows[5][:2], 7 + round_), *rows[9:], *added, *copies]
        save(spark.createDataFrame(rows, reviews(spark).schema), source, mode="overwrite")
        ran = score_table(**job)
        assert (ran.rows, ran.scored) == (len(rows), len(set(texts) - known - {None}))
        assert ran.read == ("change feed" if feed else "table")
        assert_in_step(spark, tiny.make(), read(spark, source), output)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]


def test_ten_edits_make_ten_changes_and_the_table_keeps_its_identity(spark, tiny, tmp_path):
    source = save(reviews(spark), tmp_path / "in", feed=True)
    job = {"model": tiny.make("bert", "AutoModel"), "input": source, "output": "vectors", "key": "id", "flatten": True}
    score_table(**job)
    spark.sql("ALTER TABLE vectors SET TBLPROPERTIES ('owner.team' = 'search')")
    spark.sql("ALTER TABLE vectors CLUSTER BY (id)")

    def identity():
        properties = "map_filter(properties, (name, value) -> name != 'sparkhf.record') AS properties"
        return DeltaTable.forName(spark, "vectors").detail().selectExpr("id", properties, "clusteringColumns").first()

    before = identity()
    edit(spark, source, "UPDATE {t} SET text = concat('new ', id) WHERE id < 10")
    ran = score_table(**job)
    changed = spark.sql(
        f"SELECT id FROM table_changes('vectors', {ran.version}) WHERE _change_type != 'update_preimage'"
    )
    assert (ran.read, ran.scored, ran.written, sorted(row.id for row in changed.collect())) == (
        "change feed",
        10,
        10,
        list(range(10)),
    )
    assert spark.table("vectors").where("size(prediction_embedding) = 32").count() == 30

    edit(spark, source, "ALTER TABLE {t} ADD COLUMN lang string")
    assert score_table(**job).scored == 0 and "lang" in spark.table("vectors").columns
    edit(spark, source, "UPDATE {t} SET lang = 'en' WHERE id = 3")
    assert (score_table(**job).written, spark.table("vectors").where("lang = 'en'").count()) == (1, 1)
    assert score_table(**{**job, "flatten": False}, select="stars", output_column="v").scored == 0
    assert spark.table("vectors").columns == ["id", "stars", "v", "v_key"]
    assert identity() == before
    assert not spark.catalog.tableExists("vectors_sparkhf_staging")
    with pytest.raises(UsageError, match="for embeddings"):
        score_table(**job, on_model_change="keep")


def test_feed_is_all_that_is_read_and_is_left_when_it_cannot_be_trusted(spark, tiny, tmp_path):
    source = save(reviews(spark), tmp_path / "in", feed=True)
    output = tmp_path / "out"
    job = {"model": tiny.make(), "input": source, "output": output, "key": "id"}
    score_table(**job)
    (first_file,) = source.glob("*.parquet")
    edit(spark, source, "INSERT INTO {t} VALUES (50, 'good', 1)")
    first_file.rename(tmp_path / "aside")
    assert score_table(**job).written == 1
    (tmp_path / "aside").rename(first_file)

    edit(spark, source, "INSERT INTO {t} VALUES (7, 'twice', 1)")
    with pytest.raises(UsageError, match=r"2 row\(s\) with the key 7"):
        score_table(**job)
    edit(spark, source, "DELETE FROM {t} WHERE text = 'twice' OR id = 8")
    shutil.rmtree(source / "_change_data", ignore_errors=True)
    assert (ran := score_table(**job)).read == "table" and ran.deleted == 1

    edit(spark, output, "DELETE FROM {t} WHERE id = 0")
    assert (ran := score_table(**job)).read == "table" and (ran.written, ran.scored) == (1, 0)
    assert_in_step(spark, tiny.make(), read(spark, source), output)


def test_what_makes_a_model_new_and_what_the_user_can_do_about_it(spark, tiny, tmp_path):
    source = save(reviews(spark), tmp_path / "in")
    output = tmp_path / "out"
    other = tiny.make("roberta")
    job = {"input": source, "output": output, "key": "id"}
    score_table(tiny.make(), **job)
    assert score_table(tiny.copy(tmp_path / "moved"), **job, backend="padded", checkpoint_rows=3).scored == 0
    with pytest.raises(UsageError, match="holds results of another model"):
        score_table(other, **job, on_model_change="fail")
    with pytest.raises(RunStopped, match="would score 20 inputs"):
        score_table(tiny.make(), **job, top_k=1, max_rows_to_score=19)
    dry = score_table(other, **job, dry_run=True)
    assert (dry.rows, dry.to_score, dry.written, len(history(spark, output))) == (30, 20, 0, 2)
    assert dry.estimated_seconds is not None and not list(tmp_path.glob("*staging"))

    edit(spark, source, "INSERT INTO {t} VALUES (50, 'good', 1), (51, 'film 1', 1)")
    assert score_table(other, **job, on_model_change="keep").scored == 1
    models = read(spark, output).selectExpr("substring(prediction_key, 1, 16) AS m").groupBy("m").count()
    assert sorted(row["count"] for row in models.collect()) == [1, 31]
    assert score_table(other, **job).scored == 20
    assert_in_step(spark, other, read(spark, source), output)

    edit(spark, output, "RESTORE TABLE {t} TO VERSION AS OF 0")
    assert score_table(tiny.make(), **job).scored == 1
    assert_in_step(spark, tiny.make(), read(spark, source), output)


@pytest.mark.parametrize("key", [pytest.param([], marks=pytest.mark.long), ["id"]])
def test_where_and_limit_leave_other_rows_untouched(spark, tiny, tmp_path, key):
    source = save(reviews(spark), tmp_path / "in")
    output = tmp_path / "out"
    job = {"model": tiny.make(), "input": source, "output": output, "key": key}
    assert score_table(**job, limit=4).rows == 4
    assert score_table(**job, where="id < 20").rows == 20
    before = read(spark, output).where("stars != 0").orderBy("id").collect()
    edit(spark, source, "UPDATE {t} SET text = 'good'", "DELETE FROM {t} WHERE id < 3")
    ran = score_table(**job, where="stars = 0")
    assert (ran.rows, ran.scored) == (9, 1)
    assert read(spark, output).where("stars != 0").orderBy("id").collect() == before
    assert read(spark, output).where("stars = 0").groupBy("text").count().collect() == [("good", 9)]
    ran = score_table(**job, limit=2)
    assert (ran.rows, ran.scored, ran.deleted) == (2, 0, 0)
    with pytest.raises(UsageError, match="must change"):
        score_table(**job, limit=2, select="text")


@pytest.mark.parametrize("select", [[], ["stars"]])
def test_errors_are_counted_tried_again_and_block_a_run_only_when_new(spark, tiny, tmp_path, capsys, select):
    source = save(reviews(spark), tmp_path / "in", feed=True)
    output = tmp_path / "out"
    edit(spark, source, f"INSERT INTO {{t}} VALUES (40, {BAD.format(1)}, 1), (41, {BAD.format(2)}, 1)")
    job = {"model": tiny.make(), "input": source, "output": output, "key": "id", "select": select}
    with pytest.raises(RunStopped, match=r"2 of 22 new inputs failed.*such as 40 and 41: The text is not valid UTF-8"):
        score_table(**job, max_error_rate=0.05)
    assert not output.exists()
    ran = score_table(**job)
    assert (ran.scored, ran.errors, ran.error_causes[0].examples) == (0, 2, ["40", "41"])
    ran = score_table(**job, max_error_rate=0)
    assert (ran.read, ran.to_score, ran.errors, ran.version) == ("change feed", 2, 2, 0)
    assert "film" not in capsys.readouterr().err


def test_input_is_read_once_for_many_checkpoints_and_narrow_run_keeps_a_failed_runs_work(spark, witness, tmp_path):
    from pyspark.sql.functions import udf

    reads = spark.sparkContext.accumulator(0)
    rows = numbered(spark, 60).withColumn("text", udf(lambda text: reads.add(1) or text)("text"))
    rows = rows.union(spark.sql(f"SELECT 99, {BAD.format(1)}"))
    job = {**witness.settings, "input": rows, "output": tmp_path / "out"}
    with pytest.raises(RunStopped):
        score_table(**job, checkpoint_rows=20, max_error_rate=0)
    assert (reads.value, len(history(spark, tmp_path / "out_sparkhf_staging"))) == (60, 4)
    assert score_table(**job, limit=5).scored == score_table(**job).scored == 0
    assert witness.numbers_seen() == list(range(60))


def test_cell_borders_and_nulls_count_in_the_key(spark):
    rows = spark.createDataFrame([("ab", "c"), ("a", "bc"), ("1:a", ""), ("", "a"), ("a", ""), ("a", None)])
    *keys, null = (
        row[0] for row in rows.select(input_hash([rows[0].cast("binary"), rows[1].cast("binary")])).collect()
    )
    assert (len(set(keys)), null) == (5, None)


def test_merge_with_odd_names_nested_key_and_changes_that_are_easy_to_miss(spark, tiny, tmp_path):
    def rows(micros, value):
        return spark.sql(
            f"SELECT named_struct('Id', id) AS meta, 'good' AS `a.b c`, map('k', if(id = 1, {value}, 0)) AS `x``y`, "
            f"timestamp_micros(if(id = 0, {micros}, 0)) AS row, 1 AS action, 2 AS key FROM range(3)"
        )

    for key in ([], ["META.id"]):
        job = {"model": tiny.make(), "output": tmp_path / f"out{len(key)}", "column": "A.B C", "key": key}
        score_table(**job, input=rows(1, 1))
        assert score_table(**job, input=rows(2, 2)).written == 2
        assert (
            read(spark, job["output"]).drop("prediction", "prediction_key").orderBy("meta").collect()
            == rows(2, 2).collect()
        )
    for select in (["a.b c", "row"], ["a.b c"]):
        assert score_table(**job, input=rows(2, 2), select=select).scored == 0
    assert DeltaTable.forPath(spark, str(job["output"])).detail().first().properties["delta.enableChangeDataFeed"]
