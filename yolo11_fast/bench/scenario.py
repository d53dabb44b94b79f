"""The model, data and arguments of whole runs."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple


class Task(NamedTuple):
    suffix: str  # Of its models' names.
    classes: int  # Of its usual data set, so that the head and the loss do as much work on generated data.
    imgsz: int
    head: tuple[str, list[Any]]  # Of the model for rehearsals.
    score: str  # Ultralytics' name for its headline metric.


TASKS = {
    "detect": Task("", 80, 640, ("Detect", ["nc"]), "metrics/mAP50-95(B)"),
    "segment": Task("-seg", 80, 640, ("Segment", ["nc", 32, 16]), "metrics/mAP50-95(M)"),
    "pose": Task("-pose", 1, 640, ("Pose", ["nc", "kpt_shape"]), "metrics/mAP50-95(P)"),
    "obb": Task("-obb", 15, 640, ("OBB", ["nc", 1]), "metrics/mAP50-95(B)"),
    "classify": Task("-cls", 3, 224, ("Classify", ["nc"]), "metrics/accuracy_top1"),
}
USUAL_BATCH, COCO_KEYPOINTS = 16, (17, 3)
# One of each kind of YOLO11 block, narrow enough for a CPU.
REHEARSAL_BACKBONE = [
    [-1, 1, "Conv", [8, 9, 8]],
    [-1, 1, "C3k2", [16, False]],
    [-1, 1, "Conv", [128, 3, 2]],
    [-1, 1, "SPPF", [128, 5]],
    [-1, 1, "C2PSA", [128]],
]
REHEARSAL_ARGUMENTS = {"batch": 2, "nbs": 2, "imgsz": 64, "epochs": 2, "workers": 0}


@dataclass(frozen=True)
class Scenario:
    folder: Path
    # What the user gave as key=value, which overrides what a job would choose.
    arguments: Mapping[str, Any] = field(default_factory=dict)
    rehearsing: bool = False
    # Of the generated set, which is used if no data is given. An epoch outlasts what stock's workers prefetch.
    images: int = 4096
    task: str = "detect"

    def __post_init__(self) -> None:
        if "device" in self.arguments:
            raise ValueError("device: benchmarks use the first visible GPU; choose it with CUDA_VISIBLE_DEVICES")
        if self.task not in TASKS:
            raise ValueError(f"model: expected one for {', '.join(TASKS)}, got one for {self.task}")
        for name in ("batch", "imgsz", "epochs"):
            value = self.arguments.get(name, 1)
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name}: expected a whole number of at least 1, got {value!r}")

    def __getitem__(self, name: str) -> Any:
        usual = {"model": self._yolo11("n"), "batch": USUAL_BATCH, "imgsz": TASKS[self.task].imgsz}
        return self.arguments.get(name, usual.get(name))

    def but(self, **arguments: Any) -> "Scenario":
        return replace(self, arguments={**self.arguments, **arguments})

    def at_scale(self, scale: str) -> "Scenario":
        return self.but(model=self._yolo11(scale))

    def for_task(self, task: str) -> "Scenario":
        """For another task than its own, it has that task's YOLO11n and generated data."""
        others = {key: value for key, value in self.arguments.items() if key not in ("model", "data", "task")}
        return self if task == self.task else replace(self, arguments=others, task=task)

    def _yolo11(self, scale: str) -> str:
        return f"yolo11{scale}{TASKS[self.task].suffix}.yaml"

    @property
    def name(self) -> str:
        return f"{Path(self['model']).stem}-b{self['batch']}-{self['imgsz']}px"

    @property
    def model(self) -> str:
        return str(self._rehearsal_model) if self.rehearsing else self["model"]

    @property
    def data(self) -> str:
        return self["data"] or str(self._generated / ("" if self.task == "classify" else "data.yaml"))

    @property
    def trained_weights(self) -> Path:
        """An untrained model detects nothing, and would leave NMS and matching with nothing to do."""
        given = Path(self.model)
        return given if given.suffix == ".pt" else self.folder / f"trained-{given.stem}" / "weights" / "last.pt"

    @property
    def _rehearsal_model(self) -> Path:
        return self.folder / f"rehearsal{TASKS[self.task].suffix}.yaml"

    @property
    def _generated_shape(self) -> tuple[int, int]:
        return (4, 64) if self.rehearsing else (self.images, self["imgsz"])

    @property
    def _generated(self) -> Path:
        return self.folder / "shapes{}-{}x{}px".format(TASKS[self.task].suffix, *self._generated_shape)

    def write_inputs(self) -> None:
        task = TASKS[self.task]
        if self.rehearsing:
            head = [[-1 if self.task == "classify" else [1, 4], 1, *task.head]]
            model = {"nc": task.classes, "scale": "n", "kpt_shape": COCO_KEYPOINTS}
            self._rehearsal_model.write_text(json.dumps(model | {"backbone": REHEARSAL_BACKBONE, "head": head}))
        finished = self._generated / "finished"
        if not self["data"] and not finished.exists():
            from yolo11_fast.verify.shapes_dataset import generate_dataset  # `check` works without Matplotlib.

            images, size = self._generated_shape
            sizes: dict[str, Any] = {"train": images, "val": max(images // 8, 4), "size": size, "classes": task.classes}
            generate_dataset(self._generated, task=self.task, kpt_shape=COCO_KEYPOINTS, **sizes)
            finished.touch()
