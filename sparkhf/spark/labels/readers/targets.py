"""The label reader of the tasks that generate. A label is the text that the model should write."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import StringType

from sparkhf.errors import UsageError, quote_names
from sparkhf.settings.training import LabelSettings
from sparkhf.spark.io.columns import column_or_none
from sparkhf.spark.io.tables import Input
from sparkhf.spark.labels.model_run import ModelRun
from sparkhf.spark.labels.readers.base import LabelReader, Labels
from sparkhf.tasks.generation.likelihood import NO_TARGET
from sparkhf.tasks.generation.task import CONTINUES_ENTRY
from sparkhf.tasks.objectives.base import Objective
from sparkhf.tasks.parts import ModelParts

# This many targets, and this much of each, are checked for characters that the tokenizer lacks.
SAMPLED_TARGETS = 1000
SAMPLED_CHARACTERS = 2000


def read_targets(rows: DataFrame, settings: LabelSettings, description: str, problem: str) -> Labels:
    """Reads the column "label" of `rows` as texts. A blank one means unlabelled."""
    label_type = rows.schema["label"].dataType
    if not isinstance(label_type, StringType):
        raise UsageError(f"{description} is {label_type.simpleString()}, and the target must be text.")
    label = sql.col("label")
    value = label if settings.label == NO_TARGET else sql.when(label.rlike(r"\S"), label)
    return Labels(problem, value, settings.minus_one)


class TargetReader(LabelReader):
    """Reads target texts as they are written. Plain text generation can also learn from a table that has none."""

    def read(self, rows: DataFrame, settings: LabelSettings, description: str) -> Labels:
        return read_targets(rows, settings, description, self.task.problem)

    def default_label(self, source: Input, trained_on: str | None, column_count: int) -> str:
        name = super().default_label(source, trained_on, column_count)
        needs_target = bool(self.task.objective.text_metrics)
        return name if needs_target or column_or_none(source, name) is not None else NO_TARGET

    def select_label(self, source: Input, name: str, cells: Sequence[Column]) -> Column:
        if name == NO_TARGET:
            return sql.when(cells[0].cast("string").rlike(r"\S"), NO_TARGET)
        return super().select_label(source, name, cells)

    def build_objective(self, rows: DataFrame, labels: Labels, parts: ModelParts) -> Objective:
        entries = self.task.trained_config
        # A blank target makes its row unlabelled, so only a table without targets has the label NO_TARGET.
        if self.task.decoding.detokenize.drops_first_space() and rows.select("label").first() == (NO_TARGET,):
            entries = {**entries, CONTINUES_ENTRY: True}
        return self.task.objective(entries)

    def training_warnings(self, rows: DataFrame) -> list[str]:
        """Warns of targets with characters that the tokenizer lacks, which the model could never write."""
        tokenizer = self.task.tokenizer
        # A byte-level tokenizer has an unknown token only in name, if at all.
        if tokenizer.unk_token_id in (None, tokenizer.eos_token_id):
            return []

        def has_unknown_token(text: str) -> bool:
            return tokenizer.unk_token_id in self.task.tokenize(text)

        sample = rows.orderBy("split_hash").select(sql.substring("label", 1, SAMPLED_CHARACTERS)).take(SAMPLED_TARGETS)
        targets = [text.replace(tokenizer.unk_token, "") for (text,) in sample]
        unspellable = list(filter(has_unknown_token, targets))
        if not unspellable:
            return []
        characters = [character for character, _ in Counter("".join(unspellable)).most_common()]
        return [
            f"The tokenizer cannot spell {len(unspellable):,} of {len(targets):,} sampled targets, so the model can "
            f"never write them. It lacks {quote_names(filter(has_unknown_token, characters))}. "
            "Start from a model whose vocabulary has the language, such as mT5."
        ]

    def score(self, rows: DataFrame, input_columns: Sequence[str], run: ModelRun, objective: Objective) -> DataFrame:
        """A result has the loss of the target and, only if a metric needs it, the generated text."""
        objective.require_packages()
        generates = bool(self.task.objective.text_metrics)
        cells = [sql.col(name) for name in input_columns]

        def make_result(accumulator: Any) -> Column:
            # Only one of the two UDFs counts the rows.
            likelihood_udf = run.model.for_likelihood().udf(
                deterministic=True, worker_metrics=None if generates else accumulator, extra_columns=1
            )
            likelihood = likelihood_udf(*cells, sql.col("label"))
            return likelihood.withField("text", run.predict(cells, accumulator)["text"]) if generates else likelihood

        return run.add_results(rows, make_result)

    def is_correct(self, result: Column, true: Column, objective: Objective) -> Column | None:
        return super().is_correct(result, true, objective) if self.task.objective.text_metrics else None
