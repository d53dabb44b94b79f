"""Loads runtime.c in place of CUDA's runtime and driver, and asks it what it knows."""

import ctypes
from typing import NamedTuple

from virtual_gpu.build import runtime_library

MAX_STREAMS = 160  # As in runtime.c.


class Clock(ctypes.Array):
    _type_, _length_ = ctypes.c_uint32, MAX_STREAMS


_library = ctypes.CDLL(runtime_library(), ctypes.RTLD_GLOBAL)
_library.virtual_enqueue.argtypes = [ctypes.c_void_p, Clock, ctypes.POINTER(ctypes.c_int)]
_library.virtual_allocation.argtypes = [ctypes.c_void_p, ctypes.c_size_t * 2]
_library.virtual_next_allocation.argtypes, _library.virtual_next_allocation.restype = [ctypes.c_void_p], ctypes.c_void_p

host_waits = ctypes.c_uint64.in_dll(_library, "virtual_host_waits")
host_clock = Clock.in_dll(_library, "virtual_host_clock")


class Position(NamedTuple):
    """Where a launch stands in the order of all launches, or of those in its capture."""

    stream: int
    clock: Clock  # For each stream, how many of its launches are sure to have ended when this one does.
    capture: int  # Zero outside a capture.


def enqueue(stream_handle: int) -> Position:
    clock, capture = Clock(), ctypes.c_int()
    stream = _library.virtual_enqueue(stream_handle, clock, capture)
    if stream < 0:
        raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
    return Position(stream, clock, capture.value)


def take_launched_graph() -> int:
    """The capture whose graph this thread has just launched."""
    return _library.virtual_take_launched_graph()


def allocation_at(address: int) -> tuple[int, int] | None:
    """Start and end of the device or pinned memory that holds `address`."""
    bounds = (ctypes.c_size_t * 2)()
    return (bounds[0], bounds[1]) if _library.virtual_allocation(address, bounds) else None


def allocations() -> list[tuple[int, int]]:
    found, start = [], None
    while start := _library.virtual_next_allocation(start):
        found.append(allocation_at(start))
    return [bounds for bounds in found if bounds]
