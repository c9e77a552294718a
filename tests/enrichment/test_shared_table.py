"""Several jobs and the table's users each keep columns in one table, and none of them spoils another's."""

import json
import random
import shutil

import pytest

from sparkhf import RunStopped, UsageError, score_table
from sparkhf.spark.jobs.infer.publish import Publisher
from tests.helpers.spark.tables import edit, read, save, writes
from tests.helpers.spark.tickets import NOT_UTF8, assert_column_is_right, rows_by_id, tickets
from tests.helpers.tiny import WORDS


class Jobs:
    """Three jobs on one table. "echo" reads what "mood" writes, and only "topic" carries the subject."""

    def __init__(self, spark, tiny, folder):
        self.spark = spark
        self.input = folder / "in"
        self.output = folder / "out"
        self.models = {"mood": tiny.make(), "topic": tiny.make("roberta"), "echo": tiny.make("distilbert")}
        self.settings = {
            "mood": {"column": "body", "select": "body"},
            "topic": {"template": "{subject} {stars}", "select": ["subject", "stars"]},
            "echo": {"template": "{mood.label} {body}", "select": "body"},
        }

    def run(self, name, **changes):
        job = {"input": self.input, "output": self.output, "key": "id", "output_column": name}
        return score_table(**{**job, "model": self.models[name], **self.settings[name], **changes})

    def check(self, complete=()):
        """Asserts that no result is stale, and that the predictions in `complete` lack none. Returns the rows."""
        rows = rows_by_id(self.spark, self.output)
        texts = {
            "mood": lambda row: row.body,
            "topic": lambda row: f"{row.subject} {row.stars}",
            "echo": lambda row: f"{(row.mood and row.mood.label) or ''} {row.body or ''}" if row.body else None,
        }
        for name in self.models.keys() & set(read(self.spark, self.output).columns):
            assert_column_is_right(rows.values(), name, self.models[name], texts[name], name not in complete)
        return rows


@pytest.fixture(scope="module")
def shared(spark, tiny, tmp_path_factory):
    """Runs the three jobs once, and has a reviewer add a column, for the tests of this module to copy the tables."""
    folder = tmp_path_factory.mktemp("shared")
    jobs = Jobs(spark, tiny, folder)
    save(tickets(spark), jobs.input, feed=True)
    jobs.run("mood")
    add_column = "ALTER TABLE {t} ADD COLUMN note string COMMENT 'by a reviewer'"
    edit(spark, jobs.output, add_column, "UPDATE {t} SET note = concat('seen ', id)")
    assert [(ran.scored, ran.warnings) for ran in map(jobs.run, ("topic", "echo"))] == [(12, []), (6, [])]
    return folder


@pytest.fixture
def jobs(spark, tiny, shared, tmp_path):
    return Jobs(spark, tiny, shutil.copytree(shared, tmp_path / "copy"))


def assert_notes_stay(rows):
    assert {at: row.note for at, row in rows.items()} == {at: f"seen {at}" if at < 12 else None for at in rows}


def test_stale_results_are_set_to_null_and_filled_although_the_text_changes_back(spark, jobs):
    assert len(jobs.check(complete=jobs.models)) == 12
    assert jobs.run("mood").written == 0
    edit(
        spark, jobs.input, "UPDATE {t} SET body = 'a great film' WHERE id = 1", "UPDATE {t} SET stars = 9 WHERE id = 2"
    )
    edit(spark, jobs.input, "INSERT INTO {t} VALUES (50, 'bad', 'dull', 1)")
    assert jobs.run("topic").scored == 2
    rows = jobs.check(complete=["topic"])
    assert (
        [at for at in sorted(rows) if rows[at].mood is None]
        == [at for at in sorted(rows) if not rows[at].echo]
        == [1, 50]
    )

    edit(spark, jobs.input, "UPDATE {t} SET body = 'the film 1' WHERE id = 1")
    ran = jobs.run("mood")
    assert (ran.scored, ran.written) == (1, 2)
    assert jobs.run("echo").scored == 1
    assert_notes_stay(jobs.check(complete=jobs.models))


def test_new_model_takes_with_it_the_results_that_read_its_answers(tiny, jobs):
    before = jobs.check()
    jobs.models["mood"] = tiny.make(id2label=dict(enumerate(["good", "bad", "dull"])))
    jobs.run("mood")
    rows = jobs.check(complete=["mood", "topic"])
    assert all(row.echo is None and row.topic == before[at].topic for at, row in rows.items())


def test_users_column_and_other_jobs_results_stay_through_every_kind_of_run(spark, jobs):
    edit(spark, jobs.input, "UPDATE {t} SET subject = 'bad' WHERE id < 2")
    assert jobs.run("topic", where="id = 0", overwrite=True).written == 1
    jobs.settings["topic"]["flatten"] = True
    renamed = jobs.run("topic", output_column="theme")
    assert (renamed.scored, writes(spark, jobs.output)[-1].operationParameters["mode"]) == (1, "Overwrite")
    edit(spark, jobs.input, "INSERT INTO {t} VALUES (50, 'bad', NULL, 0)")
    appended = jobs.run("topic", output_column="theme")
    assert (appended.read, writes(spark, jobs.output)[-1].operationParameters["mode"]) == ("change feed", "Append")
    assert_notes_stay(jobs.check(complete=["mood", "echo"]))
    table = read(spark, jobs.output)
    assert ("topic" in table.columns, table.where("theme_label IS NOT NULL").count()) == (False, 13)
    assert table.schema["note"].metadata["comment"] == "by a reviewer"


def test_prediction_goes_only_when_it_is_dropped_by_name(spark, jobs):
    tables = {"input": jobs.input, "output": jobs.output, "key": "id"}
    same_as_mood = {"model": jobs.models["mood"], "column": "body"}
    assert score_table(**tables, select="body", predictions={"feeling": same_as_mood}).scored == 0
    with pytest.raises(UsageError, match='could be a new name for any of "mood", "feeling"'):
        jobs.run("mood", output_column="tone")
    with pytest.raises(UsageError, match='"echo" reads "mood", which this run would drop'):
        score_table(**tables, drop_predictions="mood")
    dropped = score_table(**tables, drop_predictions=["TOPIC", "feelings"])
    assert (dropped.rows, dropped.scored) == (12, 0)
    assert dropped.warnings[0].endswith(f'is no prediction in {jobs.output}. Did you mean "feeling"?')
    columns = "id body mood mood_key echo echo_key feeling feeling_key note"
    assert read(spark, jobs.output).columns == columns.split()
    assert_notes_stay(jobs.check(complete=["mood", "echo"]))


def test_job_with_another_input_or_key_is_refused(spark, jobs, tmp_path):
    commits = len(writes(spark, jobs.output))
    for changes, message in [
        ({"key": []}, 'added the column\\(s\\) "note" .* only if the job has a "key"'),
        ({"key": ["id", "stars"]}, 'also has the prediction.* with the key "id"'),
        ({"input": save(tickets(spark, 2), tmp_path / "other")}, "need the same input and key"),
        ({"input": tickets(spark).drop("subject"), "overwrite": True}, '"topic" of another job, .* Column "subject"'),
        ({"key": "stars", "overwrite": True}, "must be unique and not null"),
        ({"output_column": "note", "top_k": 1}, 'added the column\\(s\\) "note" .* another name'),
    ]:
        with pytest.raises(UsageError, match=message):
            jobs.run("mood", **changes)
    assert len(writes(spark, jobs.output)) == commits


def test_jobs_that_overlap_both_publish_and_pay_for_nothing_twice(spark, jobs, monkeypatch):
    edit(
        spark,
        jobs.input,
        "UPDATE {t} SET body = 'a great film' WHERE id = 1",
        f"UPDATE {{t}} SET body = {NOT_UTF8} WHERE id = 2",
    )
    with pytest.raises(RunStopped):
        jobs.run("mood", max_error_rate=0)
    edit(spark, jobs.input, "UPDATE {t} SET body = 'not bad' WHERE id = 2")
    options = Publisher._idempotent_write_options

    def others_come_first(publisher):
        monkeypatch.undo()
        edit(spark, jobs.input, "UPDATE {t} SET subject = 'bad' WHERE id = 3")
        assert jobs.run("topic").scored == 1
        edit(spark, jobs.output, "UPDATE {t} SET note = 'seen 4' WHERE id = 4")
        return options(publisher)

    monkeypatch.setattr(Publisher, "_idempotent_write_options", others_come_first)
    ran = jobs.run("mood")
    assert (ran.to_score, ran.scored, ran.written, ran.warnings) == (1, 1, 2, [])
    assert_notes_stay(jobs.check(complete=["mood", "topic"]))
    assert sorted(path.name for path in jobs.output.parent.iterdir()) == ["in", "out"]


def test_catalog_table_describes_each_prediction_and_keeps_that_up_to_date(spark, tiny, tmp_path):
    source = save(tickets(spark, 2), tmp_path / "in")
    job = {"input": source, "output": "described", "key": "id", "output_column": "mood"}
    template = "it's \\ ${body} é\n"

    def described(column):
        comments = {row.col_name: row.comment for row in spark.sql("DESCRIBE described").collect()}
        return json.loads(comments[column].removeprefix("sparkhf: "))

    score_table(tiny.make(), **job, column="body")
    assert (described("mood")["model"], described("mood")["column"]) == (str(tiny.make()), ["body"])
    score_table(tiny.make("roberta"), **{**job, "output_column": "topic"}, column="subject", flatten=True)
    spark.sql("ALTER TABLE described ALTER COLUMN topic_key COMMENT 'mine'")
    spark.sql("ALTER TABLE described ADD COLUMN note string")
    score_table(tiny.make("distilbert"), **job, template=template, top_k=1)
    facts = described("mood")
    assert (facts["model"], facts["task"]) == (str(tiny.make("distilbert")), "text-classification")
    assert facts["options"] == {"top_k": 1, "max_length": 48, "precision": "exact", "template": template}
    assert spark.table("described").first().mood_key.startswith(facts["fingerprint"])
    assert spark.table("described").schema["topic_key"].metadata["comment"] == "mine"
    edit(spark, source, "INSERT INTO {t} VALUES (5, 'good', 'the film 0', 1)")
    assert score_table(tiny.make("distilbert"), **job, template=template, top_k=1).rows == 3
    assert str(tiny.make("roberta")) in spark.sql("DESCRIBE DETAIL described").first().properties["sparkhf.record"]


@pytest.mark.parametrize(
    ("seed", "rounds"), [(0, 4), *(pytest.param(seed, 20, marks=pytest.mark.long) for seed in (1, 2))]
)
def test_no_result_is_ever_stale_whatever_changes_and_whichever_job_runs(spark, jobs, seed, rounds):
    chance = random.Random(seed)
    for number in range(rounds):
        text = chance.choice(["'the film 1'", f"'{chance.choice(WORDS)}'"])
        some_rows = f"id % 5 = {chance.randrange(5)}"
        statements = [
            f"UPDATE {{t}} SET body = {chance.choice([text, text, 'NULL'])} WHERE {some_rows}",
            f"UPDATE {{t}} SET subject = {text} WHERE {some_rows}",
            f"INSERT INTO {{t}} VALUES ({100 + number}, {text}, {text}, 1)",
            f"DELETE FROM {{t}} WHERE id = {chance.randrange(12)}",
        ]
        edit(spark, jobs.input, *chance.sample(statements, 2))
        name = chance.choice(list(jobs.models))
        ran = jobs.run(name)
        rows = jobs.check(complete=[name])
        assert {at: row.body for at, row in rows.items()} == {
            at: row.body for at, row in rows_by_id(spark, jobs.input).items()
        }
        assert ran.rows == len(rows)
        assert_notes_stay(rows)
