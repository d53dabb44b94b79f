"""Zeroed counters, by which a kernel's programs learn which of them finished last."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

SUPPLY = 1 << 15  # YOLO11x takes about 4,000 in each direction.
ALIGNMENT = 4  # Triton compiles anew for a pointer that is not on a multiple of 16 bytes.

_unused: dict[torch.cuda.Stream, list[torch.Tensor]] = {}


def zeroed_counters(like: torch.Tensor, count: int) -> torch.Tensor:
    """For one launch on the current stream."""
    supply = _unused.get(torch.cuda.current_stream(like.device)) if _unused and like.is_cuda else None
    count += -count % ALIGNMENT
    if supply is None or len(supply[0]) < count:
        return like.new_zeros(count, dtype=torch.int32)
    counters, supply[0] = supply[0][:count], supply[0][count:]
    return counters


@contextmanager
def zeroing_together(streams: Sequence[torch.cuda.Stream]) -> Iterator[None]:
    """One launch zeroes the counters of a whole CUDA graph. `streams` are the current one and its forks."""
    supply = [torch.zeros(SUPPLY, dtype=torch.int32, device=streams[0].device)]
    _unused.update(dict.fromkeys(streams, supply))
    try:
        yield
    finally:
        for stream in streams:
            del _unused[stream]
