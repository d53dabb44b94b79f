"""The model, data and arguments of whole runs."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from yolo11_fast.verify.shapes_dataset import NAMES, generate_dataset

USUAL = {"model": "yolo11n.yaml", "batch": 16, "imgsz": 640}
COCO_CLASSES = 80
# One of each kind of YOLO11 block, narrow enough for the interpreter.
REHEARSAL_MODEL = {
    "nc": COCO_CLASSES,
    "scale": "n",
    "backbone": [
        [-1, 1, "Conv", [8, 9, 8]],
        [-1, 1, "C3k2", [16, False]],
        [-1, 1, "Conv", [128, 3, 2]],
        [-1, 1, "SPPF", [128, 5]],
        [-1, 1, "C2PSA", [128]],
    ],
    "head": [[[1, 4], 1, "Detect", ["nc"]]],
}
REHEARSAL_ARGUMENTS = {"batch": 2, "nbs": 2, "imgsz": 64, "epochs": 2, "workers": 0}


@dataclass(frozen=True)
class Scenario:
    folder: Path
    # What the user gave as key=value, which overrides what a job would choose.
    arguments: Mapping[str, Any] = field(default_factory=dict)
    rehearsing: bool = False
    # Of the generated set, which is used if no data is given. An epoch outlasts what stock's workers prefetch.
    images: int = 4096

    def __post_init__(self) -> None:
        if "device" in self.arguments:
            raise ValueError("device: benchmarks use the first visible GPU; choose it with CUDA_VISIBLE_DEVICES")
        for name in ("batch", "imgsz", "epochs"):
            value = self.arguments.get(name, 1)
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name}: expected a whole number of at least 1, got {value!r}")

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name, USUAL.get(name))

    def but(self, **arguments: Any) -> Self:
        return replace(self, arguments={**self.arguments, **arguments})

    @property
    def name(self) -> str:
        return f"{Path(self['model']).stem}-b{self['batch']}-{self['imgsz']}px"

    @property
    def model(self) -> str:
        return str(self.folder / "rehearsal.yaml") if self.rehearsing else self["model"]

    @property
    def data(self) -> str:
        return self["data"] or str(self._generated / "data.yaml")

    @property
    def trained_weights(self) -> Path:
        """An untrained model detects nothing, and would leave NMS and matching with nothing to do."""
        given = Path(self.model)
        return given if given.suffix == ".pt" else self.folder / "trained" / "weights" / "last.pt"

    @property
    def _generated_shape(self) -> tuple[int, int]:
        return (4, 64) if self.rehearsing else (self.images, self["imgsz"])

    @property
    def _generated(self) -> Path:
        return self.folder / "shapes-{}x{}px".format(*self._generated_shape)

    def write_inputs(self) -> None:
        if self.rehearsing:
            Path(self.model).write_text(json.dumps(REHEARSAL_MODEL))
        finished = self._generated / "finished"
        if not self["data"] and not finished.exists():
            images, size = self._generated_shape
            path = generate_dataset(self._generated, train=images, val=max(images // 8, 4), size=size)
            # The head and the loss do as much work as on COCO.
            names = [*NAMES, *(f"unused {index}" for index in range(len(NAMES), COCO_CLASSES))]
            description = json.loads(path.read_text(encoding="utf-8")) | {"names": names}
            path.write_text(json.dumps(description, ensure_ascii=False), encoding="utf-8")
            finished.touch()
