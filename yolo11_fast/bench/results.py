"""What a job found, and the JSON file that holds such rows."""

import json
import platform
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from importlib import metadata
from itertools import chain
from os import cpu_count
from pathlib import Path
from typing import Any, NamedTuple

import torch

from yolo11_fast.bench.timer import kernel_device
from yolo11_fast.files import write_whole

FORMAT = 1
STOCK, OURS = "stock", "accelerated"
PACKAGES = ("yolo11_fast", "torch", "triton", "ultralytics")


class Key(NamedTuple):
    kind: str  # "op", "step", "train", …
    name: str  # The input.
    variant: str  # STOCK, OURS, or another way to the same result.

    def __str__(self) -> str:
        return f"{self.kind} {self.name}: {self.variant}"


@dataclass(frozen=True)
class Row:
    metrics: dict[str, float] = field(default_factory=dict)
    series: dict[str, list[float]] = field(default_factory=dict)  # "ms" holds the samples of the main time.
    notes: list[str] = field(default_factory=list)
    error: str | None = None


Rows = Mapping[Key, Row]


def describe_machine() -> dict[str, Any]:
    versions = {name: next((found.version for found in metadata.distributions(name=name)), None) for name in PACKAGES}
    description = {"python": platform.python_version(), **versions}
    if kernel_device().type == "cpu":
        return {"gpu": None, "cpu_cores": cpu_count(), **description}
    gpu = torch.cuda.get_device_properties(0)
    libraries = {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    return {"gpu": gpu.name, "gpu_mib": gpu.total_memory >> 20, "cpu_cores": cpu_count(), **description, **libraries}


class Results:
    """Rows from one machine with one set of arguments. Opening an existing file keeps the rows that it has."""

    def __init__(self, path: Path, machine: dict[str, Any], arguments: Mapping[str, Any], rehearsal: bool) -> None:
        self.path = path
        self.header = {"format": FORMAT, "rehearsal": rehearsal, "machine": machine, "arguments": dict(arguments)}
        self.rows: dict[Key, Row] = {}
        if path.exists():
            self._load()

    def _load(self) -> None:
        try:
            saved = json.loads(self.path.read_text(encoding="utf-8"))
            for name, expected in json.loads(json.dumps(self.header)).items():
                if saved[name] != expected:
                    raise ValueError(f"its {name} is {saved[name]!r}, and this run's is {expected!r}")
            self.rows = {Key(*[row.pop(name) for name in Key._fields]): Row(**row) for row in saved["rows"]}
            for key, row in self.rows.items():
                if not all(
                    isinstance(value, int | float) for value in chain(row.metrics.values(), *row.series.values())
                ):
                    raise ValueError(f"{key} has a figure that is no number")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"cannot add to {self.path}: {error}. Choose another folder with --output.") from None

    def save(self, targets: list[dict[str, Any]]) -> None:
        """Of a rehearsal, only what ran and what failed is kept."""
        rehearsal = self.header["rehearsal"]
        rows = [key._asdict() | asdict(Row(error=row.error) if rehearsal else row) for key, row in self.rows.items()]
        content = self.header | {"rows": rows, "targets": [] if rehearsal else targets}
        write_whole(self.path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")
