"""The label reader of question answering."""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import ArrayType, DataType, StringType, StructType

from sparkhf.errors import UsageError
from sparkhf.settings.training import LabelSettings
from sparkhf.spark.io.columns import trim_to_null
from sparkhf.spark.labels.readers.base import LabelReader, Labels
from sparkhf.spark.labels.readers.helpers import find_field
from sparkhf.tasks.objectives.answers import Answers
from sparkhf.tasks.parts import ModelParts

TEXT_FIELDS = ("text", "answer")
START_FIELDS = ("answer_start", "start")


class AnswerReader(LabelReader):
    """Reads a row's answers as an array of `text` and `start`. An empty array says that the context has no answer.

    The column may hold text, a struct with the text and its start, an array of either, or SQuAD's struct of arrays.
    """

    def read(self, rows: DataFrame, settings: LabelSettings, description: str) -> Labels:
        label = sql.col("label")
        label_type = rows.schema["label"].dataType
        if isinstance(label_type, StructType) and _has_array_of_texts(label_type):
            answers: Column | None = _from_parallel_arrays(label, label_type)
        elif isinstance(label_type, ArrayType):
            answers = _from_array(label, label_type.elementType)
        else:
            answers = _from_array(sql.array(label), label_type)
        if answers is None:
            raise UsageError(
                f"{description} is {label_type.simpleString()}. Answers are text, or structs with text and "
                "answer_start, or arrays of either."
            )
        with_text = sql.filter(answers, lambda answer: answer["text"].isNotNull())
        return Labels(self.task.problem, sql.when(label.isNotNull(), with_text), settings.minus_one)

    def build_objective(self, rows: DataFrame, labels: Labels, parts: ModelParts) -> Answers:
        lengths = sql.transform("label", lambda answer: sql.length(answer["text"]))
        facts = rows.agg(sql.bool_or(sql.size("label") == 0), sql.max(sql.array_max(lengths)))
        has_unanswerable, longest_answer = facts.collect()[0]
        if longest_answer is None:
            raise UsageError("No training row has an answer.")
        return Answers(has_unanswerable, longest_answer)


def _has_array_of_texts(struct: StructType) -> bool:
    return any(field.name.lower() == "text" and isinstance(field.dataType, ArrayType) for field in struct)


def _from_parallel_arrays(label: Column, struct: StructType) -> Column:
    """Reads SQuAD's form: a struct with an array of texts, and an array of their starts."""
    start = find_field(struct, START_FIELDS)
    return sql.transform(
        label["text"], lambda text, index: _answer(text, sql.get(label[start], index) if start else None)
    )


def _from_array(array: Column, element_type: DataType) -> Column | None:
    """Reads an array of texts or of structs. Returns None for any other type."""
    if isinstance(element_type, StringType):
        return sql.transform(array, lambda text: _answer(text, None))
    if isinstance(element_type, StructType) and (text := find_field(element_type, TEXT_FIELDS)):
        start = find_field(element_type, START_FIELDS)
        return sql.transform(array, lambda struct: _answer(struct[text], struct[start] if start else None))
    return None


def _answer(text: Column, start: Column | None) -> Column:
    offset = sql.lit(None) if start is None else start
    return sql.struct(trim_to_null(text).alias("text"), offset.cast("int").alias("start"))
