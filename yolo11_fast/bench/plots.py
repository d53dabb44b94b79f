"""Results as figures."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from yolo11_fast.bench.results import OURS, STOCK, Rows
from yolo11_fast.bench.tables import METRICS
from yolo11_fast.bench.targets import Verdict

SCORES = ("map", "accuracy")


def ratio_plot(verdicts: Sequence[Verdict], gpu: str | None) -> Figure | None:
    ratios = [verdict for verdict in verdicts if verdict.target.how == "×"]
    if not ratios:
        return None
    figure = Figure(figsize=(11, 1.5 + 0.22 * len(ratios)), layout="constrained")
    axes, places = figure.subplots(), range(len(ratios))
    colours = ["tab:blue" if verdict.met else "tab:orange" for verdict in ratios]
    bars = axes.barh(places, [verdict.value - 1 for verdict in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{verdict.value:.2f}×" for verdict in ratios], padding=3, fontsize=7)
    axes.scatter(
        [verdict.target.bound for verdict in ratios], places, marker="|", color="black", label="target", zorder=3
    )
    labels = [f"{each.target.kind} {each.name}: {METRICS[each.target.metric][0]}, {each.baseline}" for each in ratios]
    axes.set_yticks(places, labels, fontsize=7)
    axes.set_xscale("log", base=2)
    axes.set(ylim=(len(ratios), -1), xlabel="times better than the baseline", title=gpu)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.use_sticky_edges = False
    axes.margins(x=0.1)
    axes.legend(loc="lower right")
    return figure


def convergence_plot(rows: Rows) -> Figure | None:
    curves = {key: (score, row.series[score]) for key, row in rows.items() for score in SCORES if score in row.series}
    names = list(dict.fromkeys(key.name for key in curves))
    if not names:
        return None
    figure = Figure(figsize=(6 * len(names), 4), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        for variant, colour in ((STOCK, "tab:grey"), (OURS, "tab:blue")):
            seeds = [curve for key, curve in curves.items() if key.name == name and key.variant.startswith(variant)]
            for index, (score, curve) in enumerate(seeds):
                axes.set_ylabel(METRICS[score][0])
                axes.plot(range(1, len(curve) + 1), curve, color=colour, linewidth=1, label=None if index else variant)
        axes.set(title=name, xlabel="epoch")
        axes.legend()
    return figure
