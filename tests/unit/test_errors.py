"""A message shows a URI without its password, and any other URI as it is."""

import pytest

from sparkhf.errors import without_password


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("s3a://key:secret@lake/in cannot be reached", "s3a://***@lake/in cannot be reached"),
        ("s3a://key:se/cr+et@lake/in", "s3a://***@lake/in"),
        ("postgresql://me:1234@host:5432/mlflow", "postgresql://***@host:5432/mlflow"),
        ("postgresql://me:p@ss@host/mlflow", "postgresql://***@host/mlflow"),
        ("postgresql://me@server:secret@host/mlflow", "postgresql://***@host/mlflow"),
        ("sftp://me:secret@host/me@example.com", "sftp://***@host/me@example.com"),
        ("from ftp://a:b@one to ftp://c:d@two", "from ftp://***@one to ftp://***@two"),
    ],
)
def test_password_is_masked_whole(text, masked):
    assert without_password(text) == masked


@pytest.mark.parametrize(
    "text",
    [
        "hdfs://namenode:8020/user/me@example.com/work",
        "abfss://container@account.dfs.core.windows.net/work",
        "abfss://container@account.dfs.core.windows.net:443/me@example.com",
        "http://127.0.0.1:5000 has no models:/spam@champion",
    ],
)
def test_uri_without_a_password_is_unchanged(text):
    assert without_password(text) == text
