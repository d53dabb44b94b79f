"""A forward and backward pass that leaves no trace, and the comparison of two such passes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from yolo11_fast.graph.arguments import Call, autocast_dtype
from yolo11_fast.graph.rehearsal import restoring
from yolo11_fast.graph.replayer import NotNowError
from yolo11_fast.graph.tensors import tensors_in
from yolo11_fast.graph.weights import Weights
from yolo11_fast.guard.compare import OVERFLOWED, close_in_norm, rounding_of
from yolo11_fast.guard.verdict import Verdict
from yolo11_fast.guard.watch import Watch

# Loss scales to try, until the gradients are finite. A scaler's own first one overflows, which would prove nothing.
SCALES = (1024.0, 32.0, 1.0, 1 / 32)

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


def probing_gradient(output: Tensor, scale: float) -> Tensor:
    """Differs from element to element, and draws nothing from a generator."""
    values = torch.arange(output.numel(), dtype=torch.float32, device=output.device).sin_().add_(0.5)
    return values.mul_(scale / max(output.numel(), 1) ** 0.5).view(output.shape).to(output.dtype)


def differentiate(outputs: Sequence[Tensor], leaves: Sequence[Tensor], gradients: Sequence[Tensor]) -> Sequence[Tensor]:
    with torch.autocast(outputs[0].device.type, enabled=False):  # As a training loop calls `backward`.
        return torch.autograd.grad(outputs, leaves, gradients, materialize_grads=True)


class Trial:
    """Passes over one call's arguments, all from the module's present state."""

    def __init__(self, module: nn.Module, call: Call, draws: bool) -> None:
        self._call, self._weights, self._draws = call, Weights(module), draws
        self._statistics = Watch(module).statistics(call.device)
        self._dtype = autocast_dtype(call.device) or torch.float32

    def uncaptured(self, function: Callable[..., Any], *, jittered: bool = False) -> Pass:
        def run(scale: float) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
            values = self._weights.values({})
            if jittered:
                generator = torch.Generator(self._call.device).manual_seed(0)
                values = [
                    value * torch.empty_like(value).normal_(1, rounding_of(self._dtype) / 2, generator=generator)
                    for value in values
                ]
            with self._weights.replaced_by(values) as leaves:
                result = tree_leaves(self._call.run(function))
                outputs = differentiable(result)
                gradients = differentiate(outputs, leaves, [probing_gradient(output, scale) for output in outputs])
            return tensors_in(result), gradients

        return run

    def observe(self, run: Pass, scale: float) -> Outcome:
        # A replay draws from the device's global generator, so passes that draw must all start from its present state.
        devices = [self._call.device] if self._call.device.type == "cuda" else []
        with torch.random.fork_rng(devices, self._draws), restoring(self._statistics) as before:
            outputs, gradients = run(scale)
            moves = [now.double() - then.double() for now, then in zip(self._statistics, before, strict=True)]
        return Outcome([output.detach() for output in outputs], gradients, [move.nan_to_num() for move in moves])

    def observe_finite(self, run: Pass) -> tuple[Outcome, float]:
        """At the largest scale at which nothing overflows."""
        for scale in SCALES:
            outcome = self.observe(run, scale)
            if torch.stack([tensor.isfinite().all() for tensor in (*outcome.outputs, *outcome.gradients)]).all():
                return outcome, scale
        raise NotNowError(OVERFLOWED.cause)

    def compare(self, ours: Outcome, expected: Outcome, jittered: Outcome | None, finding: str) -> Verdict:
        return close_in_norm(ours._asdict(), expected._asdict(), jittered and jittered._asdict(), self._dtype, finding)
