"""How the output's rows lie in its files: the settings "deletion_vectors" and "cluster_by_key"."""

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame

from sparkhf.errors import UsageError, first_line, quote_names
from sparkhf.log import logger
from sparkhf.spark.cluster.planning import Planner
from sparkhf.spark.io.columns import have_same_names
from sparkhf.spark.io.output import Output
from sparkhf.spark.jobs.infer.layout import OutputLayout

DELETION_VECTORS = "delta.enableDeletionVectors"


def requested_properties(layout: OutputLayout) -> dict[str, str]:
    """Returns the table properties that the settings ask for."""
    return {DELETION_VECTORS: "true"} if layout.settings.deletion_vectors else {}


def check_clustering(output: Output, layout: OutputLayout) -> None:
    """Raises UsageError if "cluster_by_key" would undo how the output's owner has laid it out."""
    if not (layout.settings.cluster_by_key and output.delta):
        return
    if partition_columns := output.detail.partitionColumns:
        raise UsageError(
            f"{output.name} is partitioned by {quote_names(partition_columns)}, and Delta cannot also cluster it. "
            'Leave out "cluster_by_key".'
        )
    if output.clustering_columns and not _is_clustered_by_key(output, layout):
        raise UsageError(
            f'{output.name} is clustered by {quote_names(output.clustering_columns)}. Leave out "cluster_by_key", or '
            "first run ALTER TABLE ... CLUSTER BY NONE."
        )


def _is_clustered_by_key(output: Output, layout: OutputLayout) -> bool:
    return have_same_names(output.clustering_columns, layout.settings.key)


def arrange_rows(changes: DataFrame, layout: OutputLayout, planner: Planner) -> DataFrame:
    """Returns the changes as new files should get them: with "cluster_by_key", a range of keys in each."""
    if not layout.settings.cluster_by_key:
        return changes
    ranges = changes if planner.is_small else changes.repartitionByRange(*layout.id_names)
    return ranges.sortWithinPartitions(*layout.id_names)


def apply_storage_settings(output: Output, layout: OutputLayout) -> list[str]:
    """Gives the output the property and the clustering that the settings ask for, each in a commit if it lacks them.

    Returns a warning if Delta refuses the clustering.
    """
    settings = layout.settings
    if settings.deletion_vectors and output.detail.properties.get(DELETION_VECTORS) != "true":
        logger.info(f"Turning on deletion vectors for {output.name}. All its readers must support them from now on.")
    output.set_needed_properties(requested_properties(layout))
    if not settings.cluster_by_key or _is_clustered_by_key(output, layout):
        return []
    try:
        output.cluster_by([name.replace("`", "") for name in settings.key], layout.schema.names)
    except (PySparkException, Py4JJavaError) as error:
        return [
            f'"cluster_by_key" sorts the rows that are added to {output.name}, but OPTIMIZE will not keep that order, '
            f"since Delta refuses to cluster the table: {first_line(error)}"
        ]
    logger.info(f"{output.name} is now clustered by its key, which all its writers must support.")
    return []
