"""`sparkhf.history`. `make api` writes its parameters and their descriptions from the settings."""

from pyspark.sql import DataFrame

from sparkhf.spark.api.declaring import PathLike, implemented_by
from sparkhf.spark.jobs.history import run_history


@implemented_by(run_history)
def history(
    output: PathLike,
) -> DataFrame:
    """Shows what each run of `score_table` has published to a table, as far as its Delta history reaches back.

    This is the job behind `sparkhf history`.

    Args:
        output: The table that was scored into: a catalog name, or a path.

    Returns:
        A row for each run and prediction, the oldest first: its time and model, the rows that it scored, reused and
        failed on, its seconds, tokens and warnings, and the share of each label.

    Raises:
        UsageError: There is no such table, or the scoring job has not written it.

    Example:
        >>> sparkhf.history("tickets_enriched").select("time", "prediction", "scored", "label_shares").show()
    """
