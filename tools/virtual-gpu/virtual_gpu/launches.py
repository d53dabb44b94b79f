"""Every kernel passes through here, to be run at once or kept in a graph and run in its replays."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from virtual_gpu import Fault, runtime, stats
from virtual_gpu.ordering import Access, History, Layout
from virtual_gpu.ptx.flops import Flops


class Launch(NamedTuple):
    name: str
    is_triton: bool
    arguments: Sequence[Any]  # With a `Layout` in place of each tensor. Only graphs and logs need them.
    results: Any
    run: Callable[[], Sequence[Access]]
    count_flops: Callable[[], Flops] = Flops


Log = list[tuple[Launch, bool]]  # With whether each came from a graph.

# Whether Triton kernels and ATen's floating-point results are left uncomputed. See `skipping`.
is_skipping = False
LARGEST_ZEROED_BYTES = 1 << 20

_graphs: dict[int, list[tuple[Launch, runtime.Position]]] = defaultdict(list)
_history = History()
_logs: list[Log] = []
_one_at_a_time = threading.RLock()


def current_stream() -> int:
    return torch._C._cuda_getCurrentRawStream(0)


def is_logging() -> bool:
    return bool(_logs)


def layouts_in(values: Any) -> Iterator[Layout]:
    if isinstance(values, Layout):
        yield values
    elif isinstance(values, list | tuple):
        for value in values:
            yield from layouts_in(value)


def described(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [described(each) for each in value]
    return Layout.of(value) if isinstance(value, torch.Tensor) else value


def submit(launch: Launch, stream: int) -> None:
    with _one_at_a_time:
        position = runtime.enqueue(stream)
        if position.capture:
            _graphs[position.capture].append((launch, position))
        else:
            _history.forget_until(runtime.host_clock)
            _history.add(launch.name, position, _run(launch, replayed=False))


def _run(launch: Launch, *, replayed: bool) -> Sequence[Access]:
    (stats.triton_launches if launch.is_triton else stats.aten_kernels)[launch.name] += 1
    stats.replayed_launches += replayed
    for log in _logs:
        log.append((launch, replayed))
    return launch.run()


def _replay(capture: int) -> None:
    """To other streams a graph is one launch. Within it, only the waits that were captured give an order."""
    stats.replays += 1
    outside, inside = runtime.enqueue(current_stream()), History()
    _history.forget_until(runtime.host_clock)
    for launch, position in _graphs[capture]:
        for layout in layouts_in([launch.arguments, launch.results]):
            # Single elements may be CPU scalars, which a launch takes by value.
            if layout.distinct_bytes > layout.element_size and not runtime.allocation_at(layout.address):
                raise Fault(f"{launch.name} in a graph points to memory that has been freed")
        accesses = _run(launch, replayed=True)
        inside.add(launch.name, position, accesses)
        _history.add(launch.name, outside, accesses)


@contextmanager
def logging(log: Log) -> Iterator[None]:
    """Adds each kernel that runs to `log`."""
    _logs.append(log)
    try:
        yield
    finally:
        _logs.pop()


@contextmanager
def skipping() -> Iterator[None]:
    """Launches are made but floating-point results are not computed, so that a step of any size can be counted.

    Small results are zeros, which lets code that compares norms or looks for overflow go on as usual. Copies to
    and from the host are made.
    """
    global is_skipping
    previous, is_skipping = is_skipping, True
    try:
        yield
    finally:
        is_skipping = previous


def install() -> None:
    real_replay, real_capture_end = torch.cuda.CUDAGraph.replay, torch.cuda.CUDAGraph.capture_end

    @wraps(real_replay)
    def replay(graph: torch.cuda.CUDAGraph) -> None:
        real_replay(graph)
        with _one_at_a_time, _disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode():
            _replay(runtime.take_launched_graph())

    @wraps(real_capture_end)
    def capture_end(graph: torch.cuda.CUDAGraph) -> None:
        real_capture_end(graph)
        stats.captures += 1

    graph_class: Any = torch.cuda.CUDAGraph
    graph_class.replay, graph_class.capture_end = replay, capture_end
    torch._C._jit_set_texpr_fuser_enabled(False)  # It would launch TorchScript's kernels through the driver.
    torch.cuda._sleep = lambda cycles: None
    torch.cuda._device_count_nvml = lambda: -1  # Makes PyTorch ask the runtime, and not a real driver.
