"""Writes the measurements into docs/benchmark.md, and draws its chart."""

import re
from statistics import median

from benchmarks.contenders import CONTENDERS

BASELINE = "pipeline UDF, batch 32"
LENGTHS = {"short": "SST-2", "long": "IMDB"}
FP32_PEERS = [each.name for each in CONTENDERS if not (each.precision or each.embeds or "int8" in each.name)]
INT8_PEERS = [each.name for each in CONTENDERS if "int8" in each.name]
TARGETS = [
    ("`exact` over the pipeline UDF at batch 32", "sparkhf exact", [BASELINE], (2.0, 2.5)),
    ("`exact` over the fastest fp32 peer", "sparkhf exact", FP32_PEERS, (1.1, 1.1)),
    ("`fast` over the pipeline UDF at batch 32", "sparkhf fast", [BASELINE], (3.5, 3.5)),
    ("`fast` over the faster ONNX Runtime int8", "sparkhf fast", INT8_PEERS, (1.0, 1.0)),
    ("`exact` through Spark over the bare engine", "sparkhf exact", ["bare exact"], (0.9, 0.9)),
    ("`fast` through Spark over the bare engine", "sparkhf fast", ["bare fast"], (0.9, 0.9)),
]


def _table(header, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def _contender_row(results, contender):
    cells = [f"**{contender.name}**" if contender.precision else contender.name]
    for length in LENGTHS:
        rates = results["rates"][length][contender.name]
        agreement = results["agreement"][length][contender.name]
        cells.append(f"{median(rates):.1f} ({min(rates):.1f}-{max(rates):.1f})")
        cells.append(f"cosine {agreement:.4f}" if contender.embeds else f"{agreement:.1%}")
    start = results["starts"][contender.name]
    again = f" ({start['again']})" if "again" in start else ""
    return [*cells, f"{start['cold']}{again}", f"{start['megabytes']:,}"]


def _target_row(results, title, ours, peers, targets):
    cells = [title]
    for length, target in zip(LENGTHS, targets, strict=True):
        rates = results["rates"][length]
        ratio = median(rates[ours]) / max(median(rates[peer]) for peer in peers)
        cells.append(f"{ratio:.2f}x (target {target}x{'' if ratio >= target else ', **missed**'})")
    return cells


def markdown(results):
    header = ["Way"]
    for dataset in LENGTHS.values():
        header += [f"{dataset} rows/s", "Agreement"]
    header += ["Cold start, s", "Peak worker, MB"]
    small, large = results["growth"]
    return "\n\n".join(
        [
            f"{results['machine']}. {results['rows']['short']} SST-2 sentences and {results['rows']['long']} IMDB "
            f"reviews; the median (and range) of {results['repeats']} repeats.",
            _table(header, [_contender_row(results, contender) for contender in CONTENDERS]),
            _table(["Warm", "Short text", "Long text"], [_target_row(results, *target) for target in TARGETS]),
            f"With `fast`, {small['rows']:,} rows took {small['seconds']} s and {large['rows']:,} took "
            f"{large['seconds']} s: {large['seconds'] / small['seconds']:.1f} times as long (target: at most 11). "
            f"A worker peaked at {small['megabytes']:,} MB and {large['megabytes']:,} MB.",
        ]
    )


def draw(results, file):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    shown = [contender for contender in CONTENDERS if not contender.embeds][::-1]
    for axes, (length, dataset) in zip(figure.subplots(1, 2, sharey=True), LENGTHS.items(), strict=True):
        rates = results["rates"][length]
        ratios = [median(rates[contender.name]) / median(rates[BASELINE]) for contender in shown]
        colours = ["#e25a1c" if contender.precision else "#9aa5b1" for contender in shown]
        axes.bar_label(axes.barh([each.name for each in shown], ratios, color=colours), fmt="%.1fx", padding=3)
        axes.set(title=f"{length.capitalize()} text ({dataset})", xlabel="Speed over the pipeline UDF at batch 32")
        axes.margins(x=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=110)


def publish(results, docs):
    page = docs / "benchmark.md"
    between_marks = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)
    page.write_text(between_marks.sub(lambda _: markdown(results) + "\n", page.read_text()))
    draw(results, docs / "benchmark.png")
