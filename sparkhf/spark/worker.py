"""What runs in a Python worker."""

from __future__ import annotations

import gc
import logging
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd
from pyspark import TaskContext

from sparkhf.engine.process import set_up_process
from sparkhf.engine.spec import Spec
from sparkhf.errors import UsageError
from sparkhf.spark.broadcast import Shipment
from sparkhf.spark.tally import Tally

if TYPE_CHECKING:
    from sparkhf.engine.scorer import Cells, Scorer

# A worker lets go of the models that it used longest ago once their files add up to more than this.
KEPT_MODEL_BYTES = 4 << 30
# A task's first results leave after this many rows, so that `.show()` need not wait for a whole Arrow batch.
FIRST_ROWS = 32

_loaded: OrderedDict[Spec, tuple[Scorer, int]] = OrderedDict()


@dataclass(frozen=True)
class Predictor:
    """All that an executor is sent."""

    spec: Spec
    shipment: Shipment
    fields: tuple[str, ...]
    max_columns: int
    trained_columns: int | None
    fail_on_error: bool
    tally: Any = None  # an accumulator of Tally, if someone is counting

    def check_column_count(self, count: int) -> None:
        if not 1 <= count <= self.max_columns:
            takes = "one column" if self.max_columns == 1 else f"1 to {self.max_columns} columns"
            raise UsageError(f"{self.spec.task} takes {takes}, and was given {count}.")
        if self.trained_columns not in (None, count):
            raise UsageError(f"The model was trained on {self.trained_columns} text column(s), and was given {count}.")

    def predict(self, batches: Iterable[Any]) -> Iterator[pd.DataFrame]:
        scorer, tally = None, Tally()
        for batch in batches:
            rows = self._rows(batch)
            if not rows:
                continue
            ramp = {} if scorer else {"first_rows": FIRST_ROWS}
            scorer = scorer or self._scorer()
            for results in scorer.stream(rows, tally.counts, **ramp):
                errors = [result["error"] for result in results if "error" in result]
                if errors and self.fail_on_error:
                    raise UsageError(f'A row cannot be scored, and "on_error" is "fail". {errors[0]}')
                truncated = sum(result.get("truncated", False) for result in results)
                tally.counts.update(Counter(rows=len(results), errors=len(errors), truncated=truncated))
                yield pd.DataFrame(
                    {name: pd.Series([result.get(name) for result in results], dtype=object) for name in self.fields}
                )
        if self.tally is not None and scorer:
            tally.note(scorer.plan)
            self.tally.add(tally)

    def _rows(self, batch: Any) -> list[Cells]:
        columns = batch if isinstance(batch, tuple) else (batch,)
        self.check_column_count(len(columns))
        return list(zip(*map(_cells, columns), strict=True))

    def _scorer(self) -> Scorer:
        context = TaskContext.get()
        set_up_process(threads=context.cpus() if context else 1)
        if self.spec not in _loaded:
            from sparkhf.engine.scorer import Scorer

            while _loaded and sum(size for _, size in _loaded.values()) + self.shipment.size > KEPT_MODEL_BYTES:
                _loaded.popitem(last=False)
            gc.unfreeze()
            gc.collect()
            scorer = Scorer(self.shipment.stage(), self.spec)
            for warning in scorer.plan.warnings:
                logging.getLogger("sparkhf").warning(warning)
            _loaded[self.spec] = scorer, self.shipment.size
            # Spark collects garbage after every task: a quarter of a second, if it has all of torch's objects to walk.
            gc.collect()
            gc.freeze()
        _loaded.move_to_end(self.spec)
        return _loaded[self.spec][0]


def _cells(column: pd.Series | pd.DataFrame) -> list[str | bytes | None]:
    if isinstance(column, pd.DataFrame):
        raise UsageError('The model takes text, and was given a struct. Name its text field, as in "review.body".')
    cells = []
    for cell, is_null in zip(column.tolist(), column.isna().tolist(), strict=True):
        if not is_null and not isinstance(cell, str | bytes | bytearray):
            kind = "array" if hasattr(cell, "__len__") else type(cell).__name__
            raise UsageError(f'The model takes text, and was given a column of {kind} values. Cast it to "string".')
        cells.append(None if is_null else bytes(cell) if isinstance(cell, bytearray) else cell)
    return cells
