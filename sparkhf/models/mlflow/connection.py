"""Connects to MLflow: chooses the tracking server or a local file, and turns MLflow's errors into UsageError."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sparkhf.errors import UsageError, first_line, require, without_password

LOCAL_STORE = "mlflow.db"


def import_mlflow(must_exist: bool = False) -> Any:
    """Returns the mlflow module, set to the configured server, or else to an SQLite file in the working directory.

    With `must_exist`, raises UsageError if that file is needed and is not there, where MLflow would create it.
    """
    require("mlflow", "Tracking runs and models")
    # MLflow's progress bars redraw a line for each file, which fills a job's log.
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    import mlflow

    has_server = mlflow.is_tracking_uri_set() or "DATABRICKS_RUNTIME_VERSION" in os.environ
    if has_server:
        return mlflow
    store = Path(LOCAL_STORE).absolute()
    # This file is MLflow's default only in its later versions.
    if not mlflow.get_tracking_uri().startswith("sqlite:"):
        mlflow.set_tracking_uri(f"sqlite:///{store}")
    if must_exist and not store.exists() and mlflow.get_registry_uri().startswith("sqlite:"):
        raise UsageError(
            f"No MLflow server is configured, and there is no {store}. Set MLFLOW_TRACKING_URI, or work in the "
            "folder where the model was trained."
        )
    return mlflow


@contextmanager
def mlflow_errors(action: str) -> Iterator[None]:
    """Silences MLflow's log below the error level, and raises an MlflowException as a UsageError.

    `action` is the action in the block, in words that complete "MLflow could not ...".
    """
    import mlflow

    logger = logging.getLogger("mlflow")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    except mlflow.exceptions.MlflowException as error:
        message = f"MLflow at {mlflow.get_tracking_uri()} could not {action}: {first_line(error)}"
        raise UsageError(without_password(message)) from error
    finally:
        logger.setLevel(previous_level)
