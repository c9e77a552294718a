"""What a training job says when its settings are valid, but probably not what the user meant."""

from collections.abc import Iterator
from contextlib import contextmanager

from sparkhf.errors import UsageError, quote_names
from sparkhf.models import ResolvedModel
from sparkhf.settings.training import TrainSettings
from sparkhf.tasks.base import Task
from sparkhf.tasks.builtin.feature_extraction import FeatureExtraction
from sparkhf.tasks.builtin.text_classification import TextClassification
from sparkhf.tasks.builtin.text_ranking import TextRanking
from sparkhf.tasks.generation.architectures import can_generate
from sparkhf.tasks.objectives.metrics import is_lower_better
from sparkhf.tasks.parts import ModelParts
from sparkhf.tasks.positive_label import THRESHOLD_ENTRY
from sparkhf.tasks.sentence.config import saved_model_type


def inferred_task_warnings(parts: ModelParts, task_class: type[Task], column_count: int) -> list[str]:
    """Returns a warning if the model is made for another use than the task that it is about to be trained for."""
    if task_class is not TextClassification:
        return []
    is_embedder = saved_model_type(parts) == "SentenceTransformer" or (
        FeatureExtraction.recognizes(parts) and column_count == 2
    )
    if is_embedder:
        trained_model = (
            "a cross-encoder, which gives each pair a label or a score" if column_count == 2 else "a classifier"
        )
        outcome = f"This embedding model becomes {trained_model}, and gives no embeddings."
    elif can_generate(parts):
        outcome = "This language model becomes a classifier, and writes no text."
    else:
        return []
    other_task = f", and otherwise to {FeatureExtraction.name}" if is_embedder else ""
    cure = f'If that is meant, set "task" to say so{other_task}.'
    return [f'No "task" was given, so it is {task_class.name}. {outcome} {cure}']


@contextmanager
def hinting_at_task(parts: ModelParts | None, task_class: type[Task]) -> Iterator[None]:
    """Adds a hint to an error about the table, if an embedder or a reranker was taken for a classifier."""
    try:
        yield
    except UsageError as error:
        own_task = parts and task_class is TextClassification and _retrieval_task_of(parts)
        if not own_task:
            raise
        raise UsageError(f'{error} To train the model for {own_task}, set "task" to that.') from None


def _retrieval_task_of(parts: ModelParts) -> str | None:
    if TextRanking.recognizes(parts):
        return TextRanking.name
    return FeatureExtraction.name if saved_model_type(parts) == "SentenceTransformer" else None


def dropped_setting_warnings(model: ResolvedModel, parts: ModelParts, task: str, settings: TrainSettings) -> list[str]:
    """Returns warnings about what came with the starting model, and will not come with the trained one."""
    warnings = []
    if model.cascade_folder:
        warnings.append(f"{model.name} is a cascade. Training starts from its student, and does not keep the teacher.")
    if hasattr(parts.config, THRESHOLD_ENTRY) and settings.threshold is None:
        warnings.append(
            'The starting model\'s threshold is not kept, since training changes the scores. Set "threshold".'
        )
    logged_options = model.defaults.get("options", {}).keys() - settings.prompt_options.keys()
    if task == FeatureExtraction.name and logged_options:
        warnings.append(f"The trained model will not have {quote_names(sorted(logged_options))}, which MLflow logged.")
    return warnings


def ceiling_warnings(given: TrainSettings, metric: str) -> list[str]:
    """Returns a warning if "required_score" bounds a default metric from above, which few users will expect."""
    if given.required_score is None or "metric" in given.model_fields_set or not is_lower_better(metric):
        return []
    return [f'No "metric" is named, so "required_score" is a ceiling for the {metric}.']
