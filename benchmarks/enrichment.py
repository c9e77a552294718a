"""Times four predictions in one run beside four chained jobs, each of which reads the table that the last one wrote.

The models are tiny, so that the time is the job's own: a sentiment, a topic, redacted entities and an embedding of
made-up tickets, all of them distinct. Each case times a first run, and a run after 1% more tickets were appended.

submitted:  each job is a spark-submit of its own, as under a scheduler
session:    all jobs are calls in one warm session, as in a notebook
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import sparkhf
from benchmarks import ROOT, common
from benchmarks.job_costs import SESSION
from tests.helpers.text_tasks import tagger
from tests.helpers.tiny import WORDS, TinyModels

HEADER = ["Case", "Run", "Four chained jobs, s", "One run, s", "Share of the time"]
RUNS = ("first run", "1% appended")
WARM_UP_ROWS = 2000


def make_predictions(folder):
    tiny = TinyModels(folder)
    return {
        "sentiment": {"model": str(tiny.make()), "template": "{subject}\n{body}"},
        "topic": {"model": str(tiny.make("roberta")), "column": "body"},
        "people": {"model": str(tagger(tiny)), "column": "body", "redact": ["PER"]},
        "vector": {"model": str(tiny.make("bert", "AutoModel")), "column": "body"},
    }


def append_tickets(spark, path, start, end):
    def words(count, salt):
        word = f"split('{' '.join(WORDS)}', ' ')[pmod(hash(id, place, {salt}), {len(WORDS)})]"
        return f"array_join(transform(sequence(1, {count}), place -> {word}), ' ')"

    rows = spark.range(start, end).selectExpr("id", f"{words(4, 0)} AS subject", f"{words(16, 1)} AS body")
    rows.write.format("delta").mode("append").save(str(path))


def call_in_session(settings):
    sparkhf.score_table(**settings)


def submit(settings):
    config = Path(settings["output"]).with_suffix(".yaml")
    config.write_text(json.dumps(settings))
    command = ["spark-submit", "--driver-memory", SESSION["spark.driver.memory"], ROOT / "jobs/infer.py"]
    environment = {**os.environ, "PYSPARK_PYTHON": sys.executable}
    subprocess.run([*command, "--config", config], env=environment, check=True, capture_output=True)


def run_chained(run_job, source, folder, predictions):
    for name, own in predictions.items():
        run_job({**own, "input": str(source), "output": str(folder / name), "key": "id", "output_column": name})
        source = folder / name


def run_as_one(run_job, source, folder, predictions):
    run_job({"input": str(source), "output": str(folder / "enriched"), "key": "id", "predictions": predictions})


def check_same_labels(spark, folder):
    answers = ["id", "sentiment.label", "topic.label", "people.redacted", "size(vector.embedding)"]
    chained, as_one = (spark.read.format("delta").load(str(folder / name)) for name in ("vector", "enriched"))
    differing = chained.selectExpr(answers).exceptAll(as_one.selectExpr(answers)).count()
    # A near tie of a random model may fall either way in another batch.
    if differing > chained.count() / 1000 or as_one.count() != chained.count():
        raise SystemExit(f"The two outputs differ in {differing:,} rows.")


def measure(spark, run_job, folder, predictions, rows, repeat):
    """Returns the seconds of each contender in each of RUNS."""
    source = folder / "tickets"
    seconds = {}
    for run, (start, end) in zip(RUNS, [(0, rows), (rows, rows + rows // 100)], strict=True):
        append_tickets(spark, source, start, end)
        for contender in common.order_for_repeat([run_chained, run_as_one], repeat):
            seconds[run, contender] = common.time_call(contender, run_job, source, folder, predictions)
            common.log_progress(run, contender.__name__, f"{seconds[run, contender]:.1f} s")
    check_same_labels(spark, folder)
    return seconds


def main():
    cases = {"submitted": submit, "session": call_in_session}
    parser = common.make_parser("benchmarks.enrichment", __doc__)
    common.add_cases_argument(parser, cases)
    parser.add_argument("--rows", type=int, default=50_000, help="the number of tickets")
    parser.add_argument("--repeats", type=int, default=1, help="how often each is timed; the median counts")
    options = parser.parse_args()
    table = []
    with tempfile.TemporaryDirectory(prefix="sparkhf-benchmark-") as scratch:
        folder = Path(scratch)
        predictions = make_predictions(folder / "models")
        spark = sparkhf.spark_session(SESSION)
        # This fills the node's cache with the models, and warms the session.
        measure(spark, call_in_session, folder / "warm-up", predictions, WARM_UP_ROWS, repeat=0)
        for case in common.selected_cases(parser, options, cases):
            repeats = [
                measure(spark, cases[case], folder / f"{case}-{repeat}", predictions, options.rows, repeat)
                for repeat in range(options.repeats)
            ]
            for run in RUNS:
                chained, as_one = (
                    statistics.median(seconds[run, contender] for seconds in repeats)
                    for contender in (run_chained, run_as_one)
                )
                table.append([case, run, f"{chained:.1f}", f"{as_one:.1f}", f"{as_one / chained:.0%}"])
    common.print_table(HEADER, table)


if __name__ == "__main__":
    main()
