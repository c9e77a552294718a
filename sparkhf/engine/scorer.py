"""Rows of cells in, results out."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from sparkhf.engine.backends import BACKENDS, Model, Runner
from sparkhf.engine.linear import linear_maker
from sparkhf.engine.plan import plan_for
from sparkhf.engine.spec import Spec
from sparkhf.errors import RowError
from sparkhf.tasks.base import Encoded, Result, Row
from sparkhf.tasks.text import as_text

Cells = tuple[str | bytes | None, ...]

# Rows are tokenized and sorted a slice at a time, which bounds memory whatever the size of an Arrow batch.
SLICE_ROWS, SLICE_SIZE = 4096, 1 << 20


class Scorer:
    def __init__(self, folder: Path, spec: Spec) -> None:
        model = Model(folder, spec)
        self.task = model.task
        self.plan, statistics = plan_for(model)
        build = BACKENDS[self.plan.backend]
        self.exact = Runner(self.task, build(model, None))
        self.rough = None
        if self.plan.precision != "fp32":
            self.rough = Runner(self.task, build(model, linear_maker(self.plan.precision, statistics)))

    def score(self, rows: Sequence[Cells], counts: Counter[str] | None = None) -> list[Result]:
        return [result for results in self.stream(rows, counts) for result in results]

    def stream(
        self, rows: Sequence[Cells], counts: Counter[str] | None = None, first_rows: int = SLICE_ROWS
    ) -> Iterator[list[Result]]:
        """Yields the rows' results in order, in slices that grow from `first_rows`. Equal rows are scored once.

        A result leaves out its null fields. `counts` gains the inputs `scored`, and those `rescored` exactly.
        """
        known: dict[Cells, Result] = {}
        for part in _slices(rows, first_rows):
            new = [row for row in dict.fromkeys(part) if row not in known]
            known.update(self._score_distinct(new, Counter() if counts is None else counts))
            yield [known[row] for row in part]

    def _score_distinct(self, rows: list[Cells], counts: Counter[str]) -> dict[Cells, Result]:
        results: dict[Cells, Result] = {}
        texts: dict[Cells, Row] = {}
        for row in rows:
            if None in row:
                results[row] = {}
                continue
            try:
                texts[row] = tuple(as_text(cell) for cell in row if cell is not None)
            except RowError as error:
                results[row] = {"error": str(error)}
        encoded: dict[Cells, Encoded] = {}
        for row, tokens in zip(texts, self.task.encode(list(texts.values())) if texts else [], strict=True):
            if isinstance(tokens, RowError):
                results[row] = {"error": str(tokens)}
            else:
                encoded[row] = tokens
        if encoded:
            decoded = self.task.decode(self._run(list(encoded.values()), counts))
            for (row, tokens), fields in zip(encoded.items(), decoded, strict=True):
                results[row] = {**fields, "truncated": tokens.truncated}
        return results

    def _run(self, rows: list[Encoded], counts: Counter[str]) -> np.ndarray:
        counts["scored"] += len(rows)
        values = (self.rough or self.exact)(rows)
        if self.rough:
            doubtful = ~np.isfinite(values).all(axis=1)
            if (margins := self.task.margins(values)) is not None:
                doubtful |= margins < self.plan.close_margin
            if again := np.flatnonzero(doubtful).tolist():
                counts["rescored"] += len(again)
                values[again] = self.exact([rows[index] for index in again])
        if not np.isfinite(values).all():
            raise FloatingPointError("The model gave NaN or infinity in fp32. Some of its weights are broken.")
        return values


def _slices(rows: Sequence[Cells], limit: int) -> Iterator[list[Cells]]:
    part: list[Cells] = []
    size = 0
    for row in rows:
        part.append(row)
        size += sum(len(cell) for cell in row if cell)
        if len(part) >= limit or size >= SLICE_SIZE:
            yield part
            part, size, limit = [], 0, min(limit * 4, SLICE_ROWS)
    if part:
        yield part
