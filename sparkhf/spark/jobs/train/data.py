"""The rows of a training job: those to train on, those to validate on, and what their labels make of the model."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from pyspark.sql import SparkSession
from pyspark.sql import functions as sql

from sparkhf.errors import UsageError, quote_names, without_password
from sparkhf.settings.training import TrainSettings
from sparkhf.spark.io.tables import Input, read_input
from sparkhf.spark.labels.classes import validation_label_names
from sparkhf.spark.labels.labelled import LabelledRows, open_labelled, select_labelled, with_default_columns
from sparkhf.spark.labels.sharding import count_and_fingerprint
from sparkhf.tasks.base import Task
from sparkhf.tasks.builtin.text_generation import TextGeneration
from sparkhf.tasks.inputs.tags import OUTSIDE
from sparkhf.tasks.objectives.classification import OBJECTIVES, Objective
from sparkhf.tasks.objectives.generation import Texts
from sparkhf.tasks.objectives.metrics import check_metric
from sparkhf.tasks.objectives.spans import Answers, Entities

SPELLED_ROWS = 1000


@dataclass(frozen=True)
class TrainingData:
    training: LabelledRows
    validation: LabelledRows
    rows: int
    validation_rows: int
    fingerprint: str
    unlabelled: int
    rows_without_input: int
    warnings: list[str]

    def objective(self, job: TrainSettings, config: Any, task: type[Task] | Task) -> Objective:
        """`config` is the starting model's. If it has these labels already, they keep their places in its head."""
        labels = self.training.labels
        counts = self.training.counts()
        if isinstance(task, TextGeneration):
            check_metric(job.metric, labels.problem, [])
            self._check_spelling(task)
            return self._weighed(Texts(labels.problem, task.kept), job, counts)
        if labels.problem == "answers":
            check_metric(job.metric, labels.problem, [])
            return self._weighed(self._answers(), job, counts)
        if labels.problem == "classification" and len(counts) < 2:
            raise UsageError(" ".join([f"All training rows have the one label {quote_names(counts)}.", *self.warnings]))
        if not labels.names:
            raise UsageError(f'Column "{job.label}" holds only empty arrays, or no entity.')
        names = labels.names
        tagged = labels.problem == "entities"
        if tagged:
            names = [OUTSIDE, *(f"{place}-{name}" for name in names for place in "BI")]
        folded = {name.casefold(): name for name in names}
        own = [str(name).casefold() for _, name in sorted(config.id2label.items())]
        if sorted(own) == sorted(folded) and len(folded) == len(names):
            names = [folded[name] for name in own]
        check_metric(job.metric, labels.problem, labels.names if tagged else names)
        return self._weighed((Entities if tagged else OBJECTIVES[labels.problem])(names), job, counts)

    def _check_spelling(self, task: TextGeneration) -> None:
        """A byte-level tokenizer has an unknown token, if at all, only in name."""
        if (unknown := task.tokenizer.unk_token_id) in (None, task.tokenizer.eos_token_id):
            return
        targets = self.training.rows.orderBy("lot").select(sql.substring("label", 1, 2000)).take(SPELLED_ROWS)
        texts = [text.replace(task.tokenizer.unk_token, "") for (text,) in targets]
        if lacking := [text for text in texts if unknown in task.tokenize(text)]:
            letters = Counter("".join(lacking)).most_common()
            self.warnings.append(
                f"The tokenizer cannot spell {len(lacking):,} of {len(texts):,} sampled targets, so the model can "
                f"never write them. It lacks {quote_names(letter for letter, _ in letters if unknown in task.tokenize(letter))}. "
                "Start from a model whose vocabulary has the language, such as mT5."
            )

    def _answers(self) -> Answers:
        longest = sql.array_max(sql.transform("label", lambda answer: sql.length(answer["text"])))
        may_decline, most = self.training.rows.agg(sql.bool_or(sql.size("label") == 0), sql.max(longest)).collect()[0]
        if most is None:
            raise UsageError("No training row has an answer.")
        return Answers(may_decline, most)

    def _weighed(self, objective: Objective, job: TrainSettings, counts: dict[str, int]) -> Objective:
        if job.class_weights is not None:
            objective.set_class_weights(job.class_weights, counts, self.rows)
        return objective


class Tables:
    """The job's tables, each held at its present version and with its columns checked."""

    def __init__(self, spark: SparkSession, job: TrainSettings, task: type[Task] | Task) -> None:
        self.input = read_input(spark, job.input)
        self.job = job = with_default_columns(job, self.input, task, {})
        self.selected = select_labelled(self.input, job, task, job.group)
        self.validation = None if job.validation is None else read_input(spark, job.validation)
        self.selected_validation = select_labelled(self.validation, job, task) if self.validation else None

    @contextmanager
    def read(self) -> Iterator[TrainingData]:
        job = self.job
        with ExitStack() as stack:
            read = [stack.enter_context(open_labelled(self.selected, job, self.input.name))]
            if self.validation is None or self.selected_validation is None:
                training, validation = read[0].split(job.validation_fraction)
            else:
                labels = read[0].labels
                names = validation_label_names(self.selected_validation, job.label_names, labels.given_names)
                alike = {"problem": labels.problem, "minus_one": labels.minus_one, "label_names": names}
                opened = open_labelled(self.selected_validation, job.model_copy(update=alike), self.validation.name)
                read.append(stack.enter_context(opened))
                training, validation = read
                if unseen := sorted(validation.counts().keys() - set(labels.names)):
                    raise UsageError(
                        f"The validation rows have the labels {quote_names(unseen)}, which no training row has. Those have "
                        f"{quote_names(labels.names)}."
                    )
            (rows, mark) = count_and_fingerprint(training)
            (validation_rows, validation_mark) = count_and_fingerprint(validation)
            if not (rows and validation_rows):
                raise UsageError(
                    f"Holding rows out leaves {rows:,} rows to train on and {validation_rows:,}"
                    ' to validate on. Give "validation", or change "validation_fraction" or "group".'
                )
            yield TrainingData(
                training,
                validation,
                rows,
                validation_rows,
                fingerprint=f"{mark} {validation_mark}",
                unlabelled=sum(part.unlabelled for part in read),
                rows_without_input=sum(part.rows_without_input for part in read),
                warnings=[warning for part in read for warning in part.labels.warnings],
            )

    def origins(self) -> dict[str, Any]:
        """For the run's settings."""
        sources = {"input": self.input, "validation": self.validation}
        origins: dict[str, Any] = {}
        for role, source in sources.items():
            shown = source and (source.reference or " ".join([source.name, *source.folders()]))
            origins.update({role: shown, f"{role}_version": source and source.version})
        return origins

    def validation_record(self) -> dict[str, Any]:
        """How to find the validation rows again."""
        source: Input = self.validation or self.input
        held_out = {} if self.validation else {"fraction": self.job.validation_fraction, "group": self.job.group}
        return {
            "table": source.reference and without_password(source.reference),
            "version": source.version,
            "timestamp": source.commit and source.commit.timestamp,
            **held_out,
        }
