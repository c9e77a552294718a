"""What `make test-oldest` and `make test-17.3` run of documents."""

import pytest

from tests.helpers.spark.document_index import check_local_folder


@pytest.mark.long
def test_folder_is_indexed_and_searched(spark, tiny, tmp_path):
    check_local_folder(spark, tiny, tmp_path / "documents", tmp_path / "index")
