"""Times the UDF and the job against a server that answers every request after a fixed latency."""

import asyncio
import json
import multiprocessing
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import pandas as pd
from pyspark.sql import functions as sql

import sparkhf
from benchmarks.common import QUIET_SPARK, log_progress, print_table, time_call

LATENCY_SECONDS = 0.2
CONCURRENCIES = (16, 64)
UDF_SECONDS = 20
JOB_SECONDS = 135
ARROW_BATCH_ROWS = 100
REPLY = {
    "choices": [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Fine."}}],
    "usage": {"prompt_tokens": 20, "completion_tokens": 2, "total_tokens": 22},
}


async def _answer(reader, writer):
    body = json.dumps(REPLY).encode()
    response = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            headers = (await reader.readuntil(b"\r\n\r\n")).lower()
            await reader.readexactly(int(headers.partition(b"content-length:")[2].split()[0]))
            await asyncio.sleep(LATENCY_SECONDS)
            writer.write(response)


def _serve(listener):
    async def serve_forever():
        await (await asyncio.start_server(_answer, sock=listener, backlog=1024)).serve_forever()

    asyncio.run(serve_forever())


@contextmanager
def slow_server():
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    process = multiprocessing.get_context("fork").Process(target=_serve, args=[listener], daemon=True)
    process.start()
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    finally:
        process.kill()


def build_peer_udf(url, concurrency_per_task):
    """Returns the UDF that a careful user writes: one client for a task, a semaphore, and `gather` for each batch."""

    @sql.pandas_udf("string")
    def ask(batches: Iterator[pd.Series]) -> Iterator[pd.Series]:
        import openai

        client = openai.AsyncOpenAI(base_url=url, api_key="none")
        semaphore = asyncio.Semaphore(concurrency_per_task)

        async def ask_one(text):
            async with semaphore:
                reply = await client.chat.completions.create(model="m", messages=[{"role": "user", "content": text}])
            return reply.choices[0].message.content

        async def ask_all(texts):
            return await asyncio.gather(*map(ask_one, texts))

        with asyncio.Runner() as runner:
            for batch in batches:
                yield pd.Series(runner.run(ask_all(batch)))

    return ask


def _texts(spark, rows, partitions):
    return spark.range(0, rows, 1, partitions).selectExpr("id", "concat('Ticket number ', id) AS text")


def _time_udf(udf, texts):
    return time_call(texts.select(udf("text")).write.format("noop").mode("append").save)


def _measure(spark, url, concurrency, folder):
    """Returns the share of the possible rate that the peer, the UDF and the job reach."""
    possible_rate = concurrency / LATENCY_SECONDS
    slots = spark.sparkContext.defaultParallelism
    settings = {"endpoint": url, "max_concurrency": concurrency}
    shares = []
    for udf in (build_peer_udf(url, concurrency // slots), sparkhf.predict_udf("m", **settings)):
        _time_udf(udf, _texts(spark, 4 * concurrency, slots))
        shares.append(UDF_SECONDS / _time_udf(udf, _texts(spark, int(possible_rate * UDF_SECONDS), slots)))
    for name, rows in (("warm-up", concurrency), ("timed", int(possible_rate * JOB_SECONDS))):
        _texts(spark, rows, slots).write.format("delta").save(source := f"{folder}/{name}-{concurrency}")
        summary = sparkhf.score_table("m", input=source, output=f"{source}-scored", key="id", **settings)
        assert (summary.scored, summary.errors) == (rows, 0)
    return [*shares, JOB_SECONDS / summary.seconds]


def run(folder, data):
    with slow_server() as url:
        batch_size = {"spark.sql.execution.arrow.maxRecordsPerBatch": str(ARROW_BATCH_ROWS)}
        spark = sparkhf.spark_session({**QUIET_SPARK, **batch_size, "spark.master": "local[2]"})
        rows = []
        for concurrency in CONCURRENCIES:
            rows.append([concurrency, *(f"{share:.1%}" for share in _measure(spark, url, concurrency, folder))])
            log_progress(*rows[-1])
        spark.stop()
    print_table(["`max_concurrency`", "asyncio UDF", "`predict_udf`", "`score_table`, start to end"], rows)
