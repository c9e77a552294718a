"""Links the JARs of the platform tests into a folder: `python scripts/fetch_platform_jars.py FOLDER`.

They come from Maven Central or the user's mirror of it, and are kept in ~/.cache/sparkhf, since one has 640 MB.
"""

import sys
from pathlib import Path

from sparkhf.spark.cluster.delta_jars import Artifact, MavenRepository

CACHE = Path.home() / ".cache/sparkhf/platform-jars"
# These versions suit the Spark in constraints.txt, and its Hadoop.
JARS_BY_FOLDER = {
    "s3": [
        Artifact("org.apache.hadoop", "hadoop-aws", "3.4.2"),
        Artifact("software.amazon.awssdk", "bundle", "2.29.52"),
        Artifact("software.amazon.s3.analyticsaccelerator", "analyticsaccelerator-s3", "1.2.1"),
    ],
    "iceberg": [Artifact("org.apache.iceberg", "iceberg-spark-runtime-4.1_2.13", "1.12.0")],
}


def fetch(artifact: Artifact) -> Path:
    """Returns the JAR's path in the cache, and downloads it first if it is not there."""
    jar = CACHE / artifact.file_name
    if not jar.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial_jar = jar.with_suffix(".partial")
        partial_jar.write_bytes(MavenRepository(Path.home() / ".m2/settings.xml").download_jar(artifact))
        partial_jar.rename(jar)
    return jar


if __name__ == "__main__":
    for name, artifacts in JARS_BY_FOLDER.items():
        folder = Path(sys.argv[1], name)
        folder.mkdir(parents=True)
        for artifact in artifacts:
            (folder / artifact.file_name).symlink_to(fetch(artifact))
