"""A forward and backward pass that leaves no trace, and the comparison of two such passes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from yolo11_fast.graph.arguments import Call, autocast_dtype
from yolo11_fast.graph.rehearsal import leaving_no_trace
from yolo11_fast.graph.replayer import NotNowError
from yolo11_fast.graph.tensors import tensors_in
from yolo11_fast.graph.weights import Weights
from yolo11_fast.guard.watch import ModuleWatch

# Loss scales to try, until the gradients are finite. A scaler's own first one overflows, which would prove nothing.
SCALES = (1024.0, 32.0, 1.0, 1 / 32)
# Sums in another order flip roundings all along the backward pass. A stale tensor is wrong by its whole size.
ROUNDINGS_ALLOWED = 16
# How much further from its peer a pass may be than the peer is from itself with its weights off by one rounding.
NOISE_ALLOWED = 4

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

    def __init__(self, module: nn.Module, call: Call) -> None:
        self._call, self._weights = call, Weights(module)
        self._statistics = ModuleWatch(module).statistics(call.device)
        self._rounding = torch.finfo(autocast_dtype(call.device) or torch.float16).eps  # TF32 is as coarse as fp16.
        self._scale = SCALES[0]

    def uncaptured(self, function: Callable[..., Any], *, jittered: bool = False) -> Pass:
        def run(scale: float) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
            values = self._weights.values({})
            if jittered:
                generator = torch.Generator(self._call.device).manual_seed(0)
                values = [
                    value * torch.empty_like(value).normal_(1, self._rounding / 2, generator=generator)
                    for value in values
                ]
            with self._weights.replaced_by(values) as leaves:
                result = tree_leaves(self._call.run(function))
                outputs = differentiable(result)
                gradients = differentiate(outputs, leaves, [probing_gradient(output, scale) for output in outputs])
            return tensors_in(result), gradients

        return run

    def observe(self, run: Pass) -> Outcome:
        with leaving_no_trace(self._statistics, self._call.device) as before:
            outputs, gradients = run(self._scale)
            moves = [now.double() - then.double() for now, then in zip(self._statistics, before, strict=True)]
        return Outcome([output.detach() for output in outputs], gradients, [move.nan_to_num() for move in moves])

    def observe_finite(self, run: Pass) -> Outcome:
        """Also settles the scale for the passes that follow."""
        for scale in SCALES:
            self._scale = scale
            outcome = self.observe(run)
            if _norms([*outcome.outputs, *outcome.gradients]).isfinite().all():
                return outcome
        raise NotNowError("the loss or its gradients were not finite, so a graph could not be checked")

    def disagreement(self, ours: Outcome, expected: Outcome, jittered: Outcome | None = None) -> str | None:
        """The name of the part of the outcome that is wrong, or None."""
        for part, name in enumerate(Outcome._fields):
            if [tensor.shape for tensor in ours[part]] != [tensor.shape for tensor in expected[part]]:
                return name
            if not expected[part]:
                continue
            allowed = ROUNDINGS_ALLOWED * self._rounding * _norms(expected[part])
            if jittered is not None:
                allowed += NOISE_ALLOWED * _distances(jittered[part], expected[part]).nan_to_num(torch.inf)
            # Some gradients are zero but for rounding, so each tensor also gets the allowance of a typical one.
            if not (_distances(ours[part], expected[part]) <= allowed + allowed.mean()).all():
                return name
        return None


def _norms(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack([tensor.float().norm() for tensor in tensors])


def _distances(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
    return torch.stack([(left.float() - right.float()).norm() for left, right in zip(first, second, strict=True)])
