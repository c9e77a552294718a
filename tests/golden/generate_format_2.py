"""Writes an output table of format 2, and a run log, into tests/golden/format-2. That folder never changes.

The tables are made from the input and the models of tests/golden/0.1.0: python -m tests.golden.generate_format_2
"""

import shutil
import tarfile
from pathlib import Path

import sparkhf
from tests.golden import scenarios
from tests.helpers.spark.tables import edit

# Tables record their paths, so this one says nothing about the machine.
STORES = Path("/tmp/sparkhf-golden")
GOLDEN = Path(__file__).parent


def main():
    with tarfile.open(GOLDEN / "0.1.0/stores.tar.xz") as archive:
        archive.extractall(STORES, filter="data")
    first_job, second_job = scenarios.shared_jobs(STORES)
    sparkhf.score_table(**first_job)
    add_note = ["ALTER TABLE {t} ADD COLUMN note string", "UPDATE {t} SET note = 'seen'"]
    edit(sparkhf.spark_session(), first_job["output"], *add_note)
    sparkhf.score_table(**second_job)
    (GOLDEN / "format-2").mkdir()
    with tarfile.open(GOLDEN / "format-2/stores.tar.xz", "w:xz") as archive:
        for table in (first_job["output"], first_job["run_log"]):
            archive.add(table, table.name)
    shutil.rmtree(STORES)


if __name__ == "__main__":
    main()
