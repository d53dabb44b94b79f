"""Closer checks of Triton launches, for the length of a block: `with watch() as launches:`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from virtual_gpu import Fault
from virtual_gpu.ordering import Access, Layout, merged
from virtual_gpu.ptx import program


class Watched(NamedTuple):
    name: str
    grid: tuple[int, ...]
    # Of global memory, repeats included. Lanes of a warp that ask for one address together count once.
    bytes_loaded: int
    bytes_stored: int


_watched: list[Watched] | None = None


@contextmanager
def watch(*, reverse: bool = False) -> Iterator[list[Watched]]:
    """Yields a list that gains an entry for each Triton launch that runs.

    A kernel may then touch only its arguments' own elements, and not the rest of their storages. `reverse` runs each
    grid backwards, which shows results that depend on the order of the programs.
    """
    global _watched
    _watched = []
    program.set_switch("counts_requests", True)
    program.set_switch("runs_backwards", reverse)
    try:
        yield _watched
    finally:
        _watched = None
        program.set_switch("counts_requests", False)
        program.set_switch("runs_backwards", False)


def note_launch(name: str, grid: Sequence[int], tensors: Sequence[Layout], accesses: Sequence[Access]) -> None:
    """`accesses` must lie within `tensors`."""
    if _watched is None:
        return
    _watched.append(Watched(name, tuple(grid), *program.requested_bytes()))
    if not accesses:
        return
    own = merged([layout.runs() for layout in tensors if layout.distinct_bytes])
    for access in accesses:
        starts, ends = access.runs().T
        places = np.searchsorted(own[:, 0], starts, "right") - 1
        if not len(own) or (places < 0).any() or (ends > own[places, 1]).any():
            verb = "writes" if access.writes else "reads"
            raise Fault(f"{name} {verb} bytes of a storage that lie outside the views that it was given")
