"""The one timer. It refuses to time anything but a GPU, unless it is told that its figures will be thrown away."""

import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch

from yolo11_fast.ops import dispatch

MIB = 2**20
BUDGET_MS, FEWEST_SAMPLES, MOST_SAMPLES = 200, 5, 50
FLUSH_BYTES = 512 * MIB  # Several times any L2 cache.
FASTEST_CYCLES_PER_MS = 3e6


class CannotTimeError(RuntimeError):
    """There is no GPU to time."""


def kernel_device() -> torch.device:
    """Where kernels run: the GPU, or the CPU through the interpreter."""
    return torch.device("cuda:0" if torch.cuda.is_available() and not dispatch.INTERPRETING else "cpu")


def is_virtual() -> bool:
    """Whether the GPU is the virtual one of the project's tools, whose work the CPU does."""
    return "VIRTUAL_GPU" in os.environ and not dispatch.INTERPRETING


def require_gpu() -> None:
    if is_virtual():
        raise CannotTimeError("the GPU is a virtual one, whose speed says nothing about a real one's")
    if dispatch.INTERPRETING:
        raise CannotTimeError("TRITON_INTERPRET is set, and the interpreter's speed says nothing about a GPU's")
    if not torch.cuda.is_available():
        raise CannotTimeError("timing needs an NVIDIA GPU, and PyTorch finds none")


def spread(samples: Sequence[float]) -> float:
    """Half the interquartile range, as a share of the median."""
    if len(samples) < 2:
        return 0.0
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return (high - low) / (2 * median)


class Timer:
    def __init__(self, rehearsing: bool) -> None:
        if not rehearsing:
            require_gpu()
        self.rehearsing, self.device = rehearsing, kernel_device()
        self._on_gpu = self.device.type == "cuda"

    def clock(self) -> float:
        """Milliseconds, read once the GPU has finished its work."""
        if self._on_gpu:
            torch.cuda.synchronize()
        return self.host_clock()

    @staticmethod
    def host_clock() -> float:
        return 1000 * time.perf_counter()

    def wall_and_host(self, call: Callable[[], object]) -> tuple[list[float], list[float]]:
        """For calls that start on an idle GPU: the milliseconds until it is idle again, and until the call returns."""
        walls: list[float] = []
        hosts: list[float] = []
        while self._wants_more(walls):
            start = self.clock()
            call()
            hosts.append(self.host_clock() - start)
            walls.append(self.clock() - start)
        return walls, hosts

    def gpu_times(self, call: Callable[[], object], host_ms: float) -> list[float]:
        """Milliseconds on the GPU from a cold L2 cache, for a call without host syncs.

        The GPU spins while the host queues the whole call, so no launch is waited for.
        """
        if not self._on_gpu:
            return self.wall_and_host(call)[0]
        flush = torch.zeros((MIB if self.rehearsing else FLUSH_BYTES) // 4, device=self.device)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        samples: list[float] = []
        while self._wants_more(samples):
            torch.cuda._sleep(int((2 * host_ms + 0.2) * FASTEST_CYCLES_PER_MS))
            flush.sum()  # Writing would leave dirty lines, which the call would pay to evict.
            start.record()
            call()
            end.record()
            end.synchronize()
            samples.append(start.elapsed_time(end))
        return samples

    def _wants_more(self, samples: list[float]) -> bool:
        if self.rehearsing:
            return not samples
        return len(samples) < FEWEST_SAMPLES or (len(samples) < MOST_SAMPLES and sum(samples) < BUDGET_MS)

    @contextmanager
    def counting_syncs(self) -> Iterator[list[str]]:
        """Yield a list that, after the block, has the place of each operation that made the host wait."""
        places: list[str] = []
        set_mode = torch.cuda.set_sync_debug_mode if self._on_gpu else lambda mode: None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            set_mode("warn")
            try:
                yield places
            finally:
                set_mode("default")
        places += [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]

    def reset_peak(self) -> float:
        """Hand cached memory back and start a new peak. Return the MiB that tensors take now."""
        if not self._on_gpu:
            return 0.0
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated() / MIB

    def peak_mib(self, kind: str) -> float:
        """Of "allocated" or "reserved" memory. Only the second includes the activations inside a CUDA graph."""
        return torch.cuda.memory_stats()[f"{kind}_bytes.all.peak"] / MIB if self._on_gpu else 1.0


@cache
def copy_bytes_per_ms(rehearsing: bool) -> float:
    """Bytes read plus bytes written by a large copy on the device."""
    timer = Timer(rehearsing)
    source = torch.zeros((MIB if rehearsing else FLUSH_BYTES) // 4, device=timer.device)
    target = torch.zeros_like(source)
    return 2 * source.nbytes / statistics.median(timer.gpu_times(lambda: target.copy_(source), host_ms=0.1))
