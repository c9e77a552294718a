"""Benchmarks of sparkhf's speed and quality beside other libraries. docs/benchmark.md has the results."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"

os.environ.update(
    SPARK_LOCAL_IP="127.0.0.1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    ORT_DISABLE_TELEMETRY="1",
    # One worker runs on each core, so every contender gets one thread.
    TOKENIZERS_PARALLELISM="false",
    OMP_NUM_THREADS="1",
)
# OpenVINO and NNCF send no telemetry if they cannot import this package.
sys.modules["openvino_telemetry"] = None
