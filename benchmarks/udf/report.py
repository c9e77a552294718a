"""Formats the measurements of the UDFs as Markdown, writes them into docs/benchmark.md, and draws its chart."""

import re
from statistics import median

from benchmarks.common import markdown_table
from benchmarks.udf.bare_engine import RELEASE
from benchmarks.udf.contenders import CONTENDERS

BASELINE = "pipeline UDF, batch 32"
DATASET_BY_LENGTH = {"short": "SST-2", "long": "IMDB"}
CLASSIFIERS = [contender for contender in CONTENDERS if not contender.embeds]
PEERS = [contender.name for contender in CLASSIFIERS if not contender.is_sparkhf]
FP32_PEERS = [name for name in PEERS if "int8" not in name]
INT8_PEERS = [name for name in PEERS if "int8" in name]
EMBEDDING_PEERS = [contender.name for contender in CONTENDERS if contender.embeds and not contender.is_sparkhf]
PIPELINES = [name for name in PEERS if name.startswith("pipeline")]
# Each has a title, one of sparkhf's contenders, and some peers. It is compared with the fastest of those.
COMPARISONS = [
    ("`exact` over the pipeline UDF at batch 32", "sparkhf exact", [BASELINE]),
    ("`exact` over the pipeline UDF at its best batch size", "sparkhf exact", PIPELINES),
    ("`exact` over the fastest fp32 peer", "sparkhf exact", FP32_PEERS),
    ("`fast` over the pipeline UDF at batch 32", "sparkhf fast", [BASELINE]),
    ("`fast` over the pipeline UDF at its best batch size", "sparkhf fast", PIPELINES),
    ("`fast` over the fastest int8 peer", "sparkhf fast", INT8_PEERS),
    ("`fast` embeddings over the fastest peer, at any cosine", "sparkhf fast, embeddings", EMBEDDING_PEERS),
    (f"`fast` over that of commit {RELEASE}, both without Spark", "bare fast", ["released fast"]),
    ("`exact` on Spark over the engine without Spark", "sparkhf exact", ["bare exact"]),
    ("`fast` on Spark over the engine without Spark", "sparkhf fast", ["bare fast"]),
]
GENERATED_SECTION = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)


def _format_contender(results, contender):
    cells = [f"**{contender.name}**" if contender.is_sparkhf else contender.name]
    for length in DATASET_BY_LENGTH:
        rates = results["rates"][length][contender.name]
        agreement = results["agreement"][length][contender.name]
        cells.append(f"{median(rates):.1f} ({min(rates):.1f}-{max(rates):.1f})")
        cells.append(f"cosine {agreement:.4f}" if contender.embeds else f"{agreement:.1%}")
    start = results["starts"][contender.name]
    second_start = f" ({start['again']})" if "again" in start else ""
    return [*cells, f"{start['cold']}{second_start}", f"{start['megabytes']:,}"]


def _format_comparison(results, title, name, peers):
    cells = [title]
    for length in DATASET_BY_LENGTH:
        rates = results["rates"][length]
        speedup = median(rates[name]) / max(median(rates[peer]) for peer in peers)
        cells.append(f"{speedup:.2f}x")
    return cells


def format_results(results):
    """Returns the generated section of docs/benchmark.md."""
    conditions = (
        f"{results['machine']}. {results['rows']['short']} SST-2 sentences and {results['rows']['long']} IMDB "
        f"reviews; the median (and range) of {results['repeats']} repeats."
    )
    header = ["UDF"]
    for dataset in DATASET_BY_LENGTH.values():
        header += [f"{dataset} rows/s", "Agreement"]
    header += ["Cold start, s", "Peak worker memory, MB"]
    contender_table = markdown_table(header, [_format_contender(results, contender) for contender in CONTENDERS])
    comparison_table = markdown_table(
        ["Speed in warm workers", "Short text", "Long text"],
        [_format_comparison(results, title, name, peers) for title, name, peers in COMPARISONS],
    )
    small, large = results["growth"]
    growth = (
        f"With `fast`, {small['rows']:,} rows took {small['seconds']} s and {large['rows']:,} took "
        f"{large['seconds']} s: {large['seconds'] / small['seconds']:.1f} times as long. "
        f"A worker peaked at {small['megabytes']:,} MB and {large['megabytes']:,} MB."
    )
    return "\n\n".join([conditions, contender_table, comparison_table, growth])


def draw_chart(results, file):
    """Saves a bar chart of each classifier's speed over the baseline, on short and on long text."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    # matplotlib draws the first bar at the bottom.
    contenders = CLASSIFIERS[::-1]
    names = [contender.name for contender in contenders]
    colours = ["#e25a1c" if contender.is_sparkhf else "#9aa5b1" for contender in contenders]
    for axes, (length, dataset) in zip(figure.subplots(1, 2, sharey=True), DATASET_BY_LENGTH.items(), strict=True):
        rates = results["rates"][length]
        speedups = [median(rates[name]) / median(rates[BASELINE]) for name in names]
        bars = axes.barh(names, speedups, color=colours)
        axes.bar_label(bars, fmt="%.1fx", padding=3)
        axes.set(title=f"{length.capitalize()} text ({dataset})", xlabel="Speed over the pipeline UDF at batch 32")
        axes.margins(x=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=110)


def update_docs(results, docs_folder):
    """Replaces the generated section of benchmark.md, and its chart."""
    page = docs_folder / "benchmark.md"
    page.write_text(GENERATED_SECTION.sub(lambda _: format_results(results) + "\n", page.read_text()))
    draw_chart(results, docs_folder / "benchmark.png")
