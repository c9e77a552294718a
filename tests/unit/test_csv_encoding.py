"""A CSV file's encoding is told by its bytes, whatever its text says."""

import pytest

from sparkhf.errors import UsageError
from sparkhf.spark.io.readers.delimited import CsvFile, _encoding_of

TEXTS = {
    "starts like an Arrow file": "ARROW1,text\n1,café crème\n",
    "starts like a GIF": "GIF89a frames\ntext\nSchöne Grüße\n",
    "holds a page in cp1252": "id,text\n1,<meta charset=windows-1252><p>café crème</p>\n",
    "holds a page in UTF-8": "id,text\n1,<meta charset=utf-8><p>café crème</p>\n",
    "has control characters": "id\x01text\n1\x01\x1b[31mdéjà vu\x1b[0m\n",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("case", TEXTS)
def test_file_is_decoded_to_the_text_that_was_saved(case, encoding, tmp_path):
    file = tmp_path / "rows.csv"
    file.write_text(TEXTS[case], encoding=encoding)
    assert file.read_text(encoding=_encoding_of(CsvFile(file.name, file))) == TEXTS[case]


def test_image_with_the_name_of_a_csv_file_is_refused(tmp_path):
    file = tmp_path / "rows.csv"
    file.write_bytes(b"\xff\xd8\xff\xe0\x00\x10JFIF\x00")
    with pytest.raises(UsageError, match=r"rows\.csv is not a text file"):
        _encoding_of(CsvFile(file.name, file))
