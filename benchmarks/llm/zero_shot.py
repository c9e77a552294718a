"""Times zero-shot-classification with a language model on AG News, beside "choices" with the very same prompt."""

from contextlib import ExitStack

import numpy as np

from benchmarks.common import log_progress, order_for_repeat, print_table, time_call
from benchmarks.data import read_sample
from benchmarks.llm.large_model import SMALL_MODEL, open_scorer
from sparkhf.tasks.label_prompt import texts_around

MODELS = (SMALL_MODEL, "google/flan-t5-base")
LABELS = ["World", "Sports", "Business", "Science and technology"]
ROWS = 200
REPEATS = 2


def _measure(model, rows, gold):
    options_by_way = {
        "labels": {"task": "zero-shot-classification", "labels": LABELS},
        "choices": {
            "task": "text-generation",
            "choices": LABELS,
            "template": "{text}".join(texts_around(LABELS, None)),
        },
    }
    seconds = {way: [] for way in options_by_way}
    with ExitStack() as cleanup:
        scorers = {way: open_scorer(model, cleanup, **options) for way, options in options_by_way.items()}
        answers = {}

        def score(way):
            answers[way] = [result.get("label") or result["text"] for result in scorers[way].score(rows)]

        for repeat in range(REPEATS):
            for way in order_for_repeat(scorers, repeat):
                seconds[way].append(time_call(score, way))
    rates = {way: len(rows) / min(times) for way, times in seconds.items()}
    accuracies = [f"{np.mean(np.array(answers[way]) == gold):.1%}" for way in ("choices", "labels")]
    speeds = [f"{rates['choices']:.1f}", f"{rates['labels']:.1f}", f"{rates['labels'] / rates['choices']:.2f}"]
    return [model, *speeds, *accuracies]


def run(scratch, data):
    sample = read_sample(data / "ag_news/test.parquet", ROWS)
    gold = np.array(LABELS)[sample["label"].to_numpy()]
    table = []
    for model in MODELS:
        table.append(_measure(model, [(text,) for text in sample["text"]], gold))
        log_progress(*table[-1])
    print_table(
        ["Model", "`choices`, rows/s", "`labels`, rows/s", "Ratio", "`choices`, right", "`labels`, right"], table
    )
