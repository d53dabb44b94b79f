"""One CUDA device whose work the CPU does. Start Python through `run`; import this only to look at what happened."""

import sys
from collections import Counter
from importlib import import_module


class Fault(BaseException):
    """Wrong on a real GPU too, where it might pass unseen. Not an `Exception`, so that no fallback can swallow it."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        print(f"virtual GPU: {message}", file=sys.stderr, flush=True)


class Stats:
    """Kernels count when they run: in each replay of a graph, and not in its capture."""

    def __init__(self) -> None:
        self.triton_launches: Counter[str] = Counter()
        self.aten_kernels: Counter[str] = Counter()
        self.replayed_launches = 0  # How many of those two came from graphs.
        self.captures = 0
        self.replays = 0
        self._earlier_waits = 0

    @property
    def host_waits(self) -> int:
        """For a stream, an event or the device."""
        return import_module("virtual_gpu.runtime").host_waits.value - self._earlier_waits

    def reset(self) -> None:
        vars(self).update(vars(Stats()), _earlier_waits=self._earlier_waits + self.host_waits)

    def __repr__(self) -> str:
        return (
            f"Stats(triton_launches={self.triton_launches.total()}, aten_kernels={self.aten_kernels.total()}, "
            f"replayed_launches={self.replayed_launches}, captures={self.captures}, replays={self.replays}, "
            f"host_waits={self.host_waits})"
        )


stats = Stats()
