"""A forward and backward pass that leaves no trace, and the comparison of two such passes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from yolo11_fast.graph.arguments import Call
from yolo11_fast.graph.tensors import images_in, tensors_in
from yolo11_fast.graph.warm_up import restoring
from yolo11_fast.graph.weights import Weights
from yolo11_fast.guard.compare import OVERFLOWED, at_falling_scales, close_in_norm, rounding_of
from yolo11_fast.guard.verdict import Declined, Kind, Verdict
from yolo11_fast.guard.watch import Watch
from yolo11_fast.versions import autocast_dtype

# Loss scales to try, until the gradients are finite. A scaler's own first one overflows, which would prove nothing.
SCALES = (1024.0, 32.0, 1.0, 1 / 32)
# How far a rounding moves an untrained network's gradients varies tenfold, so one sample of it may be far too small.
JITTERS = 4

# Runs forward and backward from gradients of the given scale. Returns outputs, and a gradient for each weight.
Pass = Callable[[float], tuple[Sequence[Tensor], Sequence[Tensor]]]


class Outcome(NamedTuple):
    outputs: Sequence[Tensor]
    gradients: Sequence[Tensor]
    statistics: Sequence[Tensor]  # By how much each has moved.

    def has_same_forward(self, other: "Outcome") -> bool:
        """Bit for bit, by either of its traces."""
        return any(
            mine and all(map(torch.equal, mine, theirs))
            for mine, theirs in ((self.outputs, other.outputs), (self.statistics, other.statistics))
        )


def differentiable(leaves: Sequence[Any]) -> list[Tensor]:
    return [tensor for tensor in tensors_in(leaves) if tensor.requires_grad]


def incoming_gradient(output: Tensor, scale: float) -> Tensor:
    """Differs from element to element, and draws nothing from a generator."""
    values = torch.arange(output.numel(), dtype=torch.float32, device=output.device).sin_().add_(0.5)
    return values.mul_(scale / max(output.numel(), 1) ** 0.5).view(output.shape).to(output.dtype)


def differentiate(outputs: Sequence[Tensor], leaves: Sequence[Tensor], gradients: Sequence[Tensor]) -> Sequence[Tensor]:
    with torch.autocast(outputs[0].device.type, enabled=False):  # As a training loop calls `backward`.
        return torch.autograd.grad(outputs, leaves, gradients, materialize_grads=True)


@contextmanager
def drawing_from(device: torch.device, state: Tensor | None) -> Iterator[None]:
    """Graphs draw from the device's global generator, so a pass that must draw the same has to borrow it."""
    if state is None:
        yield
        return
    before = torch.cuda.get_rng_state(device)
    torch.cuda.set_rng_state(state, device)
    try:
        yield
    finally:
        torch.cuda.set_rng_state(before, device)


class PassCheck:
    """Compares a pass with uncaptured calls of `function`, all on `call` and from the module's present state."""

    def __init__(
        self, function: Callable[..., Any], module: nn.Module, weights: Weights, call: Call, draws: bool
    ) -> None:
        self._function, self._weights, self._call = function, weights, call
        self._statistics = Watch(module).statistics(call.device)
        self._dtype = autocast_dtype(call.device) or torch.float32
        self._random_state = torch.cuda.get_rng_state(call.device) if draws else None
        self._expected: dict[float, Outcome] = {}

    def uncaptured(self, function: Callable[..., Any], weights: Weights, jitter: int | None = None) -> Pass:
        """With a `jitter`, which is a seed, each weight is off by about a rounding."""

        def run(scale: float) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
            values = weights.values({})
            if jitter is not None:
                generator = torch.Generator(self._call.device).manual_seed(jitter)
                values = [
                    value * torch.empty_like(value).normal_(1, rounding_of(self._dtype) / 2, generator=generator)
                    for value in values
                ]
            arguments = images_in(torch.channels_last, self._call.leaves) if weights.changes_format else None
            with weights.replaced_by(values) as leaves:
                result = tree_leaves(self._call.run(function, arguments))
                outputs = differentiable(result)
                gradients = differentiate(outputs, leaves, [incoming_gradient(output, scale) for output in outputs])
            return tensors_in(result), gradients

        return run

    def _observe(self, run: Pass, scale: float) -> Outcome:
        with drawing_from(self._call.device, self._random_state), restoring(self._statistics) as before:
            outputs, gradients = run(scale)
            moves = [now.double() - then.double() for now, then in zip(self._statistics, before, strict=True)]
        return Outcome([output.detach() for output in outputs], gradients, [move.nan_to_num() for move in moves])

    def expected(self, scale: float) -> Outcome:
        if scale not in self._expected:
            self._expected[scale] = self._observe(self.uncaptured(self._function, self._weights), scale)
        return self._expected[scale]

    def usable_scales(self) -> Sequence[float]:
        """From the largest at which the expected pass is finite."""
        for place, scale in enumerate(SCALES):
            outputs, gradients, _ = self.expected(scale)
            if torch.stack([tensor.isfinite().all() for tensor in (*outputs, *gradients)]).all():
                return SCALES[place:]
            del self._expected[scale]
        raise Declined(OVERFLOWED)

    def verdict(self, ours: Pass, finding: str) -> Verdict:
        """Where either side overflows, a smaller scale decides."""

        def compare(scale: float) -> Verdict:
            got, expected = self._observe(ours, scale), self.expected(scale)
            verdict = close_in_norm(got._asdict(), expected._asdict(), None, self._dtype, finding)
            # Other kernels round differently, which an untrained network's gradients amplify a hundredfold.
            for jitter in range(JITTERS):
                if verdict.kind is not Kind.DIFFERS or got.has_same_forward(expected):
                    break
                jittered = self._observe(self.uncaptured(self._function, self._weights, jitter), scale)
                verdict = close_in_norm(got._asdict(), expected._asdict(), jittered._asdict(), self._dtype, finding)
            return verdict

        return at_falling_scales(compare, self.usable_scales())
