"""A real Connect server, and a gateway in front of it that refuses what serverless Databricks documents as refused."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import pyspark
from google.protobuf.any_pb2 import Any
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status
from pyspark.sql.connect import proto

from sparkhf.spark.cluster.session import DELTA_SETTINGS
from tests.helpers.platforms.processes import free_port, running
from tests.helpers.spark.commands import python_without_sparkhf, users_environment

SERVERLESS_SETTINGS = {
    "spark.databricks.execution.timeout",
    "spark.sql.ansi.enabled",
    "spark.sql.files.maxPartitionBytes",
    "spark.sql.legacy.timeParserPolicy",
    "spark.sql.session.timeZone",
    "spark.sql.shuffle.partitions",
}
CATALOG_SETTING = "spark.sql.catalog.spark_catalog"
# Each pair has a pattern for the text form of a request, and the class of the error that such a request gets.
REFUSALS = [
    (
        r"^\s*(un)?persist \{|^\s*(un)?cache_table \{|checkpoint_command|(UN)?CACHE TABLE",
        "NOT_SUPPORTED_WITH_SERVERLESS",
    ),
    (r"DROP TABLE.* PURGE", "UC_COMMAND_NOT_SUPPORTED"),
    # Managed tables lie in this folder. To mention it in a property's text is no access to it.
    (
        r'(paths?|query|"path"\s+value): "(?!ALTER TABLE [\w`]+ SET TBLPROPERTIES).*/spark-warehouse/',
        "INVALID_PARAMETER_VALUE.LOCATION_OVERLAP",
    ),
    (
        r'DESCRIBE HISTORY `?filtered`? |identifier: "`?filtered`?"\s+options \{\s+key: "(versionAsOf|readChangeFeed)',
        "ROW_LEVEL_SECURITY_FEATURE_NOT_SUPPORTED.TIME_TRAVEL",
    ),
    (r'DESCRIBE (HISTORY|DETAIL) `?forbidden`? |identifier: "`?forbidden`?"', "INSUFFICIENT_PERMISSIONS"),
    (r"DROP TABLE IF EXISTS `?undroppable_", "INSUFFICIENT_PERMISSIONS"),
]
STREAMED_RESPONSES = ("ExecutePlan", "ReattachExecute")
UNLIMITED_MESSAGES = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]


@contextmanager
def connect_server(folder):
    """Yields the port of a server with Delta and no plugins, whose Python has sparkhf's dependencies and no sparkhf."""
    port = free_port()
    settings = {**DELTA_SETTINGS, "spark.master": "local[2]", "spark.connect.grpc.binding.address": "127.0.0.1"}
    settings["spark.connect.grpc.binding.port"] = port
    command = ["spark-submit", "--class", "org.apache.spark.sql.connect.service.SparkConnectServer"]
    command += [part for name, value in settings.items() for part in ("--conf", f"{name}={value}")]
    environment = users_environment(PYSPARK_PYTHON=str(python_without_sparkhf(folder / "bare")), PYTHONPATH="")
    with running([*command, "spark-internal"], folder, environment, port):
        yield port


def settings_that_pyspark_reads():
    """Returns the settings that PySpark's client asks for by itself, and that any server must therefore show."""
    package = Path(pyspark.__file__).parent
    sources = [*package.glob("sql/connect/**/*.py"), *package.glob("errors/**/*.py")]
    names = {name for source in sources for name in re.findall(r'"(spark\.[\w.]+)"', source.read_text())}
    return names - {"spark.master"}


class ServerlessGateway(grpc.GenericRpcHandler):
    """Passes requests to a Connect server, except for those that serverless compute or Unity Catalog would refuse."""

    def __init__(self, channel):
        self.channel = channel
        self.readable_settings = SERVERLESS_SETTINGS | settings_that_pyspark_reads()

    def service(self, call):
        name = call.method.rpartition("/")[2]
        if name in STREAMED_RESPONSES:
            return grpc.unary_stream_rpc_method_handler(lambda data, context: self.stream(call.method, data, context))
        if name == "AddArtifacts":
            return grpc.stream_unary_rpc_method_handler(lambda data, _: self.channel.stream_unary(call.method)(data))
        return grpc.unary_unary_rpc_method_handler(lambda data, context: self.answer(call.method, data, context))

    def stream(self, method, data, context):
        if method.endswith("ExecutePlan"):
            check_plan(proto.ExecutePlanRequest.FromString(data), context)
        with passing_errors_on(context):
            yield from self.channel.unary_stream(method)(data)

    def answer(self, method, data, context):
        if method.endswith("AnalyzePlan"):
            check_plan(proto.AnalyzePlanRequest.FromString(data), context)
        if method.endswith("Config"):
            request = proto.ConfigRequest.FromString(data)
            operation = request.operation.WhichOneof("op_type")
            names = set(re.findall(r'keys?: "(.*)"', str(request.operation)))
            if names == {CATALOG_SETTING} and operation.startswith("get"):
                # By this answer, the server's tables count as Unity Catalog's.
                pair = proto.KeyValue(key=CATALOG_SETTING, value="io.unitycatalog.spark.UCSingleCatalog")
                return proto.ConfigResponse(session_id=request.session_id, pairs=[pair]).SerializeToString()
            if names - (self.readable_settings if operation.startswith("get") else SERVERLESS_SETTINGS):
                refuse(context, "CONFIG_NOT_AVAILABLE")
        with passing_errors_on(context):
            return self.channel.unary_unary(method)(data)


def check_plan(request, context):
    text = str(request)
    if re.search(r'query: "SET ', text):
        refuse(context, "CONFIG_NOT_AVAILABLE")
    for pattern, error_class in REFUSALS:
        if re.search(pattern, text, re.MULTILINE):
            refuse(context, error_class)


def refuse(context, error_class):
    """Ends the call with what PySpark's client raises as an AnalysisException."""
    metadata = {"classes": json.dumps(["org.apache.spark.sql.AnalysisException"]), "errorClass": error_class}
    detail = Any()
    detail.Pack(error_details_pb2.ErrorInfo(reason="AnalysisException", domain="org.apache.spark", metadata=metadata))
    code = grpc.StatusCode.INTERNAL.value[0]
    status = status_pb2.Status(code=code, message=f"[{error_class}] The gateway refuses this.", details=[detail])
    context.abort_with_status(rpc_status.to_status(status))


@contextmanager
def passing_errors_on(context):
    try:
        yield
    except grpc.RpcError as error:
        context.set_trailing_metadata(error.trailing_metadata())
        context.abort(error.code(), error.details())


@contextmanager
def serverless_gateway(server_port):
    """Yields the port of a gateway to the Connect server."""
    options = [*UNLIMITED_MESSAGES, ("grpc.enable_http_proxy", 0), ("grpc.max_metadata_size", 1 << 20)]
    with grpc.insecure_channel(f"127.0.0.1:{server_port}", options) as channel:
        gateway = grpc.server(ThreadPoolExecutor(16), [ServerlessGateway(channel)], options=UNLIMITED_MESSAGES)
        port = gateway.add_insecure_port("127.0.0.1:0")
        gateway.start()
        try:
            yield port
        finally:
            gateway.stop(grace=0).wait()
