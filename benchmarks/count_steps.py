"""Counts one training step of each model with tools/virtual-gpu/count-step, and rewrites results/counted/."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import click

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "benchmarks" / "results" / "counted"
VARIANTS = ("stock", "accelerated")


class Step(NamedTuple):
    name: str
    options: str = ""
    target: str = ""
    is_on_oldest: bool = False


STEPS = (
    Step("YOLO11n", target="3.7 ms, 530 launches"),
    Step("YOLO11s", "--model yolo11s.yaml", "6.6 ms"),
    Step("YOLO11m", "--model yolo11m.yaml", "14.9 ms"),
    Step("YOLO11x", "--model yolo11x.yaml", "33.3 ms"),
    Step("YOLO11n, batch 64", "--batch 64"),
    Step("YOLO11n, batch 4, 1280 px", "--batch 4 --imgsz 1280"),
    Step("YOLOv8n", "--model yolov8n.yaml"),
    Step("YOLO11n with ReLU", "--activation ReLU", "within 5% of YOLO11n"),
    Step("YOLO11n on Ultralytics 8.3", "", "within 5% of YOLO11n", is_on_oldest=True),
    Step("YOLO11n-seg", "--model yolo11n-seg.yaml", "no host wait"),
    Step("YOLO11n-pose", "--model yolo11n-pose.yaml", "no host wait"),
    Step("YOLO11n-obb", "--model yolo11n-obb.yaml", "no host wait"),
    Step("YOLO11n-cls, 224 px", "--model yolo11n-cls.yaml --imgsz 224", "no host wait"),
)
INTRODUCTION = """\
# One training step, counted and modelled

**Nothing here is measured.** Launches, bytes and host waits are counted on the virtual GPU. The time is
{time_model}.
[The virtual GPU](../../../tools/virtual-gpu/README.md#count-step) gives the method, and what it leaves out.
`make counts` rewrites this page and `counts.json`.

Forward, loss and backward in fp16, at batch 16 and 640 px unless named, with PyTorch {torch}, Triton {triton} and
Ultralytics {ultralytics}. Each cell is stock → accelerated. The accelerated counts are those of the step's graphs,
and the launches outside them are listed apart. The launch configs are those
[measured on an H100](../../../docs/calibration.md), which leave more passes to cuDNN than the targets assume.

| model | launches | GB moved | modelled ms | target | host waits | GB kept for backward | outside the graphs |
|---|---|---|---|---|---|---|---|
"""


def count(step: Step, variant: str, oldest: str | None) -> dict[str, Any]:
    paths = [oldest if step.is_on_oldest else None, os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    command = [str(ROOT / "tools" / "virtual-gpu" / "count-step"), "--json", *step.options.split(), variant]
    result = subprocess.run(command, env=environment | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    if result.returncode:
        click.echo(f"FAILED {step.name}, {variant}:\n{result.stderr}", err=True)
        return {}
    click.echo(f"done {step.name}, {variant}")
    table = json.loads(result.stdout)
    for family in table["families"].values():
        del family["kernels"]
    return table


def line(step: Step, counts: dict[str, dict[str, Any]]) -> str:
    def cell(figure: Any) -> str:
        return " → ".join(figure(counts[variant]) if counts.get(variant) else "not counted" for variant in VARIANTS)

    outside = counts.get("accelerated", {}).get("outside_graphs")
    cells = (
        step.name,
        cell(lambda table: str(table["total"]["launches"])),
        cell(lambda table: f"{table['total']['bytes'] / 1e9:.1f}"),
        cell(lambda table: f"{table['total']['modelled_ms']:.2f}"),
        step.target,
        cell(lambda table: str(table["host_waits"])),
        cell(lambda table: f"{table['saved_bytes'] / 1e9:.2f}"),
        f"{outside['launches']} launches, {outside['modelled_ms']:.2f} ms" if outside else "",
    )
    return f"| {' | '.join(cells)} |\n"


@click.command(help=__doc__)
@click.option("--oldest", metavar="PYTHONPATH", help="Where Ultralytics 8.3 is. Without it, that row is kept as it is.")
@click.option("--match", default="", metavar="PATTERN", help="Count only these again, such as 'YOLO11n: accelerated'.")
@click.option("--processes", type=click.IntRange(1), default=2, show_default=True)
def main(oldest: str | None, match: str, processes: int) -> None:
    path = FOLDER / "counts.json"
    saved = json.loads(path.read_text()) if path.exists() else {}
    counts = {step.name: saved.get(step.name, {}) for step in STEPS}
    wanted = [
        (step, variant)
        for step in STEPS
        for variant in VARIANTS
        if re.search(match, f"{step.name}: {variant}") and (oldest or not step.is_on_oldest)
    ]
    with ThreadPoolExecutor(processes) as threads:
        tables = list(threads.map(lambda pair: count(*pair, oldest), wanted))
    for (step, variant), table in zip(wanted, tables, strict=True):
        counts[step.name][variant] = table
    FOLDER.mkdir(exist_ok=True)
    path.write_text(json.dumps(counts, indent=1) + "\n")
    first = next(table for step in counts.values() for table in step.values() if table)
    page = INTRODUCTION.format_map(first) + "".join(line(step, counts[step.name]) for step in STEPS)
    (FOLDER / "README.md").write_text(page, encoding="utf-8")
    raise SystemExit(int(not all(tables)))


if __name__ == "__main__":
    main()
