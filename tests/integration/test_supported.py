"""docs/supported.md says what really happens under the installed Ultralytics. With `--rewrite`, it is made to."""

import json
from itertools import groupby
from pathlib import Path

import pytest
import torch
import ultralytics
import yaml
from packaging.version import Version
from ultralytics import YOLO

from tests.support import SMALL, random_batch, train_arguments
from yolo11_fast import accelerate, report
from yolo11_fast.bench.scenario import TASKS
from yolo11_fast.ops import dispatch

pytestmark = [pytest.mark.both_versions, pytest.mark.gpu]

PAGE = Path(__file__).parents[2] / "docs" / "supported.md"
RELEASE = Version(ultralytics.__version__)
CONFIGS = Path(ultralytics.__file__).parent / "cfg" / "models"
# Each family's smallest model, and the folder that a release with that family has.
FAMILIES = {
    "YOLOv5": ("yolov5n.yaml", "v5"),
    "YOLOv8": ("yolov8n.yaml", "v8"),
    "YOLOv9": ("yolov9t.yaml", "v9"),
    "YOLOv10": ("yolov10n.yaml", "v10"),
    "YOLO11": ("yolo11n.yaml", "11"),
    "YOLO12": ("yolo12n.yaml", "12"),
    "YOLO26": ("yolo26n.yaml", "26"),
}
PARTS_OF_A_MODEL = ("attention", "pool", "decode", "loss")
PARTS_OF_A_RUN = ("loss", "step graph", "loss inside the step graph", "optimizer step", "loader", "NMS", "matching")


def cells(line):
    return [cell.strip() for cell in line.strip("|").split("|")]


@pytest.fixture
def page_says(pytestconfig):
    """Compares what was found with the last row for `name` that starts no later than this release."""

    def compare(kind, name, found):
        lines = PAGE.read_text().splitlines()
        start = lines.index(f"| {kind} | since | {' | '.join(found)} |") + 2
        end = [*lines, ""].index("", start)
        rows = [cells(line) for line in lines[start:end]]
        stated = [row for row in rows if row[0] == name and Version(row[1]) <= RELEASE]
        if not pytestconfig.getoption("rewrite"):
            assert stated and dict(zip(found, stated[-1][2:], strict=True)) == found, "`make supported` rewrites it"
            return
        rows = [row for row in rows if row[:2] != [name, str(RELEASE)]] + [[name, str(RELEASE), *found.values()]]
        rows.sort(key=lambda row: ([*FAMILIES, *TASKS].index(row[0]), Version(row[1])))
        firsts = [next(alike) for _, alike in groupby(rows, key=lambda row: (row[0], row[2:]))]
        lines[start:end] = [f"| {' | '.join(row)} |" for row in firsts]
        PAGE.write_text("\n".join([*lines, ""]))

    return compare


def answer(entries, part, is_fine):
    verdicts = {is_fine(entry) for entry in entries if entry.part.partition(":")[0] == part}
    return {(): "—", (True,): "yes", (False,): "no", (False, True): "partly"}[tuple(sorted(verdicts))]


@pytest.mark.parametrize("family", FAMILIES)
def test_what_is_recognised_in_a_family(family, device, page_says):
    config, folder = FAMILIES[family]
    if not (CONFIGS / folder).is_dir():
        pytest.skip(f"this release has no {family}")
    network = YOLO(config).model.to(device).train()
    network.args = ultralytics.cfg.get_cfg()
    with dispatch.twins():  # Kernels for all of these shapes would take minutes to compile.
        accelerate(network)(random_batch(device=device))
    entries = report(network).entries
    fused = {name for entry in entries if entry.state != "stock" for name in entry.modules}
    norms = [name for name, module in network.named_modules() if isinstance(module, torch.nn.BatchNorm2d)]
    taken = sum(name.rpartition(".")[0] in fused for name in norms)
    blocks = {entry.part for entry in entries if entry.state != "stock" and entry.part.startswith("norm: ")}
    found = {
        "BatchNorms": "all" if taken == len(norms) else f"{taken} of {len(norms)}",
        "blocks": ", ".join(sorted(part.removeprefix("norm: ") for part in blocks if not part.endswith("Conv"))),
        **{part: answer(entries, part, lambda entry: entry.state != "stock") for part in PARTS_OF_A_MODEL},
    }
    page_says("family", family, found)


@pytest.mark.parametrize("task", TASKS)
def test_what_a_short_training_and_validation_get(task, data_for, tmp_path, device, page_says, caplog):
    head = [[-1 if task == "classify" else [2, 5], 1, *TASKS[task].head]]
    config = tmp_path / "small.yaml"
    config.write_text(json.dumps(yaml.safe_load(Path(SMALL).read_text()) | {"head": head, "kpt_shape": [5, 3]}))
    model = accelerate(YOLO(config, task=task))
    options = {"device": device.index, "batch": 2, "nbs": 2, "optimizer": "SGD", "conf": 1e-6, "max_det": 10}
    model.train(**train_arguments(data_for(task), tmp_path, **options))
    assert model.trainer.loss.isfinite().all()
    print(shown := report(model))
    found = {part: answer(shown.entries, part, lambda entry: entry.state == "accelerated") for part in PARTS_OF_A_RUN}
    page_says("task", task, found)
    assert not [record.message for record in caplog.records if record.name == "yolo11_fast"]
