"""Runs the model inside Spark's Python worker, and keeps it loaded from each Spark task to the next."""

from __future__ import annotations

import errno
import gc
import json
import os
import sys
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import pandas as pd
from pyspark import TaskContext

from sparkhf.engine.runtime import node_cache
from sparkhf.engine.runtime.devices import Device, choose_device, require_gpu
from sparkhf.engine.runtime.process import gc_paused, set_up_process
from sparkhf.engine.runtime.resident_memory import release_free_memory, release_library_pages
from sparkhf.engine.spec import ModelSpec
from sparkhf.engine.worker_metrics import WorkerMetrics, count_results
from sparkhf.errors import UsageError
from sparkhf.log import logger
from sparkhf.spark.cluster.resources import task_gpu, task_gpus
from sparkhf.spark.udf.batches import batch_to_rows
from sparkhf.spark.udf.broadcast import BroadcastModel
from sparkhf.spark.udf.memory import measure_memory
from sparkhf.spark.udf.metrics import METRICS_FIELD
from sparkhf.spark.udf.task_overhead import forget_zip_importers
from sparkhf.tasks.base import Columns, Result

if TYPE_CHECKING:
    from sparkhf.engine.cascade.scorer import CascadeScorer
    from sparkhf.engine.scorer import Cells, Scorer

# A worker unloads its least recently used models once all its models take more memory than this.
MAX_LOADED_MODEL_BYTES = 4 << 30
# A task's first results leave after this many rows, so that `.show()` need not wait for a whole Arrow batch.
ROWS_IN_FIRST_RESULTS = 32


class _LoadedModel(NamedTuple):
    """A model in this worker's memory, and by how many bytes that memory grew when it was loaded."""

    scorer: Scorer
    memory_bytes: int


# These are the models in this worker's memory, the least recently used first.
_loaded: OrderedDict[ModelSpec, _LoadedModel] = OrderedDict()


@dataclass(frozen=True)
class Predictor:
    """The body of the pandas UDF. It is pickled for each Spark task, so it holds no weights.

    Attributes:
        spec: How to load and run the model. It is also the model's key among those that a worker has loaded.
        broadcast: The handle to the model's files.
        result_fields: The names of a result's fields, in the order of the UDF's return type.
        columns: What input columns the UDF accepts. If they have a template, it is filled here.
        trained_columns: How many columns the model was trained on, if sparkhf trained it.
        fail_on_error: Whether a row that cannot be scored fails the query.
        gpu_share: The fraction of a GPU that Spark gives each task.
        node_cores: The cores that Spark uses on a node, or None if it may use all. Their tasks share the node's GPUs.
        accumulator: The Spark accumulator to which each task adds its WorkerMetrics, if any.
        metrics_in_rows: Whether a task's last result carries the metrics instead, as it must on Spark Connect.
        extra_columns: How many columns sparkhf passes after the user's.
        reports_tip: Whether the metrics name a faster precision, which a node has to time once.
        is_exclusive: Whether the worker unloads all other models before it runs this one.
        student: If the model is a cascade's teacher, what runs the student.
    """

    spec: ModelSpec
    broadcast: BroadcastModel
    result_fields: tuple[str, ...]
    columns: Columns
    trained_columns: int | None
    fail_on_error: bool
    gpu_share: float
    node_cores: int | None = None
    accumulator: Any = None
    metrics_in_rows: bool = False
    extra_columns: int = 0
    reports_tip: bool = True
    is_exclusive: bool = False
    student: Predictor | None = None
    is_remote: ClassVar[bool] = False

    def predict(self, batches: Iterable[Any]) -> Iterator[pd.DataFrame]:
        """Yields a result for each row of a Spark task's batches, in order. A task without rows loads no model."""
        row_batches = filter(None, map(self._to_rows, batches))
        first_batch = next(row_batches, None)
        if first_batch is None:
            return
        scorer = self._load_cascade(self.student) if self.student else self.load_scorer()
        counts = Counter[str]()
        # If the last result is to carry the metrics, the latest result is always held back, since it may be the last.
        held_back: list[Result] = []
        for results in scorer.stream(chain([first_batch], row_batches), counts, ROWS_IN_FIRST_RESULTS):
            self.count(results, counts)
            if self.metrics_in_rows:
                unsent = [*held_back, *results]
                results = unsent[:-1]
                held_back = unsent[-1:]
            if results:
                yield self._to_frame(results)
        if held_back:
            metrics_json = json.dumps(scorer.report(counts, self.reports_tip).as_json())
            yield self._to_frame([{**held_back[0], METRICS_FIELD: metrics_json}])
        if self.accumulator is not None:
            self.accumulator.add(scorer.report(counts, self.reports_tip))
        forget_zip_importers()

    def with_options(self, changes: Mapping[str, Any]) -> Predictor:
        """Returns a predictor whose task has these options in place of its own. None leaves an option out."""
        options = {name: value for name, value in {**self.spec.options, **changes}.items() if value is not None}
        return replace(self, spec=replace(self.spec, options=options))

    def count(self, results: Sequence[Result], counts: Counter[str]) -> None:
        """Adds the results to the task's counts."""
        count_results(results, counts, self.fail_on_error)

    def try_out(self, loads_model: bool) -> WorkerMetrics:
        """Raises UsageError unless this worker has the GPU that the model needs and, if asked, can load the model.

        It keeps no model on a GPU. Spark runs a pandas UDF in other workers than this one, and they need the memory.
        """
        if not loads_model:
            require_gpu(task_gpu())
            return WorkerMetrics()
        metrics = self.load_scorer().report(Counter(), self.reports_tip)
        if metrics.devices != {"cpu"}:
            _unload_model(self.spec)
        return metrics

    def check_column_count(self, count: int) -> None:
        """Raises UsageError unless the model can take that many columns. `count` includes the extra columns."""
        self.columns.check(self.spec.task, count - self.extra_columns, self.trained_columns)

    def _load_cascade(self, student: Predictor) -> CascadeScorer:
        """Loads the student, and leaves the teacher until a row needs it."""
        student_scorer = student.load_scorer(partner=self.spec)
        from sparkhf.engine.cascade.scorer import CascadeScorer

        load_teacher = partial(self.load_scorer, partner=student.spec)
        return CascadeScorer(student_scorer, load_teacher, self.spec.options, self.is_remote)

    @gc_paused()
    def load_scorer(self, partner: ModelSpec | None = None) -> Scorer:
        """Returns the model's scorer, on the device of the running task. Loads the model unless this worker has it.

        `partner` is the other model of a cascade, which is never unloaded to make room for this one.
        """
        context = TaskContext.get()
        task_cpus = context.cpus() if context else 1
        with ThreadPoolExecutor(max_workers=1) as pool:
            # A new worker writes the node's copy of the files while it imports torch. If that fails, `_load_model`
            # tries again and raises the error.
            if "torch" not in sys.modules:
                pool.submit(self.broadcast.fetch_to_node)
            set_up_process(threads=task_cpus)
        workers = max(1, (self.node_cores or os.cpu_count() or 1) // task_cpus)
        device = choose_device(self.spec.device, address=task_gpu(), share=self.gpu_share, workers_on_node=workers)
        # Spark may give a worker's next task another GPU, and the memory of the earlier GPU to another task.
        if device.gpu:
            for spec in _list_models_on_other_gpus(device):
                _unload_model(spec)
        if node_cache.forget_damaged_folders():
            for spec in list(_loaded):
                _unload_model(spec)
        if self.is_exclusive:
            for spec in _loaded.keys() - {self.spec, partner}:
                _unload_model(spec)
        if self.spec not in _loaded:
            _load_model(self.spec, self.broadcast, device, partner)
        _loaded.move_to_end(self.spec)
        device.activate()
        return _loaded[self.spec].scorer

    def _to_rows(self, batch: Any) -> list[Cells]:
        # Spark passes a tuple only if the UDF has several columns.
        columns = batch if isinstance(batch, tuple) else (batch,)
        self.check_column_count(len(columns))
        rows = batch_to_rows(columns, self.columns)
        return list(map(self.columns.template.fill, rows)) if self.columns.template else rows

    def _to_frame(self, results: Sequence[Result]) -> pd.DataFrame:
        """Returns a DataFrame with a column for each field. A field that a result leaves out is null."""
        names = (*self.result_fields, METRICS_FIELD) if self.metrics_in_rows else self.result_fields
        return pd.DataFrame({name: pd.Series([result.get(name) for result in results], dtype=object) for name in names})


def _list_models_on_other_gpus(device: Device) -> list[ModelSpec]:
    return [spec for spec, model in _loaded.items() if model.scorer.device.gpu and model.scorer.device != device]


def _unload_model(spec: ModelSpec) -> None:
    """Drops a loaded model, and frees its memory at once, on the GPU too."""
    import torch

    del _loaded[spec]
    gc.unfreeze()
    gc.collect()
    torch.cuda.empty_cache()
    release_free_memory()


def _make_room(needed_bytes: int, partner: ModelSpec | None) -> None:
    """Unloads the least recently used models, until that many more bytes fit within MAX_LOADED_MODEL_BYTES."""
    for spec in [spec for spec in _loaded if spec != partner]:
        if sum(model.memory_bytes for model in _loaded.values()) + needed_bytes <= MAX_LOADED_MODEL_BYTES:
            return
        _unload_model(spec)


def _load_model(spec: ModelSpec, broadcast: BroadcastModel, device: Device, partner: ModelSpec | None) -> None:
    """Loads a model into `_loaded`, and unloads as many others as MAX_LOADED_MODEL_BYTES requires."""
    from sparkhf.engine.remote.node_server import end_idle_servers
    from sparkhf.engine.scorer import Scorer

    # Until the model is loaded, the size of its files is the only estimate of its memory.
    _make_room(broadcast.size, partner)
    if device.gpu:
        end_idle_servers(task_gpus())
    bytes_before = measure_memory(device)
    release_library_pages()
    try:
        scorer = Scorer(broadcast.fetch_to_node(), spec, device)
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise UsageError(error.strerror) from error
        raise
    if device.warning:
        # The driver gets the warning only from a task that runs to its end, and a task under `.show()` does not.
        logger.warning(device.warning)
    gc.collect()
    release_library_pages()
    # Memory that something else freed meanwhile must not make the model look smaller than its files.
    memory_bytes = max(measure_memory(device) - bytes_before, broadcast.size)
    _make_room(memory_bytes, partner)
    _loaded[spec] = _LoadedModel(scorer, memory_bytes)
    # Spark collects garbage after every task. That takes a quarter of a second unless torch's objects are frozen.
    gc.freeze()
