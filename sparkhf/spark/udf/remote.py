"""Sets a model in a server up on the driver: at an endpoint, or to be started on each node."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from pyspark.sql import SparkSession

from sparkhf.engine.remote.connection import Endpoint
from sparkhf.engine.remote.limit_sharing import SharedLimits, share_from_driver
from sparkhf.engine.remote.limits import Limiter, Limits
from sparkhf.engine.remote.login import find_endpoint
from sparkhf.engine.remote.server_commands import ServerCommand
from sparkhf.engine.remote.specify import build_remote_spec
from sparkhf.log import log_warnings
from sparkhf.models import ResolvedModel
from sparkhf.settings.remote import RemoteSettings
from sparkhf.spark.cluster.connect import is_remote
from sparkhf.spark.cluster.resources import present_slots
from sparkhf.spark.cluster.session import cluster_setting, is_local
from sparkhf.spark.udf.broadcast import BroadcastModel
from sparkhf.spark.udf.models import CheckedModel, DeployedModel
from sparkhf.spark.udf.remote_worker import RemotePredictor
from sparkhf.tasks.remote.base import RemoteTask
from sparkhf.tasks.remote.embeddings import RemoteEmbeddings

NO_FILES = BroadcastModel(fingerprint="", size=0, sources={})


@dataclass(frozen=True, kw_only=True)
class RemoteModel(CheckedModel):
    """A checked model that a server runs. At an endpoint, its `resolved` has a name and no files."""

    task: RemoteTask
    settings: RemoteSettings

    @property
    def limits(self) -> Limits:
        return Limits.of_settings(self.settings)

    def find_server(self) -> Endpoint | ServerCommand:
        settings = self.settings
        if settings.server is None:
            return find_endpoint(settings)
        embeds = isinstance(self.task, RemoteEmbeddings)
        return ServerCommand(settings.server, embeds, settings.trust_remote_code, settings.device)

    def deploy(self, spark: SparkSession, broadcast: BroadcastModel | None = None) -> DeployedModel:
        """Makes the model ready for UDFs, all of whose tasks then share its limits."""
        deployed = super().deploy(spark, NO_FILES if self.settings.endpoint else broadcast)
        predictor = RemotePredictor(
            **{field.name: getattr(deployed.predictor, field.name) for field in fields(deployed.predictor)},
            task=self.task,
            server=self.find_server(),
            application=cluster_setting(spark, "spark.app.id") or "",
            limits=share_limits(spark, self.limits, present_slots(spark)),
            timeout=self.settings.request_timeout,
        )
        return replace(deployed, predictor=predictor)


def share_limits(spark: SparkSession, limits: Limits, tasks: int) -> SharedLimits:
    """Returns how up to that many tasks at once keep within the limits together."""
    if is_remote(spark) or limits == Limits():
        return SharedLimits(limits, tasks)
    if is_local(spark):
        return share_from_driver(Limiter(limits), tasks, host="127.0.0.1", bind_address="127.0.0.1")
    host = str(cluster_setting(spark, "spark.driver.host")).strip("[]")
    bind_address = (cluster_setting(spark, "spark.driver.bindAddress") or host).strip("[]")
    return share_from_driver(Limiter(limits), tasks, host, bind_address)


def check_remote_model(
    resolved: ResolvedModel, settings: RemoteSettings, task_options: Mapping[str, Any]
) -> RemoteModel:
    """Checks that the settings and the task options suit a model at an endpoint, or in each node's server."""
    spec, task = build_remote_spec(resolved, settings, task_options)
    model = RemoteModel(
        resolved=resolved,
        spec=spec,
        task=task,
        fail_on_error=settings.on_error == "fail",
        work_dir=settings.work_dir,
        warnings=log_warnings(resolved.warnings),
        settings=settings,
    )
    model.find_server()  # A login that is missing shows before any work is done.
    return model
