"""What a CUDA graph needs to know of a criterion."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from yolo11_fast.guard.verdict import Verdict

Batch = dict[str, Any]


@dataclass(frozen=True)
class Capture:
    verdict: Verdict  # Whether a graph can replay a call of the criterion. If not, the rest is empty.
    key: Hashable = None  # All that such a graph holds fixed.
    padding: Mapping[str, float] = field(default_factory=dict)  # A filler for each entry that has a row for each label.
    entries: Callable[[Batch], Batch] = dict  # Picks from a batch what the criterion reads.

    def labels(self, batch: Batch, device: torch.device) -> Batch:
        """The entries of `batch` that the criterion reads, on `device`."""
        return {
            name: value.to(device, non_blocking=device.type == "cuda") if isinstance(value, Tensor) else value
            for name, value in self.entries(batch).items()
        }
