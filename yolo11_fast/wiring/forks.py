"""Inside a CUDA graph, runs a head's levels beside the layers that follow the one that they read.

The finest level is large, and the rest of the neck is a chain of kernels too small to fill the GPU.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from yolo11_fast.wiring.inbox import Inbox, inbox_of, total_of, with_inbox

Output = TypeVar("Output")

_forks: dict[torch.cuda.Stream, Sequence[torch.cuda.Stream]] = {}  # By the stream that is being captured.


@contextmanager
def forking(main: torch.cuda.Stream, streams: Sequence[torch.cuda.Stream]) -> Iterator[None]:
    """For the length of a capture on `main`."""
    for stream in streams:
        stream.wait_stream(main)
    _forks[main] = streams
    try:
        yield
    except BaseException:
        with suppress(RuntimeError):  # If the capture is broken, the first error names the cause.
            _join(main)
        raise
    _join(main)


def _join(main: torch.cuda.Stream) -> None:
    for stream in _forks.pop(main):
        main.wait_stream(stream)


def _forks_for(x: Any) -> Sequence[torch.cuda.Stream]:
    return _forks.get(torch.cuda.current_stream(x.device), ()) if _forks and inbox_of(x) and x.is_cuda else ()


def mark_written(x: Any) -> None:
    """Call once `x` is queued. A fork that reads it then waits for nothing later."""
    if _forks_for(x) and (inbox := inbox_of(x)):
        inbox.written = torch.cuda.current_stream(x.device).record_event()


def for_each_level(
    work: Callable[[int, Tensor], Output], levels: Sequence[Tensor], may_fork: Callable[[], bool]
) -> list[Output]:
    """`work` gets a level's index and map. `may_fork` says whether the levels' work can overlap."""
    results, forked = [], []
    for index, level in enumerate(levels):
        streams, inbox = _forks_for(level), inbox_of(level)
        if inbox is None or inbox.written is None or index >= min(len(streams), len(levels) - 1) or not may_fork():
            results.append(work(index, level))
            continue
        streams[index].wait_event(inbox.written)
        level.record_stream(streams[index])
        with torch.cuda.stream(streams[index]):
            results.append(work(index, with_inbox(_Fork.apply(level, own := Inbox()), own)))
        forked.append((streams[index], results[-1]))
    for stream, result in forked:
        main = torch.cuda.current_stream(stream.device)
        main.wait_stream(stream)
        for tensor in tree_leaves(result):
            tensor.record_stream(main)
    return results


class _Fork(torch.autograd.Function):
    """Returns a level's gradient through autograd, which knows how to hand it from one stream to another."""

    @staticmethod
    def forward(ctx: Any, level: Tensor, inbox: Inbox) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.inbox, ctx.shape = inbox, level.shape
        return level.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        pieces = ctx.inbox.drain(gradient)
        return total_of(pieces, ctx.shape) if pieces else None, None
