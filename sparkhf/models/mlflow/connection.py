"""The way into MLflow: which server or file, and its errors as ours."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sparkhf.errors import UsageError, first_line, require, without_password

LOCAL_STORE = "mlflow.db"


def import_mlflow(must_exist: bool = False) -> Any:
    """The mlflow module, set to the configured server, else to an SQLite file in the working directory."""
    require("mlflow", "Tracking runs and models")
    # Its bars redraw a line for each file, which fills a job's log.
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    import mlflow

    if not mlflow.is_tracking_uri_set() and "DATABRICKS_RUNTIME_VERSION" not in os.environ:
        store = Path(LOCAL_STORE).absolute()
        # That is MLflow's own default only in its later versions.
        if not mlflow.get_tracking_uri().startswith("sqlite:"):
            mlflow.set_tracking_uri(f"sqlite:///{store}")
        if must_exist and not store.exists() and mlflow.get_registry_uri().startswith("sqlite:"):
            raise UsageError(
                f"No MLflow server is configured, and there is no {store}. Set MLFLOW_TRACKING_URI, or work in the "
                "folder where the model was trained."
            )
    return mlflow


@contextmanager
def mlflow_errors(what: str) -> Iterator[None]:
    """Keeps MLflow's chatter back, and raises its refusal to do `what` as a UsageError."""
    import mlflow

    logger = logging.getLogger("mlflow")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    except mlflow.exceptions.MlflowException as error:
        message = f"MLflow at {mlflow.get_tracking_uri()} could not {what}: {first_line(error)}"
        raise UsageError(without_password(message)) from error
    finally:
        logger.setLevel(level)
