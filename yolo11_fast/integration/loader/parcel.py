"""What a worker hands back for a batch: one run of bytes, so that it is pinned once and uploaded in two copies."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# Triton compiles anew for a pointer that is not aligned to this.
_ALIGNMENT = 16


class Section(NamedTuple):
    start: int
    end: int
    dtype: torch.dtype
    shape: tuple[int, ...]


@dataclass
class Parcel:
    payload: Tensor | np.ndarray  # The sections, then the images that are new to the pool.
    worker_buffer: Tensor | None  # The shared memory of `payload`. While held, it stays mapped for its next use.
    sections: dict[str, Section]
    pixels_start: int
    shape: tuple[int, int, int]
    finished_positions: list[int]
    description: dict[str, tuple[Any, ...]]

    def pin_memory(self) -> "Parcel":
        """The DataLoader calls this in its own thread."""
        return replace(self, payload=torch.as_tensor(self.payload).pin_memory())

    def pixels(self) -> Tensor:
        return torch.as_tensor(self.payload)[self.pixels_start :]

    def arrays_on(self, device: torch.device) -> dict[str, Tensor]:
        packed = torch.as_tensor(self.payload)[: self.pixels_start].to(device, non_blocking=True, copy=True)
        return {
            name: packed[start:end].view(dtype).view(shape)
            for name, (start, end, dtype, shape) in self.sections.items()
        }


def plan_sections(arrays: dict[str, np.ndarray]) -> tuple[dict[str, Section], int]:
    """Where each array goes, and where the last one ends."""
    sections, start = {}, 0
    for name, array in arrays.items():
        sections[name] = Section(start, start + array.nbytes, getattr(torch, array.dtype.name), array.shape)
        start += array.nbytes + -array.nbytes % _ALIGNMENT
    return sections, start
