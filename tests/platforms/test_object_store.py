"""A secured standalone cluster whose nodes share nothing but an S3 server and an MLflow server."""

from tests.helpers.platforms.object_store import SECRET_KEY, list_objects, mlflow_server, s3_client, s3_server
from tests.helpers.platforms.processes import run_tests
from tests.helpers.platforms.standalone import standalone_cluster


def test_all_jobs_on_a_secured_cluster_with_only_an_object_store(tmp_path):
    with (
        s3_server(tmp_path / "s3") as endpoint,
        mlflow_server(tmp_path / "mlflow") as tracking_uri,
        standalone_cluster(tmp_path, endpoint, is_secured=True) as cluster,
    ):
        environment = {**cluster.driver_environment(), "S3_ENDPOINT": endpoint, "TRACKING_URI": tracking_uri}
        printed = run_tests("on_object_store.py", cluster.nodes / "driver/tests", **environment)
        client = s3_client(endpoint)
        objects = {path: client.open_input_file(path).read() for path in list_objects(client, "")}

    files = [*tmp_path.glob("nodes/worker-*/work/*/*/std*"), *(tmp_path / "mlflow").rglob("*")]
    contents = {"output": printed.encode(), **objects, **{file: file.read_bytes() for file in files if file.is_file()}}
    assert len(contents) > 50
    assert [name for name, content in contents.items() if SECRET_KEY.encode() in content] == []
    assert not list(cluster.nodes.glob("*/sparkhf_cache_dir/work-*"))
