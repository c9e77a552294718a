"""Chooses the rows that the student trains on. The calibration rows play no part in it.

With active learning, half are drawn at random. A first student is trained on those, and the other half are the rows
of a larger draw that it is least sure of.
"""

import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from pyspark.sql import functions as sql

from sparkhf.log import logger
from sparkhf.spark.jobs.distill.labelling import LabelledSample, Labelling
from sparkhf.spark.jobs.distill.sampling import HASH, Population
from sparkhf.spark.jobs.distill.student import StudentToTrain, open_student
from sparkhf.spark.jobs.distill.student_rows import student_cells
from sparkhf.spark.labels.model_run import ModelRun
from sparkhf.tracking.run_logger import RunLogger

# The first student scores this many rows for each one that is chosen.
CANDIDATES_PER_CHOICE = 4
# A first student that is trained on half of fewer rows than this is unsure of nearly everything.
MIN_ROWS_FOR_ACTIVE_LEARNING = 400
PURPOSE = "train on"


def label_training_rows(
    population: Population, count: int, labelling: Labelling, student: StudentToTrain, run_logger: RunLogger
) -> LabelledSample:
    """Chooses up to `count` distinct inputs, and returns them with the teacher's labels."""
    settings = student.settings
    is_active = settings.active_learning and count >= MIN_ROWS_FOR_ACTIVE_LEARNING
    chosen_count = count // 2 if is_active else 0
    random_count = count - chosen_count
    draws = population.draw_distinct(random_count + CANDIDATES_PER_CHOICE * chosen_count, f"training {settings.seed}")
    if len(draws) <= count:
        return labelling.label(population, draws, PURPOSE)

    # The steps below read only these rows, and not the whole table again.
    drawn_rows = labelling.cleanup.enter_context(population.fetch(draws))
    population = replace(population, rows=drawn_rows.drop("draws"))
    hashes = list(draws)
    first_half = labelling.label(population, Counter(hashes[:random_count]), PURPOSE)
    if len(first_half.label_counts) < 2:
        return first_half + labelling.label(population, Counter(hashes[random_count:count]), PURPOSE)
    logger.info(
        f"A first student is trained. It then scores {len(hashes) - random_count:,} more rows, and the teacher labels "
        f"the {chosen_count:,} that it is least sure of."
    )
    with tempfile.TemporaryDirectory(prefix="sparkhf-") as scratch, run_logger.nested("first student") as first_logger:
        folder = Path(scratch, "student")
        student.train(folder, first_half, first_logger)
        ranked = _rank_by_confidence(folder, student, population, hashes[random_count:])
    return first_half + labelling.label(population, Counter(ranked[:chosen_count]), PURPOSE)


def _rank_by_confidence(
    folder: Path, student: StudentToTrain, population: Population, candidates: Sequence[str]
) -> list[str]:
    """Returns the candidates, starting with those that the model in `folder` is least sure of."""
    with ExitStack() as cleanup:
        rows = cleanup.enter_context(population.fetch(Counter(candidates)))
        model = cleanup.enter_context(open_student(folder, student.settings))
        run = ModelRun(model.deploy(rows.sparkSession), cleanup, title="Choosing rows")
        cells = student_cells(rows, population.input_columns, student.teacher)
        scored = run.add_results(rows, lambda accumulator: run.predict(cells, accumulator))
        # A row that it cannot score could not be trained on either.
        confidence = sql.coalesce("result.score", sql.lit(float("inf")))
        return [input_hash for _, input_hash in sorted(map(tuple, scored.select(confidence, HASH).collect()))]
