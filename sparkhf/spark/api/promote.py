"""`sparkhf.promote`. `make api` writes its parameters and their descriptions from the settings."""

from typing import Literal

from sparkhf.spark.api.declaring import Names, TableLike, implemented_by
from sparkhf.spark.jobs.promote import Promotion, run_promote


@implemented_by(run_promote)
def promote(
    model: str,
    *,
    column: Names = ("text",),
    label: str = "label",
    label_names: Names = (),
    problem: Literal["classification", "multi-label", "regression"] | None = None,
    minus_one: Literal["auto", "unlabelled", "label"] = "auto",
    positive_label: str | int | None = None,
    version: int | None = None,
    alias: str = "champion",
    validation: TableLike | None = None,
    metric: str = "loss",
    min_improvement: float = 0,
    required_score: float | None = None,
    trust_remote_code: bool = False,
    force: bool = False,
    rollback: bool = False,
) -> Promotion:
    """Moves an alias of a registered model to a version, if that version beats the one that has the alias now.

    Both are measured on the same rows. The rows, columns and metric default to those that the version was trained with.

    Args:
        model: The registered model's name, or a URI such as models:/name/3.
        column: The column to read, or two for a pair of texts; if it is left out, the task's usual name is taken.
        label: The column of labels, scores or target texts; if it is left out, the task's usual name is taken.
        label_names: Names for the labels 0, 1, 2 and so on.
        problem: The kind of a classifier's labels; by default it is read from the column's type.
        minus_one: What the label -1 means; "auto" is unlabelled, unless other labels are negative too.
        positive_label: The class that f1, precision, recall and "threshold" are about; by default the one that is saved
            with the model, or else the second of two.
        version: The version to promote; by default the newest.
        alias: The alias to move.
        validation: The table to compare on; by default the rows that the version was validated on.
        metric: The metric to compare by; if it is left out, the one that the version was trained with.
        min_improvement: By how much the version must be better to get the alias.
        required_score: What "metric" must reach for the alias to move, even if no version has it yet; a ceiling where
            lower is better.
        trust_remote_code: Run the Python code that comes with the models.
        force: Move the alias without comparing.
        rollback: Give the alias back to the version that had it before.

    Returns:
        Whether the alias moved, and the two versions' scores.

    Raises:
        UsageError: A setting is wrong, or does not suit the model or the table. The message names the cure.

    Example:
        >>> sparkhf.promote("spam", version=3, alias="champion").promoted
        >>> sparkhf.promote("spam", rollback=True)
    """
