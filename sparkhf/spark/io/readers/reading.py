"""What the readers of users' files share: a scratch folder for converted copies, and Spark's kind of paths."""

import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import pyarrow as pa
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrameReader, SparkSession

from sparkhf.distributed.shared_paths import ObjectPath, SharedPath
from sparkhf.errors import UsageError, first_line, quote_names
from sparkhf.spark.cluster.file_systems import escape_glob, explain_unreachable, file_system, with_cure

# Writes the content of the file at the first path, in a form that Spark reads, to the second path.
Converter = Callable[[str, Path], None]


@dataclass
class Reading:
    """One job's reading of its input files.

    Attributes:
        make_scratch_folder: Makes a folder that the executors can read, and that lasts as long as the job. On a cluster
            that takes the setting "work_dir", so it is called only for files that the driver has to convert.
        warnings: What the readers found that the user should know. They append to it.
    """

    spark: SparkSession
    make_scratch_folder: Callable[[], SharedPath]
    warnings: list[str] = field(default_factory=list)
    _uploaded_files: set[str] = field(default_factory=set, init=False)

    @cached_property
    def _scratch_folder(self) -> SharedPath:
        folder = self.make_scratch_folder()
        if isinstance(folder, ObjectPath):
            # Python has reached the store. Spark must too, to read the converted files.
            with explain_unreachable(f'"work_dir" {folder.store.uri}'):
                file_system(self.spark).qualify(folder.store.uri)
        return folder

    @cached_property
    def _driver_folder(self) -> tempfile.TemporaryDirectory[str]:
        """A folder on the driver's own disk, which is deleted with this object."""
        return tempfile.TemporaryDirectory(prefix="sparkhf-input-")

    def new_folder(self) -> Path:
        """Returns a new, empty folder for converted files. `spark_path` makes those readable for the executors."""
        scratch = self._scratch_folder
        folder = (scratch if isinstance(scratch, Path) else Path(self._driver_folder.name)) / uuid.uuid4().hex
        folder.mkdir()
        return folder

    def spark_path(self, file: str) -> str:
        """Returns a file as Spark must be given it. A converted file is first uploaded, if "work_dir" is a store."""
        shared_file = self._place_in_store(file)
        if shared_file is None:
            return spark_path(file)
        if file not in self._uploaded_files:
            shared_file.parent.mkdir(parents=True)
            shared_file.upload(Path(file))
            self._uploaded_files.add(file)
        return spark_path(str(shared_file)) if is_local(str(shared_file)) else escape_glob(str(shared_file))

    def make_reader(self, base_path: str | None) -> DataFrameReader:
        """Returns a reader for which, below `base_path`, a folder such as day=2024-01-31 gives its files a column."""
        if not base_path:
            return self.spark.read
        base_path = str(self._place_in_store(base_path) or base_path)
        return self.spark.read.option("basePath", f"file://{base_path}" if is_local(base_path) else base_path)

    def _place_in_store(self, path: str) -> ObjectPath | None:
        """Returns where in the store a path of `new_folder` belongs, or None if the executors can read it as it is."""
        if "_driver_folder" not in vars(self) or not Path(path).is_relative_to(self._driver_folder.name):
            return None
        assert isinstance(self._scratch_folder, ObjectPath)
        return self._scratch_folder / Path(path).relative_to(self._driver_folder.name).as_posix()

    @contextmanager
    def on_driver(self, file: str) -> Iterator[Path]:
        """Yields the path of a local file, or of a copy of a remote one that lasts while the block runs."""
        if is_local(file):
            yield Path(file)
            return
        with tempfile.TemporaryDirectory(prefix="sparkhf-input-") as folder:
            copy = Path(folder, "file")
            with explain_unreachable(file):
                file_system(self.spark).download(file, copy)
            yield copy

    def convert(
        self, files: Sequence[str], converters: Mapping[str, Converter], base_path: str | None
    ) -> tuple[list[str], str | None]:
        """Returns the files for Spark to read in place of `files`, and the folder that their partitions lie below.

        Each file in `converters` is replaced by a converted copy. A file whose name Spark cannot take is
        copied. If there are partitions and any file is replaced, all are, since Spark takes only one `base_path`.
        """
        renamed_files = {file for file in files if is_local(file) and is_unreadable_name(file)}
        if not (converters or renamed_files):
            return list(files), base_path
        folder = self.new_folder()
        new_files = []
        for number, file in enumerate(files):
            if not (base_path or file in converters or file in renamed_files):
                new_files.append(file)
                continue
            partitions = Path(file).parent.relative_to(base_path) if base_path else Path()
            # Spark unpacks a file by its suffix, and a converter writes none that is packed.
            target = folder / partitions / f"{number}{'' if file in converters else Path(file).suffix.lower()}"
            target.parent.mkdir(parents=True, exist_ok=True)
            converters.get(file, shutil.copyfile)(file, target)
            new_files.append(str(target))
        return new_files, base_path and str(folder)

    def warn_of_replaced_columns(self, names: Iterable[str], files: Sequence[str], base_path: str | None) -> list[str]:
        """Returns those of the files' own columns that Spark replaces by the values in partition folders' names."""
        folders = files[0].removeprefix(base_path).split("/")[:-1] if base_path else []
        partition_names = {folder.partition("=")[0].lower() for folder in folders if "=" in folder}
        replaced_names = [name for name in names if name.lower() in partition_names]
        if replaced_names:
            self.warnings.append(
                f"The files have {quote_names(replaced_names)}, and so have their folders' names. The folders' values "
                "are read, and the files' are not."
            )
        return replaced_names


def is_unreadable_name(file: str) -> bool:
    """Returns whether Spark takes a local file for hidden, or fails on it as it does on a name with a colon."""
    name = file.rpartition("/")[2]
    return name.startswith(("_", ".")) or ":" in name


def is_local(file: str) -> bool:
    """Returns whether the file is given by a path on the driver, and not by a URI."""
    return file.startswith("/")


def spark_path(file: str) -> str:
    """Returns a local file's path as a URI that Spark can be given, and a URI, which may be a pattern, as it is.

    Spark takes a path with no scheme for one in the cluster's file system.
    """
    return f"file://{escape_glob(file)}" if is_local(file) else file


@contextmanager
def explain_read_errors(files: Sequence[str]) -> Iterator[None]:
    """Turns a failure to read the files in the block into a UsageError that names the cause."""
    try:
        yield
    except (pa.ArrowInvalid, OSError, PySparkException, Py4JJavaError) as error:
        # The last cause in Spark's stack trace is the parser's, which says what is wrong.
        causes = re.findall(r"^Caused by: [\w.$]+: (.*)", str(error), re.MULTILINE)
        cause = causes[-1][:300] if causes else first_line(getattr(error, "java_exception", error))
        subject = files[0] if len(files) == 1 else f"{files[0]}, or a file beside it,"
        raise UsageError(f"{subject} cannot be read: {with_cure(cause)}") from None
