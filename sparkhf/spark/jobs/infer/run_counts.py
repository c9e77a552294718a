"""The counts of a run as its commit records them, from which `history` and later runs learn what it did.

They hold numbers, labels and sparkhf's own messages, and never a value of a row.
"""

import time
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import asdict
from itertools import islice
from typing import Any

from sparkhf.spark.io.tables import Table
from sparkhf.spark.jobs.infer.label_shares import EARLIER_RUNS, MAX_RECORDED_LABELS, LabelCounts
from sparkhf.spark.jobs.infer.outcome import Outcome, PredictionOutcome

# Earlier runs are looked for among this many of the output's commits.
SEARCHED_COMMITS = 100


def counts_as_record(outcome: Outcome) -> dict[str, Any]:
    """Returns the entries of a commit's record that say what the run has done so far."""
    return {
        "seconds": round(time.monotonic() - outcome.started, 1),
        "warnings": list(dict.fromkeys([*outcome.warnings, *_mention_input_warnings(outcome.input_warning_count)])),
        "counts": {name: _count_prediction(each) for name, each in outcome.predictions.items()},
    }


def _mention_input_warnings(count: int) -> list[str]:
    """Returns what stands in for the warnings about the input, which may quote a line of a file."""
    return [f"Reading the input gave {count:,} warning(s), which are in the job's log."] if count else []


def _count_prediction(outcome: PredictionOutcome) -> dict[str, Any]:
    counts = outcome.worker_metrics.counts
    return {
        "scored": counts["scored"],
        "reused": outcome.reused,
        "failed": outcome.failed,
        "seconds": round(outcome.seconds, 1),
        "model_seconds": round(outcome.model_seconds, 3),
        "tokens": counts["input_tokens"] + counts["output_tokens"],
        "labelled_rows": outcome.labels.rows,
        "labels": dict(outcome.labels.by_label.most_common(MAX_RECORDED_LABELS)),
        "warnings": outcome.all_warnings,
        **({"cascade": asdict(outcome.cascade)} if outcome.cascade.rows else {}),
    }


def read_label_counts(counts: Mapping[str, Any]) -> LabelCounts:
    """Returns the labels in what a record's "counts" have for one prediction."""
    return LabelCounts(counts["labelled_rows"], Counter(counts["labels"]))


def count_earlier_labels(output: Table, names: Collection[str]) -> LabelCounts:
    """Returns the labels of the last runs that gave any to the prediction, which may have had several names."""
    recorded = (
        read_label_counts(counts)
        for commit in islice(output.commits(), SEARCHED_COMMITS)
        for name, counts in (commit.record or {}).get("counts", {}).items()
        if name in names and counts["labels"]
    )
    return sum(islice(recorded, EARLIER_RUNS), LabelCounts())
