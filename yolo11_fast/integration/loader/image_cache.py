"""Decoded images on the device, packed one after another: all of them, or the most recent ones in a ring."""

from collections import deque
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from yolo11_fast.guard import memory
from yolo11_fast.integration.loader.settings import Settings
from yolo11_fast.integration.loader.stages import UnsupportedError

_NOWHERE = -(2**62)


def ring_bytes(sizes: np.ndarray, settings: Settings, batch: int) -> int:
    """Room for any one batch, and as a rule for the window besides, so that no partner is decoded twice."""
    if settings.all_on_host:
        return settings.channels
    per_layer = batch * (4 if settings.mosaic else 1)
    largest_batch = np.sort(sizes)[-per_layer * settings.layer_count :].sum()
    # A batch keeps room for all its images, and as much can go unused where the ring wraps.
    usual_images = settings.window + batch + 2 * per_layer * (1 + settings.mixup + (settings.cutmix or 0))
    return int(min(max(largest_batch, usual_images * sizes.mean()), sizes.sum()))


def spare_bytes(device: torch.device, share: float, step_growth: float) -> float:
    """A share of the free memory, but no more than leaves free `step_growth` times what is now in use."""
    if device.type != "cuda":
        return share * psutil.virtual_memory().available
    free = memory.free_bytes(device)
    return min(share * free, free - step_growth * torch.cuda.memory_reserved(device))


class CacheLostError(Exception):
    """The image cache has given its memory back, or has dropped its images."""


class ImageCache:
    """Batches are placed well ahead of their turn, then uploaded and rendered in the same order.

    Positions count bytes from the first upload and never wrap, so an image is intact as long as nothing was placed a
    whole ring after it.
    """

    def __init__(self, sizes: np.ndarray, capacity: int, device: torch.device) -> None:
        self.sizes, self.total = sizes, int(sizes.sum())
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.has_grown = False
        self._pixels: Tensor | None
        self._hold(torch.empty(capacity, dtype=torch.uint8, device=device))
        self._uploading = False
        self.clear()

    def clear(self) -> None:
        self._positions, self._head = np.full(len(self.sizes), _NOWHERE), 0
        self._awaited: deque[tuple[np.ndarray, int]] = deque()
        self._stamps: dict[int, Any] = {}

    def check_files(self, stamps: dict[int, Any]) -> None:
        """Drop every image if the file of one has changed since it was first met."""
        if any(self._stamps.setdefault(index, stamp) != stamp for index, stamp in stamps.items()):
            self.clear()
            raise CacheLostError

    @property
    def is_lost(self) -> bool:
        return self._pixels is None

    def give_back(self) -> None:
        self._pixels = None

    @property
    def is_whole(self) -> bool:
        return self.capacity >= self.total

    def would_wrap(self, needed: np.ndarray) -> bool:
        return not self.is_whole and self._head % self.capacity + self.sizes[needed].sum() >= self.capacity

    def place(self, needed: np.ndarray) -> np.ndarray:
        """Make room for those of the distinct images `needed` that will not be here at their batch's turn.

        Return them. They are to be uploaded in that order, as one piece.
        """
        if self.sizes[needed].sum() > self.capacity:
            raise UnsupportedError("a batch is larger than its sampler said")
        if self.would_wrap(needed):
            self._head += -self._head % self.capacity
        oldest_intact = 0 if self.is_whole else self._head + self.sizes[needed].sum() - self.capacity
        missing = needed[self._positions[needed] < oldest_intact]
        if len(missing):
            self._awaited.append((missing, self._head % self.capacity))
            ends = self._head + np.cumsum(self.sizes[missing])
            self._positions[missing], self._head = ends - self.sizes[missing], int(ends[-1])
        return missing

    def starts(self, images: np.ndarray) -> np.ndarray:
        return self._positions[images] % self.capacity

    def upload(self, pixels: Tensor) -> None:
        """Fill the oldest placement. This follows the renders queued so far, and overlaps whatever is queued next."""
        _, offset = self._awaited.popleft()
        target = self._held()[offset : offset + len(pixels)]
        if self._stream is None:
            target.copy_(pixels)
            return
        self._stream.wait_stream(torch.cuda.current_stream(target.device))
        with torch.cuda.stream(self._stream):
            target.copy_(pixels, non_blocking=True)
        self._uploading = True

    def pixels(self) -> Tensor:
        """For work on the current stream, which first waits for the uploads."""
        pixels = self._held()
        if self._stream is not None and self._uploading:
            torch.cuda.current_stream(pixels.device).wait_stream(self._stream)
            self._uploading = False
        return pixels

    def forget_awaited(self) -> None:
        """Their batches were given up."""
        while self._awaited:
            missing, offset = self._awaited.pop()
            self._positions[missing] = _NOWHERE
            if self._head <= self.capacity:  # The whole set has no room for gaps.
                self._head = offset

    def grow_to_whole(self) -> None:
        """Only before the ring first wraps."""
        ring = self.pixels()
        whole = ring.new_empty(self.total)
        whole[: self._head] = ring[: self._head]
        self._hold(whole)
        self.has_grown = True

    def _hold(self, pixels: Tensor) -> None:
        self._pixels, self.capacity = pixels, len(pixels)
        if self._stream is not None:
            pixels.record_stream(self._stream)
        memory.hold(self, memory.Use.IMAGES, self.capacity, pixels.device)

    def _held(self) -> Tensor:
        if (pixels := self._pixels) is None:
            raise CacheLostError
        return pixels
