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
    quoting: bool | None = None,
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
        input: A hub dataset's id; a Parquet, JSON or CSV file, folder or pattern; schema.table; or a DataFrame.
        output: A folder, for OUTPUT/train and so on; or a catalog name, for OUTPUT_train and so on.
        header: The column names, for CSV files that have no header line.
        delimiter: The delimiter of CSV files; by default it is found among comma, semicolon, pipe and tab.
        encoding: The encoding of CSV files; by default it is found among utf-8, utf-16 and cp1252.
        quoting: Whether a double quote at the start of a cell in a CSV file opens a quoted cell; by default it does,
            except in a TSV file that has a row on each line without that.
        subset: A hub dataset's configuration, such as cola.
        revision: A hub dataset's branch, tag or commit.
        token: A Hugging Face hub token; by default HF_TOKEN or the saved login.
        column: Rows with equal values in these columns stay in one split; by default all text columns count.
        label: The label column, by which the splits are stratified.
        stratify: Set it to false for rows that have no classes, as for generation; no label is read then.
        label_names: Names for the labels 0, 1, 2 and so on; by default the dataset's.
        validation_fraction: The share of the training rows to split off; by default 0.1 if there is no validation
            split.
        test_fraction: The share of the training rows to split off for testing.
        seed: The seed for the splits.
        decimal: The decimal mark of the labels in CSV files.
        work_dir: The path or URI of a folder that all nodes share; on a cluster, CSV and hub input need one.
        overwrite: Allow the run to replace rows and drop columns that others wrote.

    Returns:
        The table and the number of rows of each split, and the labels.

    Raises:
        UsageError: A setting is wrong, or does not suit the model or the table. The message names the cure.

    Example:
        >>> summary = sparkhf.prepare("mail.csv", output="./mail", validation_fraction=0.2)
        >>> summary.tables["train"]
    """
