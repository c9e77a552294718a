"""No line of a CSV or TSV file is lost or joined to another in silence."""

import csv
import io

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkhf import UsageError
from sparkhf.settings.files import CsvSettings
from sparkhf.spark.io.readers.csv_layout import ExpectedColumn
from sparkhf.spark.io.readers.delimited import CsvFile, convert_file

REVIEWS = ['"Best buy ever', "works well", 'the screen is 27"']
ONE_COLUMN = "text\n" + "\n".join(REVIEWS)


def read(folder, name, content, **settings):
    """Returns the texts that are read from a file with this content, and the warnings."""
    (folder / name).write_text(content, newline="")
    _, warnings = convert_file(
        CsvFile(name, folder / name), CsvSettings(**settings), ExpectedColumn("text", "column"), folder / "rows"
    )
    table = pq.read_table(folder / "rows")
    return table[[name.lower() for name in table.column_names].index("text")].to_pylist(), warnings


def with_ids(delimiter):
    return "\n".join(
        f"{number}{delimiter}{text}" for number, text in zip(["id", 1, 2, 3], ["text", *REVIEWS], strict=True)
    )


@pytest.mark.parametrize(
    ("name", "content", "settings", "expected"),
    [
        ("a.tsv", with_ids("\t"), {}, REVIEWS),
        ("a.tsv", 'id\ttext\n1\t"two\nlines"\n', {}, ["two\nlines"]),
        ("a.tsv", ONE_COLUMN, {"quoting": False}, REVIEWS),
        ("a.tsv", ONE_COLUMN, {"quoting": True}, ["Best buy ever\nworks well\nthe screen is 27"]),
        ("a.tsv", 'text\n"Great" film\n', {}, ['"Great" film']),
        ("a.csv", with_ids(","), {"quoting": False}, REVIEWS),
        ("a.csv", "text\ncall, text, or email us\n", {}, ["call, text, or email us"]),
        ("a.csv", "text\ngood\ncall, text, or email us\nbad\n", {}, ["good", "call, text, or email us", "bad"]),
        ("a.csv", "text\nText\ntext\n", {}, ["Text", "text"]),
        ("a.csv", "text\ncall, text, or mail\na, b, c\n", {"header": "text"}, ["call, text, or mail", "a, b, c"]),
        ("a.csv", "Text\n\nid,text\n1,good\n", {}, ["good"]),
    ],
)
def test_each_line_is_the_row_that_was_meant(tmp_path, name, content, settings, expected):
    assert read(tmp_path, name, content, **settings) == (expected, [])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", ONE_COLUMN, 'A quote at line 2 .* Set "quoting"'),
        ("a.csv", "text\ncall, text, or mail\na, b, c\n", "Line 1 .* may be its header, and so may line 2"),
    ],
)
def test_ambiguous_file_names_the_line_and_the_setting(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (with_ids(","), "A quote at line 2"),
        ("id,text\n1,a\nID,Text\n2,b\n", "1 line(s) of"),
        ("id,body\n1,good\n2,text\n3,bad\n", "2 line(s) above it"),
    ],
)
def test_line_that_could_have_been_a_row_gets_a_warning(tmp_path, content, warning):
    assert warning in read(tmp_path, "a.csv", content)[1][0]


@given(
    st.lists(st.lists(st.sampled_from(["text", "a", ", ", '"', ";", "\n", "|"]), min_size=1, max_size=5), min_size=1),
    st.booleans(),
)
def test_what_pythons_writer_saves_is_read_back_or_refused(tmp_path_factory, texts, has_ids):
    texts = [f"a{''.join(parts)}" for parts in texts]
    rows = [[number, text] if has_ids else [text] for number, text in enumerate(["text", *texts])]
    csv.writer(content := io.StringIO()).writerows(rows)
    try:
        found, _ = read(tmp_path_factory.mktemp("csv"), "a.csv", content.getvalue())
    except UsageError as error:
        assert "may be its header" in str(error)
    else:
        assert found == texts
