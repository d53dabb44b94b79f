"""What a worker hands back for a batch: one run of bytes, so that it is pinned once and uploaded in two copies."""

import os
import tempfile
from dataclasses import dataclass, replace
from multiprocessing import reduction
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# Triton compiles anew for a pointer that is not aligned to this.
_ALIGNMENT = 16


class Mailbox:
    """A file in memory that a worker fills and the training process reads.

    Unlike PyTorch's shared tensors, it takes nothing from /dev/shm, and its pages are used again.
    """

    def __init__(self, home: int | None = None, sent: Any = None) -> None:
        if sent is None and not hasattr(os, "memfd_create"):  # Some builds of Python lack it.
            self._file: Any = tempfile.TemporaryFile()  # noqa: SIM115
        else:
            self._file = os.fdopen(os.memfd_create("batch") if sent is None else sent.detach(), "r+b", buffering=0)
        self.home: int = self._file.fileno() if home is None else home  # Its descriptor in the training process.

    def __reduce__(self) -> Any:
        return Mailbox, (self.home, reduction.DupFd(self._file.fileno()))

    def write(self, array: np.ndarray, start: int) -> None:
        remaining = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        while len(remaining):
            written = os.pwrite(self._file.fileno(), remaining.data, start)
            remaining, start = remaining[written:], start + written

    def empty(self) -> None:
        self._file.truncate(0)

    def close(self) -> None:
        self.empty()  # Processes that were forked since have it open too.
        self._file.close()


class Section(NamedTuple):
    start: int
    end: int
    dtype: torch.dtype
    shape: tuple[int, ...]


@dataclass
class Parcel:
    mailbox: int  # It holds the sections, and then the images that are new to the image cache.
    length: int
    sections: dict[str, Section]
    pixels_start: int
    shape: tuple[int, int, int]
    description: dict[str, tuple[Any, ...]]
    stamps: dict[int, Any]  # Of the files of its leads and its new images, by index.
    payload: Tensor | None = None  # Once it has been read.

    def pin_memory(self) -> "Parcel":
        """The DataLoader calls this in its own thread."""
        payload = torch.empty(self.length, dtype=torch.uint8, pin_memory=True)
        self._read_into(payload.numpy())
        return replace(self, payload=payload)

    def _read_into(self, target: np.ndarray) -> np.ndarray:
        start = 0
        while start < self.length and (count := os.preadv(self.mailbox, [target[start:].data], start)):
            start += count
        return target

    def _bytes(self) -> Tensor:
        if self.payload is None:
            self.payload = torch.frombuffer(self._read_into(np.empty(self.length, np.uint8)), dtype=torch.uint8)
        return self.payload

    def pixels(self) -> Tensor:
        return self._bytes()[self.pixels_start :]

    def arrays_on(self, device: torch.device) -> dict[str, Tensor]:
        packed = self._bytes()[: self.pixels_start].to(device, non_blocking=True, copy=True)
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
