"""Capture and replay on CUDA. All else in this package is bookkeeping."""

import gc
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar
from weakref import WeakSet

import torch

from yolo11_fast.ops.dispatch import is_capturing
from yolo11_fast.wiring.forks import forking
from yolo11_kernels.counters import zeroing_together

Result = TypeVar("Result")
Replay = Callable[[], None]
STREAMS_PER_PRIORITY = 32  # PyTorch hands them out in turn.

_living: WeakSet["GraphMemory"] = WeakSet()
# After a broken capture, PyTorch 2.11's allocator of pinned memory keeps a pointer to the graph.
_broken_graphs: list[torch.cuda.CUDAGraph] = []


class GraphMemory:
    """Graphs that share their memory, so one's results must be copied out before an unrelated one replays.

    Once a capture has raised, it `is_broken` and must be dropped.
    """

    def __init__(self, device: torch.device) -> None:
        self.reserved_bytes, self.is_broken = 0, False
        self._device = device
        self._handle = torch.cuda.graph_pool_handle()
        # cuBLAS keeps a workspace for each stream, and others may free it. On a stream where nothing else runs,
        # warm-up included, the workspace comes from this memory and so lives as long as the graphs that point to it.
        # Forks get a lower priority, since they are there to fill what the main chain of kernels leaves idle.
        self._streams: list[torch.cuda.Stream] = []
        _living.add(self)
        for priority in (-1, 0, 0, 0):
            self._streams.append(_unused_stream(device, priority))
        self._stream, self.side_stream, *self._branches = self._streams

    def capture(self, function: Callable[[], Result]) -> tuple[Replay, Result]:
        """Record `function` without running its kernels. Each replay fills the tensors in its result."""
        collecting = gc.isenabled()
        self.is_broken = True
        gc.disable()  # Collecting some old graph would destroy it, which breaks the capture.
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                torch.cuda.synchronize()
                torch.cuda.empty_cache()  # The allocator cannot give back cached memory during a capture.
                before = torch.cuda.memory_reserved()
                graph = self._begin(self._handle)
                try:
                    with zeroing_together([self._stream, *self._branches]), forking(self._stream, self._branches):
                        result = function()
                except BaseException:
                    with suppress(RuntimeError):  # The first error names the cause.
                        self._end(graph)
                    raise
                self._end(graph)
                self.reserved_bytes += max(torch.cuda.memory_reserved() - before, 0)
                self.is_broken = False
                return graph.replay, result
        finally:
            if collecting:
                gc.enable()

    @staticmethod
    def _begin(handle: "torch.cuda._POOL_HANDLE | None") -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # This may create the generator's state tensors, which captures outside inference mode must be able to write.
        with torch.inference_mode(False):
            # The default mode would fail on calls made by a loader's pinning thread or by NCCL's watchdog.
            graph.capture_begin(pool=handle, capture_error_mode="thread_local")
        return graph

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            _broken_graphs.append(graph)
            graph.reset()
            # Newer versions have cleaned up by now, and the first of these calls raises. 2.11 still routes
            # allocations to this memory, and its generator refuses to draw until some capture has ended well.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, self._handle)
                torch._C._cuda_releasePool(self._device.index, self._handle)
            harmless = self._begin(None)
            torch.zeros(1, device=self._device)
            harmless.capture_end()
            raise


def _unused_stream(device: torch.device, priority: int) -> torch.cuda.Stream:
    """One that no other graphs have, while there is any."""
    taken = [stream for shared in _living for stream in shared._streams]
    for _ in range(STREAMS_PER_PRIORITY):
        if (stream := torch.cuda.Stream(device, priority=priority)) not in taken:
            break
    return stream


def device_obstacle(device: torch.device) -> str | None:
    """Why nothing can be captured on `device` right now, or None."""
    if device.type != "cuda" or torch.version.hip:
        return f"the tensors are on {device.type}, and graphs need an NVIDIA GPU"
    if torch.jit.is_tracing() or torch.compiler.is_compiling():
        return "the call is being traced or compiled"
    if torch.is_anomaly_enabled():
        return "autograd's anomaly detection is on"
    if is_capturing(device):
        return "the call is part of another CUDA graph"
    if torch.cuda.get_allocator_backend() != "native":
        return "graphs need PyTorch's native allocator"
    return None
