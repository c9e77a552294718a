"""The tasks for a model in an OpenAI-compatible server. They make requests of rows, and results of the replies.

They have the names, options and result fields of the built-in tasks, and need neither a tokenizer nor torch.
`sparkhf.engine.remote` sends their requests.
"""

from collections.abc import Collection

from sparkhf.errors import UsageError
from sparkhf.tasks import task_named
from sparkhf.tasks.remote.base import RemoteTask
from sparkhf.tasks.remote.embeddings import RemoteEmbeddings
from sparkhf.tasks.remote.generation import RemoteGeneration
from sparkhf.tasks.remote.zero_shot import RemoteZeroShot

REMOTE_TASKS: dict[str, type[RemoteTask]] = {
    task.name: task for task in (RemoteGeneration, RemoteEmbeddings, RemoteZeroShot)
}


def remote_task_named(name: str) -> type[RemoteTask]:
    """Returns the remote task for this name or alias. Raises UsageError if no server runs it."""
    full_name = task_named(name).name
    if full_name not in REMOTE_TASKS:
        raise UsageError(
            f"A server runs {', '.join(REMOTE_TASKS)}, and not {full_name}. To summarize, translate or extract with a "
            'language model, use text-generation with a "template".'
        )
    return REMOTE_TASKS[full_name]


def remote_task_for(options: Collection[str]) -> type[RemoteTask]:
    """Returns the task that the names of the user's options imply. An endpoint does not say what its model is for."""
    if "labels" in options:
        return RemoteZeroShot
    return RemoteEmbeddings if "dimensions" in options or "normalize" in options else RemoteGeneration
