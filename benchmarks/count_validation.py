"""Counts what a validator does with one batch after the network, for the table in docs/inference.md.

    tools/virtual-gpu/run python benchmarks/count_validation.py

The counts depend on the number of images and not on their size, so the images are small.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from ultralytics import YOLO

from virtual_gpu import stats
from yolo11_fast.integration.validator import accelerate_validator
from yolo11_fast.verify.shapes_dataset import generate_dataset

BATCH, SIZE = 16, 64
MODELS = {"detect": "yolo11n", "segment": "yolo11n-seg", "pose": "yolo11n-pose", "obb": "yolo11n-obb"}


def count(model: YOLO, data: Path, *, plots: bool, accelerated: bool) -> tuple[int, int]:
    """Launches, copies included, and host waits of the second batch. The first one checks the kernels."""
    options = {
        "data": str(data),
        "batch": BATCH,
        "imgsz": SIZE,
        "workers": 0,
        "device": 0,
        "conf": 1e-6,
        "plots": False,
    }
    validator = model.task_map[model.task]["validator"](save_dir=data.parent / "runs", args=options)
    if accelerated:
        accelerate_validator(validator, graph=False)
    postprocess, counted = validator.postprocess, []

    def counting(preds: Any) -> Any:
        stats.reset()
        validator.args.plots = plots
        return postprocess(preds)

    def update_metrics(*arguments: Any) -> None:
        type(validator).update_metrics(validator, *arguments)
        validator.args.plots = False  # The confusion matrix is counted, and nothing is drawn.
        # Ultralytics' timer around `postprocess` waits once in between, on both sides.
        counted.append((stats.triton_launches.total() + stats.aten_kernels.total(), stats.host_waits - 1))

    validator.postprocess, validator.update_metrics = counting, update_metrics
    validator(model=model.model)
    return counted[-1]


def main() -> None:
    print("| task | launches | host waits | launches with `plots` | host waits with `plots` |\n|---|---|---|---|---|")
    for task, name in MODELS.items():
        with TemporaryDirectory() as folder:
            torch.manual_seed(0)
            data = generate_dataset(Path(folder), task=task, train=1, val=2 * BATCH, size=SIZE, kpt_shape=(17, 3))
            model = YOLO(f"{name}.yaml")
            model.model = type(model.model)(f"{name}.yaml", nc=3, verbose=False)
            cells = []
            for plots in (False, True):
                sides = [count(model, data, plots=plots, accelerated=accelerated) for accelerated in (False, True)]
                cells += [f"{stock} → {ours}" for stock, ours in zip(*sides, strict=True)]
            print(f"| {task} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
