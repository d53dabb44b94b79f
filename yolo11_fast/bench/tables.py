"""Rows and verdicts as tables for the terminal."""

from collections.abc import Iterator, Sequence

from rich import box
from rich.table import Column, Table
from rich.text import Text

from yolo11_fast.bench.results import Rows
from yolo11_fast.bench.targets import Verdict

# Each metric's heading and format, in the order of the columns.
METRICS = {
    "gpu_ms": ("GPU ms", ".3f"),
    "forward_gpu_ms": ("forward ms", ".3f"),
    "wall_ms": ("wall ms", ".3f"),
    "spread": ("±", ".1%"),
    "host_ms": ("host ms", ".3f"),
    "first_images_per_s": ("first epoch images/s", ",.0f"),
    "images_per_s": ("images/s", ",.0f"),
    "first_cpu_ms": ("first epoch CPU ms/image", ".2f"),
    "cpu_ms": ("CPU ms/image", ".2f"),
    "start_up_s": ("start-up s", ".1f"),
    "whole_call_s": ("whole call s", ".1f"),
    "compilations": ("kernels compiled", ".0f"),
    "syncs": ("syncs", ".3g"),
    "extra_mib": ("extra MiB", ",.1f"),
    "peak_mib": ("peak MiB", ",.0f"),
    "bandwidth_share": ("of copy bandwidth", ".0%"),
    "tflops": ("TFLOP/s", ".1f"),
    "first_loss": ("first loss", ".5g"),
    "map": ("mAP50-95", ".4f"),
    "accuracy": ("accuracy", ".4f"),
    "boxes": ("boxes", ".0f"),
}


def _table(title: str, labels: Sequence[str], figures: Sequence[str]) -> Table:
    columns = [Column(label, overflow="fold") for label in labels]
    columns += [Column(heading, justify="right", overflow="fold") for heading in figures]
    return Table(*columns, title=title, title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True)


def row_tables(rows: Rows) -> Iterator[Table]:
    """One for each kind of job that has figures."""
    for kind in dict.fromkeys(key.kind for key in rows):
        measured = {key: row.metrics for key, row in rows.items() if key.kind == kind and row.metrics}
        shown = [metric for metric in METRICS if any(metric in metrics for metrics in measured.values())]
        if not shown:
            continue
        table = _table(kind, ("input", "variant"), [METRICS[metric][0] for metric in shown])
        for name in dict.fromkeys(key.name for key in measured):
            for index, key in enumerate(key for key in measured if key.name == name):
                metrics = measured[key]
                cells = [format(metrics[metric], METRICS[metric][1]) if metric in metrics else "" for metric in shown]
                table.add_row(Text("" if index else name), key.variant, *cells)
        yield table


def target_table(verdicts: Sequence[Verdict]) -> Table:
    table = _table("targets (set for an H100)", ("job", "metric", "against"), ("measured", "target", ""))
    for verdict in verdicts:
        target = verdict.target
        heading, style = METRICS[target.metric]
        alone = (f"{verdict.value:{style}}", f"{target.how} {target.bound:{style}}")
        figures = {
            "×": (f"{verdict.value:.2f}×", f"≥ {target.bound:.3g}×"),
            "+": (f"{verdict.value:+{style}}", f"≤ {target.bound:+{style}} ({target.variant})"),
        }.get(target.how, alone)
        outcome = "[green]met" if verdict.met else "[red]missed"
        table.add_row(Text(f"{target.kind} {verdict.name}"), heading, verdict.baseline or "", *figures, outcome)
    return table
