"""The rows of a training job: those to train on and those to validate on, and the objective that their labels give."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from pyspark.sql import SparkSession

from sparkhf.errors import UsageError, quote_names, without_password
from sparkhf.settings.training import TrainSettings
from sparkhf.spark.io.tables import read_input
from sparkhf.spark.labels.labelled import (
    LabelledRows,
    open_labelled,
    select_labelled,
    validation_label_names,
    with_task_defaults,
)
from sparkhf.spark.labels.readers import label_reader_for
from sparkhf.spark.labels.readers.base import Labels
from sparkhf.spark.labels.sharding import count_and_fingerprint
from sparkhf.tasks.base import Task
from sparkhf.tasks.objectives.base import Objective
from sparkhf.tasks.parts import ModelParts


@dataclass(frozen=True)
class TrainingData:
    """The labelled rows of a run. `fingerprint` depends on what they hold, and not on their order or files."""

    training: LabelledRows
    validation: LabelledRows
    rows: int
    validation_rows: int
    fingerprint: str
    unlabelled: int
    rows_without_input: int
    warnings: list[str]

    def build_objective(self, settings: TrainSettings, parts: ModelParts, task: type[Task] | Task) -> Objective:
        """Returns the task's objective for these labels. `parts` are those of the model that training starts from."""
        labels = self.training.labels
        counts = self.training.class_counts
        if labels.problem == "classification" and len(counts) < 2:
            raise UsageError(" ".join([f"All training rows have the one label {quote_names(counts)}.", *self.warnings]))
        if labels.classes is not None and not labels.names:
            raise UsageError(f'Column "{settings.label}" holds only empty arrays, or no entity.')
        objective = label_reader_for(task).build_objective(self.training.rows, labels, parts)
        if settings.positive_label is not None:
            objective.set_positive_label(labels.name_of(settings.positive_label))
        if settings.threshold is not None:
            objective.set_threshold(settings.threshold)
        objective.check_metric(settings.metric, labels.problem, self.label_names(objective))
        if settings.class_weights is not None:
            objective.set_class_weights(settings.class_weights, counts, self.rows)
        return objective

    def label_names(self, objective: Objective) -> list[str]:
        """Returns the labels that the trained model gives. For entities, those are not the tags of its head."""
        return self.training.labels.names if objective.trains_on_windows else objective.names


class TrainingTables:
    """The input and validation tables of a job, each pinned at its present version and with its columns checked.

    `settings` has the job's settings, with the columns that the user left out filled in.
    """

    def __init__(self, spark: SparkSession, settings: TrainSettings, task: type[Task] | Task) -> None:
        self.task = task
        self.input = read_input(spark, settings.input)
        self.settings = with_task_defaults(settings, self.input, task, trained_on={})
        self._selected_input = select_labelled(self.input, self.settings, task, settings.group)
        self.validation = None if settings.validation is None else read_input(spark, settings.validation)
        self._selected_validation = select_labelled(self.validation, self.settings, task) if self.validation else None

    @contextmanager
    def read(self) -> Iterator[TrainingData]:
        """Reads the labelled rows, which stay cached while the block runs."""
        with ExitStack() as stack:
            training = stack.enter_context(
                open_labelled(self._selected_input, self.settings, self.task, self.input.name)
            )
            opened = [training]
            if self.validation is None:
                training, validation = training.split(self.settings.validation_fraction)
            else:
                validation = stack.enter_context(self._open_validation(training.labels))
                opened.append(validation)
            rows, training_fingerprint = count_and_fingerprint(training)
            validation_rows, validation_fingerprint = count_and_fingerprint(validation)
            if not (rows and validation_rows):
                raise UsageError(
                    f"Holding rows out leaves {rows:,} rows to train on and {validation_rows:,} to validate on. Give "
                    '"validation", or change "validation_fraction" or "group".'
                )
            label_warnings = [warning for table in opened for warning in table.labels.warnings]
            yield TrainingData(
                training,
                validation,
                rows,
                validation_rows,
                fingerprint=f"{training_fingerprint} {validation_fingerprint}",
                unlabelled=sum(table.unlabelled for table in opened),
                rows_without_input=sum(table.rows_without_input for table in opened),
                warnings=label_warnings + label_reader_for(self.task).training_warnings(training.rows),
            )

    @contextmanager
    def _open_validation(self, training_labels: Labels) -> Iterator[LabelledRows]:
        """Reads the validation table's labels in the same way as the training table's were read."""
        assert self.validation is not None and self._selected_validation is not None
        names = validation_label_names(
            self._selected_validation, self.settings.label_names, training_labels.given_names
        )
        settings = self.settings.model_copy(
            update={"problem": training_labels.problem, "minus_one": training_labels.minus_one, "label_names": names}
        )
        with open_labelled(self._selected_validation, settings, self.task, self.validation.name) as validation:
            if unseen := sorted(validation.class_counts.keys() - set(training_labels.names)):
                raise UsageError(
                    f"The validation rows have the labels {quote_names(unseen)}, which no training row has. Those have "
                    f"{quote_names(training_labels.names)}."
                )
            yield validation

    def describe(self) -> dict[str, Any]:
        """Returns the name and the version of each table, as parameters for the MLflow run."""
        parameters: dict[str, Any] = {}
        for role, source in {"input": self.input, "validation": self.validation}.items():
            parameters[role] = source and (source.reference or " ".join([source.name, *source.folders()]))
            parameters[f"{role}_version"] = source and source.version
        return parameters

    def validation_record(self) -> dict[str, Any]:
        """Returns what `promote` needs to find the validation rows again. It is stored with the logged model."""
        source = self.validation or self.input
        record: dict[str, Any] = {
            "table": source.reference and without_password(source.reference),
            "version": source.version,
            "timestamp": source.commit and source.commit.timestamp,
        }
        if self.validation is None:
            record |= {"fraction": self.settings.validation_fraction, "group": self.settings.group}
        return record
