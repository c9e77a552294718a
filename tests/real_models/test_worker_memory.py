"""The memory of a Python worker, from its start on a node with an empty cache. A serverless UDF may take 1 GB."""

import json
import sys

import pytest

from tests.helpers.reference import MINILM, SST2_MODEL
from tests.helpers.spark.commands import run, summary

CAP_MB = 900
# A thread of the driver kills any worker that passes the cap, as the platform would, and Spark tries no task again.
UNDER_THE_CAP = """
import json, re, sys, threading, time
from contextlib import suppress
from pathlib import Path
import psutil, sparkhf
from sparkhf.engine.calibration import SENTENCES

model, precision, measure, cap = json.loads(sys.argv[1])
peaks = [0]

def watch():
    while True:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error, OSError, TypeError):
                if "pyspark.daemon" in process.cmdline():
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peaks.append(int(re.search(measure + r":\\s+(\\d+)", status)[1]) >> 10)
                    if peaks[-1] > cap:
                        process.kill()
        time.sleep(0.05)

spark = sparkhf.spark_session({"spark.master": "local[1]"})
threading.Thread(target=watch, daemon=True).start()
texts = [(f"{number} " + " ".join(SENTENCES[number % 20 :][: 1 + number]),) for number in range(60)]
results = spark.createDataFrame(texts, "text string").select(sparkhf.predict_udf(model, precision=precision)("text"))
print(json.dumps([sum(result.error is None for (result,) in results.collect()), max(peaks)]))
"""


# VmHWM is the peak of the resident set. RssAnon leaves out mapped files, which a container's limit can reclaim.
@pytest.mark.parametrize(
    ("model", "precision", "measure"),
    [
        (MINILM, "exact", "VmHWM"),
        (MINILM, "fast", "VmHWM"),
        (SST2_MODEL, "exact", "VmHWM"),
        (SST2_MODEL, "fast", "RssAnon"),
    ],
)
def test_first_load_and_long_texts_stay_under_the_cap(tmp_path, model, precision, measure):
    command = [sys.executable, "-c", UNDER_THE_CAP, json.dumps([model, precision, measure, CAP_MB])]
    scored, peak = summary(run(command, tmp_path, SPARKHF_CACHE_DIR=str(tmp_path / "node")))
    assert scored == 60
    assert 300 < peak <= CAP_MB
