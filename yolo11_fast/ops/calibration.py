"""Tables of what `yolo11-fast calibrate` has measured: the user's for a GPU, and ours for an architecture."""

import json
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch

from yolo11_fast.files import user_folder, write_whole
from yolo11_kernels import choices
from yolo11_kernels.choices import Question

FORMAT = 1
SHIPPED = Path(__file__).with_name("tables")


class TableError(ValueError):
    """A file is no table of choices for this GPU."""


@dataclass
class Table:
    gpu: str
    capability: int  # 90 for sm_90.
    answers: dict[Question, Any] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        """With a line for each choice."""
        rows = sorted(json.dumps([name, key, answer]) for (name, key), answer in self.answers.items())
        header = json.dumps({"format": FORMAT, "gpu": self.gpu, "capability": self.capability})
        write_whole(path, header[:-1] + ', "choices": [\n' + ",\n".join(rows) + "\n]}\n")


def read_table(path: Path, capability: int, gpu: str | None = None) -> Table:
    """Raise TableError unless it is for this architecture, and for this `gpu` if one is named."""
    try:
        content = json.loads(path.read_bytes())
        if content["format"] != FORMAT:
            raise TableError(f"{path} has format {content['format']!r}, and this release reads format {FORMAT}")
        answers = {
            Question(name, tuple(key)): tuple(answer) if isinstance(answer, list) else answer
            for name, key, answer in content["choices"]
        }
        table = Table(content["gpu"], content["capability"], answers)
    except TableError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise TableError(f"{path} is damaged, or is no table of choices ({error})") from None
    if table.capability != capability or gpu not in (None, table.gpu):
        raise TableError(f"{path} was measured on another GPU ({table.gpu})")
    return table


def describe_gpu(index: int = 0) -> tuple[str, int]:
    properties = torch.cuda.get_device_properties(index)
    return properties.name, 10 * properties.major + properties.minor


def own_table_path(gpu: str) -> Path:
    folder = Path(os.environ.get("YOLO11_FAST_CALIBRATION") or user_folder() / "calibration")
    return folder / (re.sub(r"\W+", "-", gpu) + ".json")


@cache  # So that one run keeps to one set of choices.
def measured_choices(index: int | None) -> Mapping[Question, Any]:
    if index is None:
        return {}
    gpu, capability = describe_gpu(index)
    shipped, own = SHIPPED / f"sm_{capability}.json", own_table_path(gpu)
    answers = read_table(shipped, capability).answers if shipped.exists() else {}
    try:
        return answers | (read_table(own, capability, gpu).answers if own.exists() else {})
    except TableError as error:
        advice = "Delete it, and run `yolo11-fast calibrate` again."
        warnings.warn(f"yolo11_fast uses its default launch configs: {error}. {advice}", RuntimeWarning, stacklevel=2)
        return answers


choices.measured = measured_choices
