"""Tables and result files that release 0.1.0 wrote are used as they are, and nothing in them is scored again."""

import json
import shutil

import sparkhf
from sparkhf.spark.io.label_metadata import names_in_metadata
from sparkhf.tasks.builtin.token_classification import TokenClassification
from tests.golden import scenarios
from tests.helpers.reference import assert_same_scores, plain_scores, singles
from tests.helpers.spark.tables import edit, history, read, save, writes
from tests.helpers.training import MOODS

ROWS = 13
# One row is not valid UTF-8. An error is no result, so every run tries that row again.
FAILING = 1


def assert_right_results(rows, model):
    scored = [row for row in rows.where("id < 12").collect() if row.text is not None]
    texts = singles(row.text for row in scored)
    assert_same_scores([row.prediction.asDict() for row in scored], plain_scores(model, texts))


def copy_of(job, folder):
    return {**job, **{role: shutil.copytree(job[role], folder / role) for role in ("input", "output")}}


def test_keyed_output_is_up_to_date_and_takes_a_merge(spark, stores, tmp_path):
    job = copy_of(scenarios.keyed_job(stores), tmp_path)
    files = read(spark, job["output"]).inputFiles()
    # The first run brings the table to format 2, after which Delta no longer opens the old version.
    for _ in range(2):
        ran = sparkhf.score_table(**job, on_model_change="fail")
        assert (ran.rows, ran.to_score, ran.scored, ran.written, ran.version) == (ROWS, FAILING, 0, 0, 0)
    assert read(spark, job["output"]).inputFiles() == files
    # Release 0.1.0 looks for the format in the newest write.
    records = [json.loads(each.userMetadata)["sparkhf"] for each in history(spark, job["output"]) if each.userMetadata]
    assert [record["format"] for record in records] == [1, 2]
    assert records[0]["fingerprint"][:16] in read(spark, job["output"]).schema["prediction"].metadata["comment"]
    assert [(run.version, run.model, run.scored) for run in sparkhf.history(job["output"]).collect()] == [
        (0, records[0]["model"], None)
    ]

    edit(spark, job["input"], "UPDATE {t} SET text = 'not bad' WHERE id = 2")
    ran = sparkhf.score_table(**job)
    assert (ran.scored, ran.written, writes(spark, job["output"])[-1].operation) == (1, 1, "MERGE")
    assert_right_results(read(spark, job["output"]), job["model"])


def test_another_job_joins_an_output_of_format_1_and_sets_only_its_stale_result_to_null(spark, stores, tmp_path):
    job = copy_of(scenarios.keyed_job(stores), tmp_path)
    edit(spark, job["output"], "ALTER TABLE {t} ADD COLUMN note string", "UPDATE {t} SET note = 'seen'")
    before = read(spark, job["output"]).orderBy("id").collect()
    edit(spark, job["input"], "UPDATE {t} SET text = 'not bad' WHERE id = 2")
    sparkhf.score_table(**{**job, "model": stores / "models/tagger"}, output_column="names")
    after = read(spark, job["output"]).drop("names", "names_key").orderBy("id").collect()
    assert [(new.id, new.prediction, new.note) for old, new in zip(before, after, strict=True) if new != old] == [
        (2, None, "seen")
    ]
    assert sparkhf.score_table(**job).scored == 1


def test_keyless_flattened_output_with_spelled_out_defaults_is_up_to_date(spark, stores):
    job = scenarios.flattened_job(stores)
    ran = sparkhf.score_table(**job, on_model_change="fail")
    assert (ran.rows, ran.to_score, ran.scored, ran.written, ran.version) == (ROWS, FAILING, 0, 0, 0)
    results = "struct(mood_label AS label, mood_score AS score, mood_scores AS scores) AS prediction"
    assert_right_results(read(spark, job["output"]).selectExpr("*", results), job["model"])


def test_staging_table_of_a_stopped_run_is_published_under_any_name(spark, stores):
    job = scenarios.staged_job(stores)
    ran = sparkhf.score_table(**job, output_column="mood")
    assert (ran.rows, ran.to_score, ran.scored, ran.written) == (ROWS, FAILING, 0, ROWS)
    assert_right_results(read(spark, job["output"]).withColumnRenamed("mood", "prediction"), job["model"])
    assert not (stores / "staged_sparkhf_staging").exists()


def test_result_files_of_a_killed_runs_ranks_are_published(spark, stores):
    job = scenarios.ranks_job(stores)
    ran = sparkhf.score_table(**job, where="id < 12")
    assert (ran.rows, ran.to_score) == (ROWS - FAILING, 0)
    assert_right_results(spark.table(job["output"]), job["model"])
    assert not list(job["work_dir"].iterdir())


def test_prepared_tables_keep_their_label_names_and_are_still_prepares_own(spark, stores, tmp_path):
    output = shutil.copytree(stores / "moods", tmp_path / "moods")
    before = {split: read(spark, output / split) for split in ("train", "validation", "test")}
    assert [names_in_metadata(rows.schema["label"]) for rows in before.values()] == [MOODS] * 3
    rows_before = {split: sorted(rows.collect()) for split, rows in before.items()}
    again = sparkhf.prepare(stores / "moods.csv", output=output, label_names=MOODS, test_fraction=0.2)
    assert {split: sorted(read(spark, table).collect()) for split, table in again.tables.items()} == rows_before


def test_fix_for_some_inputs_scores_only_those_again(spark, stores, tmp_path, monkeypatch):
    rows = spark.createDataFrame([(0, "the film"), (1, "東京"), (2, "アメリカへ")], "id int, text string")
    # The texts are bytes, which the job takes as the UDF does.
    table = save(rows.selectExpr("id", "binary(text) AS text"), tmp_path / "in", feed=True)
    job = {"model": stores / "models/tagger", "input": table, "output": tmp_path / "out", "key": "id"}
    with monkeypatch.context() as as_in_first_release:
        as_in_first_release.setattr(TokenClassification, "corrected_inputs", property(lambda _: None, lambda *_: None))
        assert sparkhf.score_table(**job).scored == 3
    upgraded = sparkhf.score_table(**job)
    assert (upgraded.read, upgraded.scored, upgraded.written) == ("table", 1, 1)
