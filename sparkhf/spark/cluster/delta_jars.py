"""Fetches the Delta JARs that suit the installed Spark, from Maven Central or its mirror.

`--packages` would resolve them too, but it ignores the user's Maven mirror, and brings second copies of the Hadoop,
Parquet and Jackson libraries that Spark already has.
"""

import hashlib
import os
import re
from base64 import b64encode
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple
from urllib.request import Request, urlopen
from xml.etree import ElementTree

from sparkhf.errors import UsageError

CENTRAL = "https://repo.maven.apache.org/maven2"
# For each Spark, the Delta artifact and its versions, the best first.
RELEASES = {
    "3.5": ("delta-spark_2.12", ("3.3.3", "3.3.2", "3.3.1", "3.2.1")),
    "4.0": ("delta-spark_4.0_2.13", ("4.4.1", "4.4.0", "4.3.1", "4.1.0")),
    "4.1": ("delta-spark_4.1_2.13", ("4.4.1", "4.4.0", "4.3.1", "4.1.0")),
    "4.2": ("delta-spark_4.2_2.13", ("4.4.1", "4.4.0")),
}
# Later Deltas need Spark 3.5.3.
EARLY_SPARKS = ("3.5.0", "3.5.1", "3.5.2")
EARLY_DELTA = "3.2.0"
# The groups whose JARs Delta needs and Spark lacks.
GROUPS = ("io.delta", "io.unitycatalog")
LISTING = "delta-jars.txt"


class Artifact(NamedTuple):
    group: str
    name: str
    version: str

    @property
    def path(self) -> str:
        return f"{self.group.replace('.', '/')}/{self.name}/{self.version}/{self.name}-{self.version}"


class Repository:
    """Maven Central, or the mirror of it that Maven's settings name, with that mirror's login."""

    def __init__(self, settings_file: Path) -> None:
        self.url = CENTRAL
        self.login = None
        if not settings_file.exists():
            return
        try:
            settings = ElementTree.parse(settings_file)
        except ElementTree.ParseError as error:
            raise UsageError(f"{settings_file} is not valid XML: {error}.") from None
        mirrors = [mirror for mirror in settings.iterfind("{*}mirrors/{*}mirror") if _mirrors_central(mirror)]
        if not mirrors:
            return
        # As in Maven, a mirror of "central" by name comes before one of everything.
        mirror = min(mirrors, key=lambda mirror: _text(mirror, "mirrorOf") != "central")
        self.url = _text(mirror, "url").rstrip("/")
        for server in settings.iterfind("{*}servers/{*}server"):
            if _text(server, "id") == _text(mirror, "id"):
                self.login = b64encode(f"{_text(server, 'username')}:{_text(server, 'password')}".encode()).decode()

    def read(self, path: str) -> bytes:
        request = Request(f"{self.url}/{path}")
        if self.login:
            request.add_unredirected_header("Authorization", f"Basic {self.login}")
        with urlopen(request, timeout=120) as response:
            return response.read()

    def jars(self, wanted: Artifact) -> dict[str, bytes]:
        """The artifact's JAR and those of its dependencies, by file name."""
        jars = {}
        queue = {wanted.name: wanted}
        while waiting := [artifact for artifact in queue.values() if _file_name(artifact) not in jars]:
            for artifact in waiting:
                jar = jars[_file_name(artifact)] = self.read(f"{artifact.path}.jar")
                if hashlib.sha1(jar).hexdigest().encode() not in self.read(f"{artifact.path}.jar.sha1"):
                    raise OSError(f"{_file_name(artifact)} does not match its checksum")
                pom = ElementTree.fromstring(self.read(f"{artifact.path}.pom"))
                for entry in pom.iterfind("{*}dependencies/{*}dependency"):
                    needed = Artifact(*(_text(entry, tag) for tag in ("groupId", "artifactId", "version")))
                    if needed.group in GROUPS and _text(entry, "scope") in ("", "compile", "runtime"):
                        queue.setdefault(needed.name, needed)
        return jars


def _file_name(artifact: Artifact) -> str:
    return f"{artifact.name}-{artifact.version}.jar"


def _text(element: ElementTree.Element, tag: str) -> str:
    text = element.findtext(f"{{*}}{tag}", "").strip()
    return re.sub(r"\$\{env\.(\w+)\}", lambda match: os.environ.get(match[1], ""), text)


def _mirrors_central(mirror: ElementTree.Element) -> bool:
    patterns = {pattern.strip() for pattern in _text(mirror, "mirrorOf").split(",")}
    return "!central" not in patterns and bool(patterns & {"central", "*", "external:*"})


def candidates(spark_version: str) -> list[Artifact]:
    """The Delta builds for this Spark, that of the installed delta-spark package first."""
    minor = ".".join(spark_version.split(".")[:2])
    if minor not in RELEASES:
        raise UsageError(f"sparkhf knows no Delta build for Spark {minor}, only for Spark {', '.join(RELEASES)}.")
    name, versions = RELEASES[minor]
    if spark_version in EARLY_SPARKS:
        versions = (EARLY_DELTA,)
    try:
        installed = version("delta-spark")
    except PackageNotFoundError:
        installed = None
    return [Artifact("io.delta", name, each) for each in sorted(versions, key=lambda each: each != installed)]


def listed(folder: Path) -> list[Path]:
    """The JARs that `fetch` put in the folder, if they are all still there."""
    listing = folder / LISTING
    jars = [folder / name for name in listing.read_text().split()] if listing.exists() else []
    return jars if all(jar.exists() for jar in jars) else []


def fetch(folder: Path, spark_version: str) -> list[Path]:
    """Puts the best Delta that can be had into the folder, unless one for this Spark is there."""
    wanted = candidates(spark_version)
    present = listed(folder)
    if present and present[0].name in map(_file_name, wanted):
        return present
    repository = Repository(Path.home() / ".m2" / "settings.xml")
    failures = []
    for artifact in wanted:
        try:
            jars = repository.jars(artifact)
        except (OSError, ElementTree.ParseError) as error:
            failures.append(f"{artifact.version}: {error}")
            continue
        folder.mkdir(parents=True, exist_ok=True)
        for outdated in present:
            outdated.unlink()
        for name, content in jars.items():
            (folder / name).write_bytes(content)
        (folder / LISTING).write_text("\n".join(jars))
        return listed(folder)
    raise UsageError(
        f"No version of {wanted[0].name} could be fetched from {repository.url} ({'; '.join(failures)}). "
        "If you use a Maven mirror, name it in ~/.m2/settings.xml."
    )
