"""Makes weight gradients on a stream of their own, beside the chain of input gradients that they do not feed.

Most of a small network's kernels leave much of the GPU idle. In a CUDA graph, a second stream costs the host nothing.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

# The main stream waits for a job once this many later ones have begun. Until then, what the job reads is not freed.
LAG = 4

Gradients = Sequence[Tensor | None]


class _SideStream:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.stream = stream
        self.gradients: dict[int, Tensor] = {}  # By the leaf's identity.
        self.running: deque[tuple[torch.cuda.Stream, torch.cuda.Event, object]] = deque()


_collectors: dict[int, _SideStream] = {}  # For each leaf.


def aside(weights: Gradients, job: Callable[[], Gradients]) -> Gradients:
    """What autograd should get for `weights`, whose gradients `job` makes. None for those collected on the side."""
    sides = {_collectors.get(id(weight)) for weight in weights if weight is not None}
    if len(sides) != 1 or (side := sides.pop()) is None:
        return job()
    main = torch.cuda.current_stream(side.stream.device)
    side.stream.wait_stream(main)
    with torch.cuda.stream(side.stream):
        for weight, gradient in zip(weights, job(), strict=True):
            if weight is not None and gradient is not None:
                earlier = side.gradients.get(id(weight))
                side.gradients[id(weight)] = gradient if earlier is None else earlier + gradient
    side.running.append((main, side.stream.record_event(), job))  # The job holds what it reads.
    if len(side.running) > LAG:
        owner, finished, _ = side.running.popleft()
        owner.wait_event(finished)
    return [None] * len(weights)


@contextmanager
def _collecting(leaves: Sequence[Tensor], side: _SideStream) -> Iterator[None]:
    _collectors.update({id(leaf): side for leaf in leaves})
    try:
        yield
    finally:
        for leaf in leaves:
            _collectors.pop(id(leaf), None)
        if side.running:
            torch.cuda.current_stream(side.stream.device).wait_stream(side.stream)


def gradients_of(
    outputs: Sequence[Tensor], leaves: Sequence[Tensor], incoming: Sequence[Tensor], stream: torch.cuda.Stream
) -> list[Tensor]:
    """Like `torch.autograd.grad` with `materialize_grads`, but with convolutions' weight gradients made on `stream`."""
    with _collecting(leaves, side := _SideStream(stream)):
        direct = torch.autograd.grad(outputs, leaves, incoming, allow_unused=True)
    gradients = []
    for leaf, first in zip(leaves, direct, strict=True):
        found = [each for each in (first, side.gradients.get(id(leaf))) if each is not None]
        gradients.append(sum(found[1:], found[0]) if found else torch.zeros_like(leaf))
    return gradients
