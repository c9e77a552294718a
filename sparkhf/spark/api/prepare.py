"""`sparkhf.prepare`. `make api` writes its parameters and their descriptions from the settings."""

from typing import Literal

from sparkhf.spark.api.declaring import Names, PathLike, TableLike, implemented_by
from sparkhf.spark.jobs.prepare.job import PrepareSummary, run_prepare


@implemented_by(run_prepare)
def prepare(
    input: TableLike,
    *,
    output: PathLike,
    header: Names = (),
    delimiter: str | None = None,
    encoding: str | None = None,
    subset: str | None = None,
    revision: str | None = None,
    token: str | None = None,
    column: Names = (),
    label: str = "label",
    stratify: bool = True,
    label_names: Names = (),
    validation_fraction: float | None = None,
    test_fraction: float = 0,
    seed: int = 42,
    decimal: Literal[".", ","] | None = None,
    work_dir: PathLike | None = None,
    overwrite: bool = False,
) -> PrepareSummary:
    """Turns a Hugging Face dataset, files or a DataFrame into Delta tables, one for each split.

    Args:
        input: A hub dataset's id, or a Parquet, JSON, CSV or TSV file, folder or pattern.
        output: A folder, for OUTPUT/train and so on; or a catalog name, for OUTPUT_train.
        header: Column names, for CSV files that have no header line.
        delimiter: Of CSV files; by default found among , ; | and tab.
        encoding: Of CSV files; by default found among utf-8, utf-16 and cp1252.
        subset: A hub dataset's configuration, such as cola.
        revision: A hub dataset's branch, tag or commit.
        token: A hub token; by default HF_TOKEN or the saved login.
        column: Columns whose equal values stay in one split; by default all text.
        label: The label column, which the splits are stratified by.
        stratify: False for rows with no classes, as for generation: no label is read.
        label_names: Names for the labels 0, 1, 2 and so on; by default the dataset's.
        validation_fraction: The share of train to split off; by default 0.1 if there is no such split.
        test_fraction: The share of train to split off for testing.
        seed: For the splits.
        decimal: The decimal mark of labels in CSV files.
        work_dir: A folder that all nodes share; on a cluster, for CSV and datasets.
        overwrite: Replace rows and drop columns of the tables that others wrote.

    Returns:
        The table and the number of rows of each split, and the labels.

    Raises:
        UsageError: A setting is wrong, or does not suit the model or the table. The message names the cure.

    Example:
        >>> summary = sparkhf.prepare("mail.csv", output="./mail", validation_fraction=0.2)
        >>> summary.tables["train"]
    """
