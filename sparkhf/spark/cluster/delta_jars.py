"""Fetches the Delta JARs that suit the installed Spark, from Maven Central or its mirror.

`--packages` would resolve them too, but it ignores the user's Maven mirror, and brings second copies of the Hadoop,
Parquet and Jackson libraries that Spark already has.
"""

import hashlib
import os
import re
from base64 import b64encode
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple
from urllib.request import Request, urlopen
from xml.etree import ElementTree

from sparkhf.errors import UsageError

MAVEN_CENTRAL = "https://repo.maven.apache.org/maven2"
# For each minor version of Spark, this gives the name of Delta's artifact and its versions, the best first.
DELTA_RELEASES = {
    "3.5": ("delta-spark_2.12", ("3.3.3", "3.3.2", "3.3.1", "3.2.1")),
    "4.0": ("delta-spark_4.0_2.13", ("4.4.1", "4.4.0", "4.3.1", "4.1.0")),
    "4.1": ("delta-spark_4.1_2.13", ("4.4.1", "4.4.0", "4.3.1", "4.1.0")),
    "4.2": ("delta-spark_4.2_2.13", ("4.4.1", "4.4.0")),
}
# Later versions of Delta need Spark 3.5.3.
EARLY_SPARK_VERSIONS = ("3.5.0", "3.5.1", "3.5.2")
EARLY_DELTA_VERSION = "3.2.0"
# Delta needs the JARs of these Maven groups, and Spark lacks them.
DEPENDENCY_GROUPS = ("io.delta", "io.unitycatalog")
# This file lies beside the fetched JARs and names them, Delta's main JAR first.
LISTING_FILE = "delta-jars.txt"


class Artifact(NamedTuple):
    """The Maven coordinates of a JAR."""

    group: str
    name: str
    version: str

    @property
    def path(self) -> str:
        """The path of the artifact's files in a repository, without an extension such as ".jar" or ".pom"."""
        return f"{self.group.replace('.', '/')}/{self.name}/{self.version}/{self.name}-{self.version}"

    @property
    def file_name(self) -> str:
        return f"{self.name}-{self.version}.jar"


class MavenRepository:
    """Downloads from Maven Central, or from the mirror of it that Maven's settings.xml names.

    Attributes:
        url: The repository's address, without a final slash.
        login: The mirror's user name and password, encoded for HTTP basic authentication, or None.
    """

    def __init__(self, settings_file: Path) -> None:
        self.url = MAVEN_CENTRAL
        self.login = None
        if not settings_file.exists():
            return
        try:
            settings = ElementTree.parse(settings_file)
        except ElementTree.ParseError as error:
            raise UsageError(f"{settings_file} is not valid XML: {error}.") from None
        mirrors = [mirror for mirror in settings.iterfind("{*}mirrors/{*}mirror") if _is_mirror_of_central(mirror)]
        if not mirrors:
            return
        # As in Maven, a mirror of "central" by name comes before a mirror of everything.
        mirror = min(mirrors, key=lambda mirror: _child_text(mirror, "mirrorOf") != "central")
        self.url = _child_text(mirror, "url").rstrip("/")
        for server in settings.iterfind("{*}servers/{*}server"):
            if _child_text(server, "id") == _child_text(mirror, "id"):
                credentials = f"{_child_text(server, 'username')}:{_child_text(server, 'password')}"
                self.login = b64encode(credentials.encode()).decode()

    def download_with_dependencies(self, artifact: Artifact) -> dict[str, bytes]:
        """Returns the content of the artifact's JAR, followed by those of its dependencies, by file name."""
        jars = {}
        # As in Maven, the version of a dependency that is nearest to the root wins.
        required = {artifact.name: artifact}
        while pending := [each for each in required.values() if each.file_name not in jars]:
            for pending_artifact in pending:
                jars[pending_artifact.file_name] = self.download_jar(pending_artifact)
                for dependency in self._read_dependencies(pending_artifact):
                    required.setdefault(dependency.name, dependency)
        return jars

    def download_jar(self, artifact: Artifact) -> bytes:
        """Returns the content of a JAR. Raises OSError if it does not match the repository's checksum."""
        jar = self._download(f"{artifact.path}.jar")
        checksum = hashlib.sha1(jar).hexdigest().encode()
        if checksum not in self._download(f"{artifact.path}.jar.sha1"):
            raise OSError(f"{artifact.file_name} does not match its checksum")
        return jar

    def _read_dependencies(self, artifact: Artifact) -> Iterator[Artifact]:
        """Yields the direct dependencies that the artifact needs at run time, and that Spark does not have."""
        pom = ElementTree.fromstring(self._download(f"{artifact.path}.pom"))
        for entry in pom.iterfind("{*}dependencies/{*}dependency"):
            dependency = Artifact(
                group=_child_text(entry, "groupId"),
                name=_child_text(entry, "artifactId"),
                version=_child_text(entry, "version"),
            )
            if dependency.group in DEPENDENCY_GROUPS and _child_text(entry, "scope") in ("", "compile", "runtime"):
                yield dependency

    def _download(self, path: str) -> bytes:
        request = Request(f"{self.url}/{path}")
        if self.login:
            request.add_unredirected_header("Authorization", f"Basic {self.login}")
        with urlopen(request, timeout=120) as response:
            return response.read()


def _child_text(element: ElementTree.Element, tag: str) -> str:
    """Returns the text of a child element, or "" if it is absent. Maven's `${env.NAME}` is filled in."""
    text = element.findtext(f"{{*}}{tag}", "").strip()
    return re.sub(r"\$\{env\.(\w+)\}", lambda match: os.environ.get(match[1], ""), text)


def _is_mirror_of_central(mirror: ElementTree.Element) -> bool:
    patterns = {pattern.strip() for pattern in _child_text(mirror, "mirrorOf").split(",")}
    return "!central" not in patterns and bool(patterns & {"central", "*", "external:*"})


def compatible_artifacts(spark_version: str) -> list[Artifact]:
    """Returns the Delta builds that suit this Spark. The version of the installed delta-spark package comes first."""
    minor_version = ".".join(spark_version.split(".")[:2])
    if minor_version not in DELTA_RELEASES:
        raise UsageError(
            f"sparkhf knows no Delta build for Spark {minor_version}, only for Spark {', '.join(DELTA_RELEASES)}."
        )
    name, versions = DELTA_RELEASES[minor_version]
    if spark_version in EARLY_SPARK_VERSIONS:
        versions = (EARLY_DELTA_VERSION,)
    try:
        installed_version = metadata.version("delta-spark")
    except metadata.PackageNotFoundError:
        installed_version = None
    installed_first = sorted(versions, key=lambda version: version != installed_version)
    return [Artifact("io.delta", name, version) for version in installed_first]


def list_fetched_jars(folder: Path) -> list[Path]:
    """Returns the JARs that `fetch` put in the folder, or an empty list if any of them is gone."""
    listing = folder / LISTING_FILE
    if not listing.exists():
        return []
    jars = [folder / name for name in listing.read_text().split()]
    return jars if all(jar.exists() for jar in jars) else []


def fetch(folder: Path, spark_version: str) -> list[Path]:
    """Returns the paths of Delta's JARs in `folder`.

    Unless the folder has a Delta that suits this Spark, the best version that the repository has is downloaded first.
    """
    artifacts = compatible_artifacts(spark_version)
    present_jars = list_fetched_jars(folder)
    if present_jars and present_jars[0].name in [artifact.file_name for artifact in artifacts]:
        return present_jars
    repository = MavenRepository(Path.home() / ".m2" / "settings.xml")
    failures = []
    for artifact in artifacts:
        try:
            jars = repository.download_with_dependencies(artifact)
        except (OSError, ElementTree.ParseError) as error:
            failures.append(f"{artifact.version}: {error}")
            continue
        folder.mkdir(parents=True, exist_ok=True)
        for outdated_jar in present_jars:
            outdated_jar.unlink()
        for name, content in jars.items():
            (folder / name).write_bytes(content)
        (folder / LISTING_FILE).write_text("\n".join(jars))
        return list_fetched_jars(folder)
    raise UsageError(
        f"No version of {artifacts[0].name} could be fetched from {repository.url} ({'; '.join(failures)}). "
        "If you use a Maven mirror, name it in ~/.m2/settings.xml."
    )
