"""Scoring through DeepSpeed's engine, and on the ranks of a process group."""

import pytest

from sparkhf import UsageError, predict_udf, score_table
from tests.helpers.reference import assert_same_scores, plain_scores, singles
from tests.helpers.tiny import TEXTS, numbered


def read(spark, path):
    return spark.read.format("delta").load(str(path)).orderBy("id")


def predictions(rows):
    return [row.prediction.asDict() for row in rows.collect()]


@pytest.fixture(scope="module")
def texts(spark):
    return spark.createDataFrame(list(enumerate(TEXTS)), "id long, text string")


def test_udf_runs_deepspeed_uninjected_on_a_cpu_and_says_why(spark, tiny, texts, capfd, tmp_path):
    udf = predict_udf(tiny.make(), backend="deepspeed", device="cpu")
    assert "Warning: DeepSpeed runs the model without kernel injection: DeepSpeed has" in capfd.readouterr().err
    expected = plain_scores(tiny.make(), singles(TEXTS))
    assert_same_scores(predictions(texts.withColumn("prediction", udf("text"))), expected)
    ran = score_table(
        tiny.make(), input=texts, output=tmp_path / "out", backend="deepspeed", device="cpu", precision="bf16"
    )
    assert (ran.backend, ran.precision, ran.device, len(ran.warnings)) == ("deepspeed", "bf16", "cpu", 1)
    with pytest.raises(UsageError, match=r'^"kernel_inject" is true, but .* only for GPUs'):
        predict_udf(tiny.make(), kernel_inject=True, device="cpu")


@pytest.mark.parametrize(
    ("launcher", "backend"), [("horovod", "padded"), pytest.param("torch", "deepspeed", marks=pytest.mark.long)]
)
def test_ranks_write_what_the_udf_writes_and_score_each_input_once(spark, witness, tiny, tmp_path, launcher, backend):
    odd = "(901, NULL), (902, '[MASK] 7'), (903, cast(X'FF' AS string)), (904, repeat('good ', 99))"
    rows = numbered(spark, 101).union(spark.sql(f"VALUES {odd}"))
    ran = score_table(
        **witness.settings,
        input=rows,
        output=tmp_path / "out",
        launcher=launcher,
        backend=backend,
        work_dir=tmp_path / "work",
    )
    assert (ran.rows, ran.scored, ran.errors, ran.truncated) == (105, 102, 1, 1)
    assert (ran.launcher, ran.workers, ran.backend) == (launcher, 2, backend)
    assert witness.numbers_seen() == list(range(101))
    assert not list((tmp_path / "work").iterdir())

    score_table(tiny.make(), input=rows, output=tmp_path / "udf")
    ours, theirs = (read(spark, tmp_path / name).drop("text") for name in ("out", "udf"))
    assert ours.dtypes == theirs.dtypes
    for got, expected in zip(predictions(ours), predictions(theirs), strict=True):
        assert got.pop("scores") == pytest.approx(expected.pop("scores"), abs=1e-4)
        assert got == pytest.approx(expected, abs=1e-4)


@pytest.mark.long
def test_more_ranks_than_rows_and_embeddings(spark, tiny, texts, tmp_path):
    from tests.helpers.bare_engine import plain_means

    folder = tiny.make("bert", "AutoModel")
    score_table(folder, input=texts.limit(1), output=tmp_path / "out", launcher="torch", work_dir=tmp_path)
    (result,) = predictions(read(spark, tmp_path / "out"))
    assert result["embedding"] == pytest.approx(plain_means(folder, singles(TEXTS[:1]))[0], abs=1e-4)


def test_two_ranks_share_one_model(spark, tiny, texts, tmp_path):
    folder = tiny.make("llama", intermediate_size=128)
    ran = score_table(folder, input=texts, output=tmp_path / "out", tensor_parallel=2, work_dir=tmp_path, device="cpu")
    assert (ran.backend, ran.launcher, ran.workers, ran.scored) == ("deepspeed", "horovod", 2, len(TEXTS))
    assert_same_scores(predictions(read(spark, tmp_path / "out")), plain_scores(folder, singles(TEXTS)))


@pytest.mark.long
def test_model_that_deepspeed_cannot_slice_is_refused_and_nothing_is_written(tiny, texts, tmp_path):
    with pytest.raises(UsageError, match=r"^DeepSpeed cannot shard this model over 2 ranks"):
        score_table(
            tiny.make("gpt2"),
            input=texts,
            output=tmp_path / "out",
            tensor_parallel=2,
            launcher="torch",
            work_dir=tmp_path,
        )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"workers": 2}, 'applies only with a "launcher"'),
        ({"workers": 3, "tensor_parallel": 2}, "must be a multiple"),
        ({"launcher": "single", "tensor_parallel": 2}, "runs one worker"),
        ({"tensor_parallel": 4}, "the cluster has 2 task slot"),
        ({"kernel_inject": True, "backend": "packed"}, 'need the backend "deepspeed"'),
        ({"backend": "deepspeed", "precision": "int8"}, "does not run int8"),
    ],
)
def test_settings_that_do_not_go_together(tiny, texts, tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        score_table(tiny.make(), input=texts, output=tmp_path / "out", **settings)
