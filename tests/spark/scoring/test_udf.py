"""The prediction UDF: its results and errors, and how its model is broadcast and kept by the workers."""

import gc
import os
import pickle
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from zipimport import zipimporter

import numpy as np
import pandas as pd
import pytest
import torch
from pyspark.cloudpickle import dumps
from pyspark.errors import PythonException
from pyspark.sql import functions as sql
from transformers import BertConfig, BertForSequenceClassification, pipeline

import sparkhf
from sparkhf import UsageError, predict_udf
from sparkhf.engine.runtime.node_cache import cache_root
from sparkhf.settings.model import ModelSettings
from sparkhf.spark.udf import broadcast, worker
from sparkhf.spark.udf.predict import deploy_model, open_model
from tests.helpers.reference import assert_same_scores, embeddings, open_scorer, plain_scores, singles
from tests.helpers.tiny import TEXTS, VOCABULARY, edit_json, make_tokenizer, numbered

NULLS = {"label": None, "score": None, "scores": None, "truncated": None, "error": None}


def table(spark, texts, kind="string"):
    """Returns a DataFrame of the texts, with their positions as ids."""
    return spark.createDataFrame(list(enumerate(texts)), f"id int, text {kind}")


def results(frame, prediction):
    """Returns the values of the `prediction` column as dicts, in the order of the ids."""
    return [row.p.asDict() for row in frame.select("id", prediction.alias("p")).orderBy("id").collect()]


@pytest.fixture(scope="module")
def classify(spark, tiny):
    """Returns the UDF of a tiny classifier."""
    return sparkhf.predict_udf(tiny.make())


def test_udf_equals_the_pipeline_with_the_designed_struct(spark, tiny, classify):
    assert classify.evalType == sql.PandasUDFType.SCALAR_ITER
    assert classify.returnType.simpleString() == (
        "struct<label:string,score:float,scores:map<string,float>,truncated:boolean,error:string>"
    )
    *scored, null = results(table(spark, [*TEXTS, None]), classify("text"))
    assert_same_scores(scored, plain_scores(tiny.make(), singles(TEXTS)))
    assert null == NULLS


def test_pairs_from_columns_and_from_sql(spark, tiny):
    classify = sparkhf.predict_udf(pipeline("text-classification", str(tiny.make())))
    rows = [("the film", "was good"), ("bad", "great plot")]
    frame = spark.createDataFrame([(0, *rows[0]), (1, *rows[1]), (2, "good", None)], "id int, a string, b string")
    spark.udf.register("classify", classify)
    for prediction in (classify("a", frame.b), sql.expr("classify(a, b)")):
        *scored, null = results(frame, prediction)
        assert_same_scores(scored, plain_scores(tiny.make(), rows))
        assert null == NULLS


def test_embeddings_and_label_lists_pass_through_spark_beside_nulls(spark, tiny):
    frame = table(spark, [None, *TEXTS])
    encoder = tiny.make("bert", "AutoModel")
    tagger = tiny.make(problem_type="multi_label_classification")
    null, *embedded = results(frame, sparkhf.predict_udf(encoder)("text"))
    assert null == {"embedding": None, "truncated": None, "error": None}
    np.testing.assert_allclose(embeddings(embedded), embeddings(open_scorer(encoder).score(singles(TEXTS))), atol=1e-5)
    null, *tagged = results(frame, sparkhf.predict_udf(tagger, threshold=0.999999)("text"))
    assert (null["labels"], [result["labels"] for result in tagged]) == (None, [[]] * len(TEXTS))


def test_streaming(spark, tiny, classify, tmp_path):
    table(spark, TEXTS).write.format("delta").save(str(tmp_path / "in"))
    stream = spark.readStream.format("delta").load(str(tmp_path / "in")).withColumn("p", classify("text"))
    writer = stream.writeStream.format("delta").option("checkpointLocation", str(tmp_path / "checkpoint"))
    writer.trigger(availableNow=True).start(str(tmp_path / "out")).awaitTermination()
    scored = results(spark.read.format("delta").load(str(tmp_path / "out")), sql.col("p"))
    assert_same_scores(scored, plain_scores(tiny.make(), singles(TEXTS)))


def test_one_huge_text_among_short_ones_is_cut_and_flagged(spark, tiny, classify):
    texts = ["good", "the film was great " * 5000, "bad"]
    scored = results(table(spark, texts), classify("text"))
    assert [result["truncated"] for result in scored] == [False, True, False]
    assert_same_scores(scored, plain_scores(tiny.make(), singles(texts)))


def test_partitions_of_only_nulls_only_empty_strings_and_no_rows(spark, tiny, classify):
    partitions = [[(0, None), (1, None)], [(2, ""), (3, "")], []]
    frame = spark.createDataFrame(spark.sparkContext.parallelize(partitions, 3).flatMap(list), "id int, text string")
    scored = results(frame, classify("text"))
    assert scored[:2] == [NULLS, NULLS]
    assert_same_scores(scored[2:], plain_scores(tiny.make(), [("",), ("",)]))


def test_bad_row_gets_an_error_or_fails_the_query_as_asked(spark, tiny, classify):
    frame = table(spark, [b"good", b"\xff"], "binary")
    good, bad = results(frame, classify("text"))
    assert_same_scores([good], plain_scores(tiny.make(), [("good",)]))
    assert bad == {**NULLS, "error": "The text is not valid UTF-8."}
    with pytest.raises(PythonException, match="not valid UTF-8"):
        results(frame, sparkhf.predict_udf(tiny.make(), on_error="fail")("text"))


def test_fault_of_the_machine_fails_the_task(spark, witness):
    edit_json(witness.folder / "config.json", breaks_on=[VOCABULARY.index(token) for token in ("[MASK]", "3", "[SEP]")])
    with pytest.raises(PythonException, match="on fire"):
        results(numbered(spark, 4, 1), sparkhf.predict_udf(**witness.settings)("text"))


@pytest.mark.parametrize("expression", ["id", "array(text)", "struct(text)"])
def test_column_that_is_not_text_is_refused_before_the_model_loads(spark, witness, expression):
    with pytest.raises(PythonException, match="The model takes text"):
        results(numbered(spark, 2, 1), sparkhf.predict_udf(**witness.settings)(sql.expr(expression)))
    assert witness.entries("load") == []


def test_wrong_number_of_columns_is_refused_at_the_call(classify):
    with pytest.raises(sparkhf.UsageError, match="was given 3"):
        classify("a", "b", "c")


def test_model_of_many_blocks_arrives_whole_and_stays_out_of_the_udf(spark, tiny, monkeypatch):
    # As many blocks as a model of 6 GB has.
    folder = tiny.make(initializer_range=0.25)
    monkeypatch.setattr(broadcast, "MAX_BLOCK_BYTES", (folder / "model.safetensors").stat().st_size // 96)
    classify = sparkhf.predict_udf(folder, token="hf_secret")
    assert_same_scores(results(table(spark, TEXTS), classify("text")), plain_scores(folder, singles(TEXTS)))
    pickled = dumps(classify.func, pickle.HIGHEST_PROTOCOL)
    blocks = len(spark.sparkContext._pickled_broadcast_vars._registry)
    spark.sparkContext._pickled_broadcast_vars.clear()
    assert blocks > 96
    assert len(pickled) < 5000
    assert b"hf_secret" not in pickled


def test_udfs_of_one_model_share_its_broadcast(spark, tiny, classify):
    before = spark.sparkContext.broadcast(0)._jbroadcast.id()
    sparkhf.predict_udf(tiny.make(), top_k=1)
    assert spark.sparkContext.broadcast(0)._jbroadcast.id() == before + 1


def test_broadcast_outlives_its_udf_in_a_dataframe_or_in_sql_and_is_then_freed(spark, tiny, monkeypatch):
    monkeypatch.setattr(broadcast, "BYTES_WORTH_A_COLLECTION", 0)
    folder = tiny.make(initializer_range=0.26)
    expected = plain_scores(folder, singles(TEXTS))
    other_model = tiny.make(initializer_range=0.24)
    java = spark.sparkContext._jvm

    def collect_garbage():
        gc.collect()
        java.System.gc()

    # Neither runs before the Python UDF is gone, so no node has the files yet.
    scored = table(spark, TEXTS).select("id", predict_udf(folder)("text").alias("p"))
    collect_garbage()
    last_id = spark.sparkContext.broadcast(0)._jbroadcast.id()
    spark.udf.register("outliving", predict_udf(folder))
    assert spark.sparkContext.broadcast(0)._jbroadcast.id() == last_id + 1
    blocks = deploy_model(spark, ModelSettings(model=folder), {}).predictor.broadcast.sources["model.safetensors"]
    block_id = java.org.apache.spark.storage.BlockId.apply(f"broadcast_{blocks[0]._jbroadcast.id()}_piece0")
    driver_file = Path(blocks[0]._path)
    del blocks
    collect_garbage()
    predict_udf(other_model)
    assert_same_scores(results(scored, sql.col("p")), expected)
    del scored
    collect_garbage()
    assert_same_scores(results(table(spark, TEXTS), sql.expr("outliving(text)")), expected)

    spark.sql("DROP TEMPORARY FUNCTION outliving")
    block_manager = java.org.apache.spark.SparkEnv.get().blockManager()
    deadline = time.monotonic() + 30
    while block_manager.getStatus(block_id).isDefined():
        assert time.monotonic() < deadline, "Spark's cleaner has not freed the model."
        collect_garbage()
    assert_same_scores(results(table(spark, TEXTS), predict_udf(folder)("text")), expected)
    assert not driver_file.exists()


def test_two_hundred_partitions_on_two_cores_load_twice_with_a_thread_each(spark, witness, monkeypatch):
    # Workers are pooled by their environment: these are new ones, and one that would take every core.
    monkeypatch.setitem(spark.sparkContext.environment, "OMP_NUM_THREADS", "8")
    frame = numbered(spark, 400, 200).select(sparkhf.predict_udf(**witness.settings)("text"))
    frame.write.format("noop").mode("overwrite").save()
    assert witness.numbers_seen() == list(range(400))
    assert len(witness.entries("load")) == 2
    assert {entry["threads"] for entry in witness.entries("row")} == {1}


def test_selecting_two_fields_scores_each_row_once(spark, witness):
    scored = numbered(spark, 20).withColumn("p", sparkhf.predict_udf(**witness.settings)("text"))
    scored.select("p.label", "p.score").collect()
    assert witness.numbers_seen() == list(range(20))


def test_filter_on_another_column_scores_only_the_matching_rows(spark, witness):
    numbered(spark, 20).withColumn("p", sparkhf.predict_udf(**witness.settings)("text")).where("id < 5").collect()
    assert witness.numbers_seen() == list(range(5))


def test_filter_on_the_label_scores_each_row_once_when_not_deterministic(spark, witness):
    classify = sparkhf.predict_udf(**witness.settings, deterministic=False)
    assert len(numbered(spark, 20).withColumn("p", classify("text")).where("p.label != 'x'").collect()) == 20
    assert witness.numbers_seen() == list(range(20))


@pytest.mark.parametrize("condition", ["true", "p.label != 'x'"])
def test_show_on_a_million_rows_does_not_wait_for_an_arrow_batch(spark, witness, condition, capsys):
    # A model as slow as a real one: the worker goes on scoring until Spark has stopped it.
    edit_json(witness.folder / "config.json", seconds_a_row=0.01)
    classify = sparkhf.predict_udf(**witness.settings, deterministic=False)
    numbered(spark, 1_000_000).withColumn("p", classify("text")).where(condition).show(5)
    assert "only showing top 5 rows" in capsys.readouterr().out
    assert 5 < len(witness.numbers_seen()) < 500


def test_worker_lets_go_of_the_model_that_it_used_longest_ago_by_memory_and_not_file_size(spark, tmp_path, monkeypatch):
    # These weights are saved in half precision, so they take twice as much memory as their file.
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = BertForSequenceClassification(BertConfig(vocab_size=200_000, **sizes))
    model.half().save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    first, second, third = (
        deploy_model(spark, ModelSettings(model=tmp_path), {"top_k": k}).predictor for k in (1, 2, 3)
    )
    # The first load of a process also imports modules, whose memory would count as the model's.
    open_scorer(tmp_path)
    monkeypatch.setattr(worker, "MAX_LOADED_MODEL_BYTES", 5 * first.broadcast.size)
    monkeypatch.setattr(worker, "_loaded", type(worker._loaded)())
    for predictor in (first, second, first, third):
        list(predictor.predict([pd.Series(["good"])]))
    assert list(worker._loaded) == [first.spec, third.spec]


def test_looking_for_a_gpu_loads_no_model(spark, tiny, monkeypatch):
    with open_model(ModelSettings(model=tiny.make(), device="cuda"), {}) as model:
        predictor = model.deploy(spark).predictor
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert predictor.try_out(loads_model=False).backends == set() and predictor.spec not in worker._loaded


def test_cuda_without_a_gpu_is_an_error_on_the_driver(spark, tiny):
    if not torch.cuda.is_available():
        with pytest.raises(UsageError, match=r'^"device" is "cuda", but torch sees no GPU'):
            predict_udf(tiny.make(), device="cuda")


def test_weights_cut_short_in_the_node_cache_are_fetched_again_by_workers_that_had_loaded_them(spark, tiny):
    folder = tiny.make(initializer_range=0.27)
    classify = sparkhf.predict_udf(folder)
    results(table(spark, TEXTS), classify("text"))
    weights = (folder / "model.safetensors").read_bytes()
    (cached,) = (file for file in cache_root().glob("files-*/model.safetensors") if file.read_bytes() == weights)
    os.truncate(cached, 100)
    assert_same_scores(results(table(spark, TEXTS), classify("text")), plain_scores(folder, singles(TEXTS)))
    assert cached.read_bytes() == weights


def test_next_task_of_a_worker_need_not_read_pysparks_zip_file_again(spark, classify):
    @sql.pandas_udf("long")
    def count_importers_at_the_end(batches: Iterator[pd.Series]) -> Iterator[pd.Series]:
        row_count = sum(map(len, batches))
        importers = [each for each in sys.path_importer_cache.values() if isinstance(each, zipimporter)]
        yield pd.Series([len(importers)] * row_count)

    rows = spark.range(0, 1, 1, 1).selectExpr("'good' AS text")
    # Spark runs two UDFs in one worker if one takes the other's result.
    assert rows.select(count_importers_at_the_end(classify("text"))).first()[0] == 0
