"""Run by test_object_store.py, as the driver of a cluster with authentication and encryption."""

import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from pyarrow import fs
from pyspark.sql.functions import udf
from safetensors.torch import load_file

import sparkhf
from sparkhf import UsageError
from sparkhf.distributed.messages import read_message, write_message
from sparkhf.errors import RankError
from sparkhf.models import sources
from sparkhf.spark.cluster.file_systems import HadoopFileSystem
from sparkhf.spark.cluster.work_dir import scratch_folder
from tests.helpers.platforms.object_store import BUCKET, list_objects, s3_client
from tests.helpers.reference import assert_same_scores, plain_scores, singles
from tests.helpers.spark.document_index import check_index_and_search
from tests.helpers.spark.tables import assert_in_step, edit, read, reviews, save
from tests.helpers.training import MOODS, assert_same_weights, base_model, examples

LAKE = f"s3a://{BUCKET}"
WORK = f"{LAKE}/work"
# A notebook server gives each notebook a Python process, which joins the one JVM in this way.
SECOND_NOTEBOOK = """
import json, sys
from pyspark import SparkConf, SparkContext
from pyspark.java_gateway import launch_gateway
from pyspark.sql import SparkSession
import sparkhf

gateway = launch_gateway()
java_context = gateway.jvm.JavaSparkContext(gateway.jvm.org.apache.spark.SparkContext.getOrCreate())
spark = SparkSession(SparkContext(gateway=gateway, jsc=java_context, conf=SparkConf(_jconf=java_context.getConf())))
(result,) = spark.sql("SELECT 'good' AS text").select(sparkhf.predict_udf(sys.argv[1])("text")).first()
print(json.dumps(result.asDict()))
"""


@pytest.fixture(scope="module")
def spark():
    os.environ["PYSPARK_PYTHON"] = os.environ["CLUSTER_PYTHON"]
    session = sparkhf.spark_session(json.loads(os.environ["CLUSTER_SETTINGS"]))
    yield session
    session.stop()


@pytest.fixture(scope="module")
def mlflow():
    import mlflow

    mlflow.set_tracking_uri(os.environ["TRACKING_URI"])
    return mlflow


@pytest.fixture(scope="module")
def s3():
    return s3_client(os.environ["S3_ENDPOINT"])


@pytest.fixture(autouse=True)
def work_folder_ends_empty(s3):
    yield
    assert list_objects(s3, "work") == []


def put(s3, path, content):
    with s3.open_output_stream(f"{BUCKET}/{path}") as stream:
        stream.write(content)
    return f"{LAKE}/{path}"


def put_folder(s3, path, folder):
    fs.copy_files(str(folder), f"{BUCKET}/{path}", destination_filesystem=s3)
    return f"{LAKE}/{path}"


def download_model(mlflow, uri):
    return Path(mlflow.artifacts.download_artifacts(uri), "model")


def test_workers_lack_sparkhf_and_the_drivers_files(spark, tmp_path):
    bare = subprocess.run([os.environ["CLUSTER_PYTHON"], "-c", "import sparkhf"], cwd=tmp_path, capture_output=True)
    assert b"No module named 'sparkhf'" in bare.stderr
    (tmp_path / "file").touch()
    with pytest.raises(Exception, match="This path is another node's"):
        spark.range(1).select(udf(lambda _: (tmp_path / "file").read_text())("id")).collect()


def test_prepare_train_register_score_and_rerun(spark, s3, mlflow, tiny):
    from transformers import pipeline

    rows = examples(400)
    for part in range(2):
        lines = ["Mails of May", "text;label", *(f"{text};{label}" for text, label in rows[part::2])]
        put(s3, f"raw/part [{part}].csv", "\r\n".join(lines).encode("utf-16"))
    prepared = sparkhf.prepare(f"{LAKE}/raw", output=f"{LAKE}/labelled", work_dir=WORK)
    assert sum(prepared.rows.values()) == 400

    base = put_folder(s3, "models/base", base_model(tiny))
    settings = {"epochs": 5, "learning_rate": 4e-3, "workers": 2, "register": "moods", "promote": "champion"}
    trained = sparkhf.train(base, input=f"{LAKE}/labelled/train", work_dir=WORK, **settings)
    assert (trained.launcher, trained.workers, trained.labels, trained.version) == ("horovod", 2, MOODS, 1)
    assert trained.metrics["accuracy"] > 0.9

    source = save(reviews(spark), f"{LAKE}/reviews")
    job = {"model": "models:/moods@champion", "input": source, "output": f"{LAKE}/scored", "key": "id"}
    assert [sparkhf.score_table(**job).scored for _ in range(2)] == [20, 0]
    edit(spark, source, "INSERT INTO {t} VALUES (99, 'the dull plot', 1)")
    assert sparkhf.score_table(**job).scored == 1
    edit(spark, source, "UPDATE {t} SET text = 'a good film' WHERE id = 1")
    assert sparkhf.score_table(**job).scored == 1
    plain = pipeline("text-classification", str(download_model(mlflow, trained.model_uri)), device="cpu")
    assert_in_step(spark, plain, read(spark, source), job["output"])
    assert not list_objects(s3, "scored_")


def test_deepspeed_run_resumes_from_the_shards_that_each_node_uploaded(spark, s3, mlflow, tiny):
    rows = spark.createDataFrame(examples(160), "text string, label string")
    source = save(rows, f"{LAKE}/moods")
    settings = {"input": source, "validation": source, "epochs": 4, "workers": 2, "launcher": "torch"}
    settings |= {"deepspeed": "zero2", "precision": "fp32", "checkpoint_steps": 5, "work_dir": WORK}
    whole = sparkhf.train(base_model(tiny), **settings)

    def cancel_after_a_checkpoint():
        while not any(path.count("/") == 3 and path.endswith("/state.json") for path in list_objects(s3, "work")):
            time.sleep(0.1)
        spark.sparkContext.cancelAllJobs()

    threading.Thread(target=cancel_after_a_checkpoint, daemon=True).start()
    with pytest.raises(RankError):
        sparkhf.train(base_model(tiny), **settings)
    resumed = sparkhf.train(base_model(tiny), **settings)
    assert 0 < resumed.resumed_from < resumed.steps
    assert_same_weights(
        *(load_file(download_model(mlflow, run.model_uri) / "model.safetensors") for run in (resumed, whole))
    )


def test_ranks_score_a_csv_file_with_a_model_in_the_store(spark, s3, tiny):
    source = put(s3, "mails.csv", b"id,text\n1,the film was good\n2,i hated it\n")
    model = put_folder(s3, "models/classifier", tiny.make())
    ran = sparkhf.score_table(model, input=source, output=f"{LAKE}/mails", launcher="torch", workers=2, work_dir=WORK)
    assert (ran.scored, ran.model) == (2, model)
    expected = spark.createDataFrame([("1", "the film was good"), ("2", "i hated it")], "id string, text string")
    assert_in_step(spark, tiny.make(), expected, ran.output)


def test_names_that_look_like_patterns_or_hold_a_colon(spark, s3, tiny):
    for name, text in [("report [1]", "good"), ("report 1", "other"), ("2026-01-01T10:00", "late")]:
        put(s3, f"names/{name}.csv", f"text\n{text}\n".encode())
        put(s3, f"names/{name}/a.txt", text.encode())
    job = {"model": tiny.make(), "output": f"{LAKE}/named", "work_dir": WORK}
    for name, text in [("report [1].csv", "good"), ("2026-01-01T10:00.csv", "late"), ("report [1]", "good")]:
        sparkhf.score_table(**job, input=f"{LAKE}/names/{name}", overwrite=True)
        assert [row.text for row in read(spark, job["output"]).collect()] == [text]
    with pytest.raises(UsageError, match="a name with a colon"):
        sparkhf.score_table(**job, input=f"{LAKE}/names/*.csv")
    with pytest.raises(UsageError, match=r'"work_dir" s3://.*Spark calls S3 s3a://'):
        sparkhf.score_table(**{**job, "work_dir": f"s3://{BUCKET}/work"}, input=f"{LAKE}/names/report 1.csv")


def test_message_that_is_being_replaced_is_read_whole(spark):
    with scratch_folder(spark, WORK, "messages-") as folder, ThreadPoolExecutor(1) as thread:
        contents = [[number] * (1 + number % 7) for number in range(150)]
        writing = thread.submit(lambda: [write_message(folder / "message", content) for content in contents])
        while not writing.done():
            assert read_message(folder / "message") in [None, *contents]
        assert read_message(folder / "message") == contents[-1]


def test_second_python_process_on_the_same_context(spark, tiny):
    gateway = spark.sparkContext._gateway.gateway_parameters
    environment = {
        **os.environ,
        "PYSPARK_GATEWAY_PORT": str(gateway.port),
        "PYSPARK_GATEWAY_SECRET": gateway.auth_token,
    }
    command = [sys.executable, "-c", SECOND_NOTEBOOK, tiny.make("distilbert")]
    theirs = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert theirs.returncode == 0, theirs.stderr
    (ours,) = spark.sql("SELECT 'good' AS text").select(sparkhf.predict_udf(tiny.make("distilbert"))("text")).first()
    expected = plain_scores(tiny.make("distilbert"), singles(["good"] * 2))
    assert_same_scores([json.loads(theirs.stdout.splitlines()[-1]), ours.asDict()], expected)


def test_model_past_the_limit_is_refused_before_its_weights_are_downloaded(spark, s3, tiny, monkeypatch):
    model = put_folder(s3, "models/large", tiny.make())
    downloaded = []
    download = HadoopFileSystem.download
    monkeypatch.setattr(HadoopFileSystem, "download", lambda *given: downloaded.append(given[1]) or download(*given))
    monkeypatch.setattr(sources, "MAX_MODEL_BYTES", 10_000)
    with pytest.raises(UsageError, match="GiB are broadcast"):
        sparkhf.predict_udf(model)
    assert f"{model}/config.json" in downloaded and f"{model}/model.safetensors" not in downloaded


def test_wrong_uris_get_their_cause(spark, tiny):
    rows = spark.sql("SELECT 'good' AS text")
    job = {"model": tiny.make(), "input": rows, "output": f"{LAKE}/unused"}
    for changes, message in [
        ({"model": f"s3://{BUCKET}/models/base"}, "Spark calls S3 s3a://"),
        ({"input": f"s3://{BUCKET}/reviews"}, "Spark calls S3 s3a://"),
        ({"output": f"s3://{BUCKET}/unused"}, "Spark calls S3 s3a://"),
        ({"model": f"{LAKE}/models/absent"}, "There is no folder at"),
        ({"launcher": "torch", "work_dir": "s3a://absent/work"}, 'The driver cannot write in "work_dir"'),
        ({"launcher": "torch", "work_dir": "s3a://key:secret@lake/work"}, "must hold no password"),
    ]:
        with pytest.raises(UsageError, match=message):
            sparkhf.score_table(**{**job, **changes})


def test_documents_are_indexed_and_searched(spark, s3, tiny):
    def put_file(name, content):
        put(s3, f"documents/{name}", content)

    check_index_and_search(spark, tiny.make("bert", "AutoModel"), put_file, f"{LAKE}/documents", f"{LAKE}/index")
