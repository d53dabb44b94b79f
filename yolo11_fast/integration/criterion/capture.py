"""What a CUDA graph needs to know of a criterion."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from yolo11_fast.guard.verdict import Verdict
from yolo11_fast.guard.watch import Watch
from yolo11_fast.ops import dispatch

Batch = dict[str, Any]


@dataclass(frozen=True)
class Capture:
    verdict: Verdict  # Whether a graph can replay a call of the criterion. If not, the rest is empty.
    key: Hashable = None  # All that such a graph holds fixed.
    padding: Mapping[str, float] = field(default_factory=dict)  # A filler for each entry that has a row for each label.
    entries: Callable[[Batch], Batch] = dict  # Picks from a batch what the criterion reads.

    def labels(self, batch: Batch, device: torch.device) -> Batch:
        """The entries of `batch` that the criterion reads, on `device`."""
        return on_device(self.entries(batch), device)


def on_device(entries: Batch, device: torch.device) -> Batch:
    """Ultralytics 8.3 leaves the labels on the host."""
    return {
        name: value.to(device, non_blocking=device.type == "cuda") if isinstance(value, Tensor) else value
        for name, value in entries.items()
    }


@dataclass
class _Live:
    read: Callable[[], object]

    @property
    def settings_of_the_loss(self) -> str:
        return repr(self.read())


class SettingsWatch(Watch):
    """Needless for a graph whose owner compares `Capture.key` at each step."""


def watch_in_graph(read: Callable[[], object]) -> None:
    """Have a graph that is being prepared notice when `read` gives something else.

    A graph does not look into our code, but it takes over each watch that is consulted. This covers a `CapturedStep`
    around a user's own function, which knows nothing of the criterion inside.
    """
    if dispatch.is_on(dispatch.Mode.GRAPHED):
        watch = SettingsWatch()
        watch.attribute(_Live(read), "settings_of_the_loss")
        watch.change()
