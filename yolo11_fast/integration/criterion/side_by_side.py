"""Runs stock and fused side by side, and says where they differ."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from yolo11_fast.guard.compare import LOSS_ON_CPU
from yolo11_fast.guard.isolate import noise_like, private_draws, without_trace
from yolo11_fast.integration.swap import as_stock


@contextmanager
def on_trial(device: torch.device) -> Iterator[None]:
    with without_trace(device), private_draws():
        yield


def _observe(call: Callable[[Any], Any], inputs: Any) -> tuple[Any, dict[str, list[Tensor]]]:
    inputs = tree_map_only(Tensor, lambda tensor: tensor.detach().requires_grad_(), inputs)
    results, structure = tree_flatten(call(inputs))
    outputs = [result for result in results if result.requires_grad]
    seeds = [1 + noise_like(output).abs() for output in outputs]
    gradients = torch.autograd.grad(outputs, tree_leaves(inputs), seeds, materialize_grads=True)
    # Each term is compared alone: early on, the class term is thousands of times the others.
    values = [part for result in results for part in (result if result.ndim == 1 and len(result) < 9 else [result])]
    return structure, {"values": values, "gradients": list(gradients)}


def disagreement(
    stock: Callable[[Any], Any], fused: Callable[[Any], Any], inputs: Any, tolerance: float = LOSS_ON_CPU
) -> str | None:
    """What differs when both are called on the tree `inputs`, or None. Stock gets them in fp32."""
    with as_stock():
        expected_structure, expected = _observe(stock, tree_map_only(Tensor, Tensor.float, inputs))
    structure, seen = _observe(fused, inputs)
    if structure != expected_structure or len(seen["values"]) != len(expected["values"]):
        return "the form of its result"
    for what, tensors in seen.items():
        for ours, theirs in zip(tensors, expected[what], strict=True):
            if ours.shape != theirs.shape:
                return "the form of its result"
            rounding = torch.finfo(ours.dtype if ours.is_floating_point() else torch.float32)
            allowed = (tolerance + 2 * rounding.eps) * (theirs.detach().float().abs().max() + rounding.tiny) + 1e-7
            if not (ours.detach().float() - theirs.detach().float()).abs().max() <= allowed:
                return f"its {what}"
    return None
