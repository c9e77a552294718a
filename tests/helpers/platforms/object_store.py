"""An S3 server on loopback, which is moto's, and an MLflow server that keeps the artifacts itself."""

import os
from contextlib import contextmanager

from pyarrow import fs

from tests.helpers.platforms.processes import free_port, installed, running
from tests.helpers.spark.commands import BIN, users_environment

BUCKET = "lake"
REGION = "us-east-1"
ACCESS_KEY = "made-up-access-key"
SECRET_KEY = "made-up-secret-key"


def s3_environment():
    """Returns the variables that give a JVM Hadoop's S3 client, and keep all clients from asking another address."""
    return {"SPARK_DIST_CLASSPATH": f"{installed('jars/s3')}/*", "AWS_EC2_METADATA_DISABLED": "true"}


def s3a_settings(endpoint):
    """Returns the Spark settings for the server. They are the only place in which a job finds the keys."""
    settings = {
        "endpoint": endpoint,
        "endpoint.region": REGION,
        "path.style.access": "true",
        "aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
        "access.key": ACCESS_KEY,
        "secret.key": SECRET_KEY,
    }
    return {f"spark.hadoop.fs.s3a.{name}": value for name, value in settings.items()}


def s3_client(endpoint):
    """Returns a pyarrow file system for the server, with which a test puts files there and looks at them."""
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    keys = {"access_key": ACCESS_KEY, "secret_key": SECRET_KEY}
    return fs.S3FileSystem(**keys, region=REGION, endpoint_override=endpoint, allow_bucket_creation=True)


def list_objects(client, folder):
    """Returns the paths of all files below a folder of the bucket."""
    entries = client.get_file_info(fs.FileSelector(f"{BUCKET}/{folder}", allow_not_found=True, recursive=True))
    return sorted(entry.path for entry in entries if entry.is_file)


@contextmanager
def s3_server(folder):
    """Yields the URL of a server that has the empty bucket BUCKET."""
    port = free_port()
    command = [installed("bin/moto_server"), "-H", "127.0.0.1", "-p", port]
    with running(command, folder, users_environment(AWS_EC2_METADATA_DISABLED="true"), port):
        endpoint = f"http://127.0.0.1:{port}"
        s3_client(endpoint).create_dir(BUCKET)
        yield endpoint


@contextmanager
def mlflow_server(folder):
    """Yields the URL of a tracking server and registry, through which all artifacts pass too."""
    port = free_port()
    command = [BIN / "mlflow", "server", "--host", "127.0.0.1", "--port", port, "--workers", 1, "--serve-artifacts"]
    command += ["--backend-store-uri", "sqlite:///mlflow.db"]
    with running(command, folder, users_environment(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false"), port):
        yield f"http://127.0.0.1:{port}"
