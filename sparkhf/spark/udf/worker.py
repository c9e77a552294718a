"""What runs in a Python worker."""

from __future__ import annotations

import gc
import json
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

import pandas as pd
from pyspark import TaskContext

from sparkhf.engine.runtime import node_cache
from sparkhf.engine.runtime.devices import Device, choose_device
from sparkhf.engine.runtime.process import gc_paused, set_up_process
from sparkhf.engine.spec import ModelSpec
from sparkhf.engine.worker_metrics import count_results
from sparkhf.log import logger
from sparkhf.spark.cluster.resources import task_gpu
from sparkhf.spark.udf.batches import rows_of
from sparkhf.spark.udf.broadcast import BroadcastModel
from sparkhf.spark.udf.counting import METRICS_FIELD
from sparkhf.tasks.base import Columns, Result

if TYPE_CHECKING:
    from sparkhf.engine.scorer import Cells, Scorer

# A worker lets go of the models that it used longest ago once their files add up to more than this.
KEPT_MODEL_BYTES = 4 << 30
# A task's first results leave after this many rows, so that `.show()` need not wait for a whole Arrow batch.
FIRST_ROWS = 32

_loaded: OrderedDict[ModelSpec, tuple[Scorer, int]] = OrderedDict()


@dataclass(frozen=True)
class Predictor:
    """All that an executor is sent."""

    spec: ModelSpec
    broadcast: BroadcastModel
    fields: tuple[str, ...]
    columns: Columns
    trained_columns: int | None
    fail_on_error: bool
    gpu_share: float
    worker_metrics: Any = None  # an accumulator of Tally, if someone is counting
    metrics_in_rows: bool = False
    extra_columns: int = 0  # that sparkhf adds after the user's

    def predict(self, batches: Iterable[Any]) -> Iterator[pd.DataFrame]:
        rows = filter(None, map(self._rows, batches))
        if (first := next(rows, None)) is None:
            return
        scorer = self.scorer()
        counts = Counter[str]()
        held: list[Result] = []  # the last row, which is to carry the tally
        for results in scorer.stream(chain([first], rows), counts, FIRST_ROWS):
            count_results(results, counts, self.fail_on_error)
            if self.metrics_in_rows:
                results, held = [*held, *results][:-1], [*held, *results][-1:]
            if results:
                yield self._frame(results)
        if held:
            yield self._frame([{**held[0], METRICS_FIELD: json.dumps(scorer.report(counts).as_json())}])
        if self.worker_metrics is not None:
            self.worker_metrics.add(scorer.report(counts))

    def _frame(self, results: Sequence[Result]) -> pd.DataFrame:
        names = (*self.fields, METRICS_FIELD) if self.metrics_in_rows else self.fields
        return pd.DataFrame({name: pd.Series([result.get(name) for result in results], dtype=object) for name in names})

    def _rows(self, batch: Any) -> list[Cells]:
        columns = batch if isinstance(batch, tuple) else (batch,)
        self.check(len(columns))
        return rows_of(columns, self.columns)

    def check(self, count: int) -> None:
        self.columns.check(self.spec.task, count - self.extra_columns, self.trained_columns)

    @gc_paused()
    def scorer(self) -> Scorer:
        context = TaskContext.get()
        set_up_process(threads=context.cpus() if context else 1)
        device = choose_device(self.spec.device, task_gpu(), self.gpu_share)
        # Spark may give a worker's next task another GPU, and the last one's memory to another task.
        if device.gpu:
            for spec in [spec for spec, (held, _) in _loaded.items() if held.device.gpu and held.device != device]:
                _unload(spec)
        if node_cache.forget_damaged():
            for spec in list(_loaded):
                _unload(spec)
        if self.spec not in _loaded:
            _load(self.spec, self.broadcast, device)
        _loaded.move_to_end(self.spec)
        device.activate()
        return _loaded[self.spec][0]


def _unload(spec: ModelSpec) -> None:
    import torch

    del _loaded[spec]
    gc.unfreeze()
    gc.collect()
    torch.cuda.empty_cache()


def _load(spec: ModelSpec, broadcast: BroadcastModel, device: Device) -> None:
    from sparkhf.engine.scorer import Scorer

    while _loaded and sum(size for _, size in _loaded.values()) + broadcast.size > KEPT_MODEL_BYTES:
        _unload(next(iter(_loaded)))
    scorer = Scorer(broadcast.stage(), spec, device)
    if device.warning:
        # The driver hears of it only from a task that runs to its end, which one under `.show()` does not.
        logger.warning(device.warning)
    _loaded[spec] = scorer, broadcast.size
    # Spark collects garbage after every task: a quarter of a second, if it has all of torch's objects to walk.
    gc.collect()
    gc.freeze()
