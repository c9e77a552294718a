"""Datasets and files into Delta tables."""

import gzip
import json
from collections import Counter

import pytest

import sparkhf
from sparkhf import UsageError
from sparkhf.settings.training import PrepareSettings
from sparkhf.spark.io.label_metadata import names_in_metadata
from sparkhf.spark.io.output import Output
from sparkhf.spark.io.readers.for_prepare import read_splits
from sparkhf.spark.io.readers.listing import list_local_files
from sparkhf.spark.io.readers.reading import Reading
from sparkhf.spark.io.readers.splits import files_by_split
from sparkhf.spark.io.tables import Table
from sparkhf.spark.labels.stratify import SPLIT, with_split
from tests.helpers.training import labelled_dataset

ROWS = [('Good, "really"', 1), ("Naïve; dull", 0), ("007", None)]
CLEAN = 'text,label\n"Good, ""really""",1\nNaïve; dull,0\n007,\n'


def load(spark, path):
    return spark.read.format("delta").load(str(path))


def read(spark, folder, name, content, **settings):
    """Writes a file, and returns the rows that `prepare` reads from it."""
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    (folder / "scratch").mkdir()
    job = PrepareSettings(input=folder / name, output="o", **settings)
    splits, _ = read_splits(Reading(spark, lambda: folder / "scratch"), job)
    (rows,) = splits.values()
    return [tuple(row) for row in rows.select("text", "label").collect()]


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.csv", CLEAN, {}),
        ("A [1].CSV", "\ufeff" + CLEAN.replace("\n", "\r\n").replace("text,label", " Text , LABEL "), {}),
        ("a.csv", "Reviews, March\n,\n\n" + CLEAN.replace("\nN", "\n\n,\ntext,label\nN"), {}),
        ("a.csv", 'sep=;\ntext;label;\n"Good, ""really""";1;\n"Naïve; dull"; 0 \n007;N/A;\n', {}),
        ("a.tsv", 'label\ttext\n1\tGood, "really"\n0\tNaïve; dull\n\t007', {}),
        ("a.csv", CLEAN.partition("\n")[2], {"header": ["text", "label"]}),
        ("a.csv", CLEAN.encode("cp1252"), {}),
        ("a.csv", CLEAN.encode("utf-16"), {}),
        ("a.csv", CLEAN.encode("cp850"), {"encoding": "cp850"}),
        ("a.csv.gz", gzip.compress(CLEAN.encode()), {}),
        ("a {x}.jsonl", "\n\n".join(json.dumps({"text": text, "label": label}) for text, label in ROWS), {}),
        ("a.json", "\ufeff" + json.dumps([{"Text": text, "label": label} for text, label in ROWS], indent=1), {}),
    ],
    ids=range(12),
)
def test_file_as_people_save_it_gives_the_clean_rows(spark, tmp_path, name, content, settings):
    assert read(spark, tmp_path, name, content, **settings) == ROWS


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('text\tlabel\n"Stop," he said\t1\n"Why\t0\n', [('"Stop," he said', 1), ('"Why', 0)]),
        ('text,label\n"two\nlines",TRUE\nb,false\n', [("two\nlines", True), ("b", False)]),
        ("text;label\na;3,5\nb;4\n", [("a", 3.5), ("b", 4.0)]),
        ("text|label\na|.5\nb|NaN\n", [("a", 0.5), ("b", None)]),
        ("text,label\na,none\nb, 01\n", [("a", "none"), ("b", "01")]),
    ],
)
def test_quotes_and_types_of_labels(spark, tmp_path, content, expected):
    assert read(spark, tmp_path, "a.csv", content) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\na,1\nb, c,0\n", "Line 3 .* has 3 cell"),
        ("a.csv", 'text,label\na,1\n"b,0\nc,1\n', "row at line 3 .* Check its quotes"),
        ("a.csv", "text,labels\na,1\n", 'no header line with a column "label". Did you mean "labels"'),
        ("a.csv", "text,label,Text\n", '"text" twice'),
        ("a.csv", 'text,label\na,"1,5"\n', '"decimal"'),
        ("a.csv", b"text,label\n\x81\x8d,1\n", '"encoding"'),
        ("a.csv", "\n", "is empty"),
        ("a.jsonl", '{"text": "a"}\n{"text": oops}', "cannot be read as JSON: .*line 2 column 10"),
        ("a.parquet", "not parquet", "cannot be read"),
        ("a.xlsx", "", "is not of a type that sparkhf reads"),
    ],
)
def test_file_that_cannot_be_read_safely_names_the_cause(spark, tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(spark, tmp_path, name, content)


def test_splits_are_known_by_file_and_folder_names(tmp_path):
    names = ["train-00000-of-00002.parquet", "data/Train_part2.parquet", "dev_matched.parquet", "test/0.parquet"]
    for name in (*names, "README.md", ".cache/x.parquet"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    listing = list_local_files(str(tmp_path))
    assert [group.kind for group in listing.skipped] == [".md", "hidden"]
    found = {split: len(files) for split, files in files_by_split(listing.paths).items()}
    assert found == {"train": 2, "validation_matched": 1, "test": 1}
    (tmp_path / "latest.parquet").touch()
    with pytest.raises(UsageError, match=r"latest\.parquet\" tells no split"):
        files_by_split(list_local_files(str(tmp_path)).paths)


def test_splits_are_stratified_seeded_and_keep_duplicates_together(spark):
    rows = spark.range(1000).selectExpr("id", "string(id % 900) AS text", "if(id % 900 < 20, 'rare', 'usual') AS label")

    def split(rows, seed, label="label"):
        marked = with_split(rows, rows[label], [rows.text], {"validation": 0.1, "test": 0.25}, seed)
        return {row.id: (row.label, row[SPLIT]) for row in marked.collect()}

    first = split(rows, 1)
    counts = Counter(first.values())
    assert (counts["rare", "validation"], counts["rare", "test"], len(first)) == (4, 10, 1000)
    assert (counts["usual", "validation"], counts["usual", "test"]) == pytest.approx((96, 240), abs=1)
    assert all(first[number] == first[number + 900] for number in range(100))
    assert split(rows.orderBy("text").repartition(3), 1) == first != split(rows, 2)
    by_set = Counter(name for _, name in split(rows.selectExpr("*", "array(id % 900) AS tags"), 1, "tags").values())
    assert (by_set["validation"], by_set["test"]) == pytest.approx((100, 250), rel=0.25)
    by_amount = split(rows.where("id < 900").selectExpr("*", "id / 7 AS amount"), 1, "amount")
    assert Counter(n // 90 for n, (_, name) in by_amount.items() if name == "validation") == dict.fromkeys(range(10), 9)


def test_saved_dataset_keeps_its_label_names_and_is_replaced_only_by_prepare(spark, tiny, tmp_path):
    dataset = labelled_dataset()
    dataset.save_to_disk(tmp_path / "saved")
    settings = {"output": tmp_path / "out", "work_dir": tmp_path / "work"}
    done = sparkhf.prepare(tmp_path / "saved", **settings)
    assert (done.rows, done.labels) == ({"train": 36, "test": 1, "validation": 4}, ["no", "yes", "maybe"])
    tables = {split: load(spark, path) for split, path in done.tables.items()}
    assert all(names_in_metadata(rows.schema["label"]) == done.labels for rows in tables.values())
    assert sorted(tables["train"].union(tables["validation"]).toPandas().text) == sorted(dataset["train"]["text"])
    assert not list((tmp_path / "work").iterdir())

    with pytest.raises(UsageError, match="did not write with infer"):
        sparkhf.score_table(tiny.make(), input=tables["test"], output=done.tables["train"])
    with pytest.raises(UsageError, match="is the input"):
        sparkhf.prepare(done.tables["train"], **settings)
    with pytest.raises(UsageError, match="is a Delta table"):
        sparkhf.prepare(tmp_path / "out", output=tmp_path / "again")
    with pytest.raises(UsageError, match="its own test split"):
        sparkhf.prepare(tmp_path / "saved", test_fraction=0.1, **settings)
    with pytest.raises(UsageError, match='"delimiter" applies only to CSV'):
        sparkhf.prepare(tmp_path / "saved", delimiter=";", **settings)
    with pytest.raises(UsageError, match="out/train"):
        sparkhf.evaluate(tiny.make(), input=tmp_path / "out")
    assert sparkhf.prepare(tmp_path / "saved", subset="", validation_fraction=0.5, **settings).rows["train"] == 20


def test_csv_into_catalog_tables_with_given_names(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mail.csv").write_text("Mail body,label\n" + "".join(f"mail {n},{n % 2}\n" for n in range(20)))
    done = sparkhf.prepare("mail.csv", output="mail", label_names=["ham", "spam"])
    assert (done.tables["validation"], done.rows) == ("mail_validation", {"train": 18, "validation": 2})
    assert names_in_metadata(spark.table("mail_train").schema["label"]) == ["ham", "spam"]
    assert sorted(row.label for row in spark.table("mail_validation").collect()) == [0, 1]
    assert "lives in memory" in done.warnings[0]
    assert [path.name for path in tmp_path.iterdir()] == ["mail.csv"]


def test_rows_with_no_label_are_split_unstratified(spark, tmp_path):
    (tmp_path / "notes.csv").write_text("Notes\n\ntext;id\n" + "".join(f"note {n};{n}\n" for n in range(20)))
    summary = sparkhf.prepare(tmp_path / "notes.csv", output=tmp_path / "notes", stratify=False)
    assert (summary.rows, summary.labels) == ({"train": 18, "validation": 2}, [])


@pytest.mark.parametrize("by_name", [False, True])
def test_split_that_a_run_no_longer_has_is_removed_unless_someone_edited_it(spark, tmp_path, by_name):
    rows = spark.range(20).selectExpr("concat('mail ', id) AS text", "id % 2 AS label")
    output = "stale" if by_name else str(tmp_path / "stale")
    tables = sparkhf.prepare(rows, output=output, test_fraction=0.2, stratify=False).tables
    old_test = Table(spark, tables["test"])
    if by_name:
        # This table's name starts alike, but it is the training split of another output.
        Output(spark, "stale_v2_train").replace(rows, {"job": "prepare", "split": "train"})
    else:
        old_test.run_sql("INSERT INTO", "VALUES ('mine', 1)")
        with pytest.raises(UsageError, match=r"stale/test is from an earlier run.*--overwrite"):
            sparkhf.prepare(rows, output=output, stratify=False)

    again = sparkhf.prepare(rows, output=output, stratify=False, overwrite=not by_name)
    assert again.rows == {"train": 18, "validation": 2}
    assert any(f"{old_test.name} is removed" in warning for warning in again.warnings)
    assert not Table(spark, old_test.name).exists
    assert not by_name or spark.table("stale_v2_train").count() == 20
