"""Runs a loss and its gradients beside another form of it: stock's in a probe, or the twin's on the first batch."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree  # PyTorch 2.2 lacks some of its names.

from yolo11_fast.guard import compare
from yolo11_fast.guard.isolate import noise_like, without_trace
from yolo11_fast.guard.verdict import AGREES, Checks, Verdict, fused_side
from yolo11_fast.integration.criterion.samples import IMAGES
from yolo11_fast.ops import dispatch

_FINDING = "on the first batch, the kernels disagreed with plain PyTorch"


def observe(call: Callable[[Any], Any], inputs: Any) -> dict[str, Tensor]:
    """By name, all results of `call` on the tree `inputs`, and the gradients of those inputs."""
    inputs = pytree.tree_map_only(
        Tensor, lambda tensor: tensor.detach().requires_grad_(tensor.is_floating_point()), inputs
    )
    results = {f"result{pytree.keystr(path)}": leaf for path, leaf in pytree.tree_flatten_with_path(call(inputs))[0]}
    seen: dict[str, Tensor] = {}
    for name, result in results.items():  # Each term is compared alone, since one may be a thousand times another.
        are_terms = result.ndim == 1 and len(result) < 9
        seen |= {f"{name}, term {index}": term for index, term in enumerate(result)} if are_terms else {name: result}
    if outputs := [result for result in results.values() if result.requires_grad]:
        leaves = [leaf for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, Tensor) and leaf.requires_grad]
        seeds = [1 + noise_like(output).abs() for output in outputs]
        for gradient in torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True):
            # Levels are joined, since in half precision one with next to no gradient has only rounding to show.
            name = f"gradient of {gradient.shape[1]} channels"
            seen[name] = torch.cat((seen.get(name, gradient.new_empty(0)), gradient.flatten()))
    return seen


def like_the_first_images(tensor: Tensor, seed: int) -> Tensor:
    """Noise in the layout and dtype of `tensor`, by which kernels are chosen. Real logits may be all ties, or NaN."""
    return noise_like(tensor[:IMAGES], seed)


def kernels_agree(
    checks: Checks, key: Hashable, like: Tensor, trial: Callable[[int], tuple[Callable[[Any], Any], Any]]
) -> Verdict:
    """Compare kernels and twins, once for each `key`. `trial` gives a function and its inputs, from a seed."""
    key = key, like.device, like.dtype, like.stride(1) == 1
    if dispatch.is_on(dispatch.Mode.TWINS) or not len(like):
        return AGREES
    if (verdict := checks.latest(key)) or dispatch.is_capturing(like.device):
        return verdict
    return checks.verdict(key, without_trace(like.device)(partial(_compare_with_twins, trial, like.dtype)))


def _compare_with_twins(trial: Callable[[int], tuple[Callable[[Any], Any], Any]], dtype: torch.dtype) -> Verdict:
    tolerance = compare.LOSS_ON_DEVICE + 2 * torch.finfo(dtype).eps

    def on_sample(seed: int) -> Verdict:
        call, inputs = trial(seed)
        with dispatch.twins():
            expected = observe(call, inputs)
        with fused_side():
            ours = observe(call, inputs)
        return compare.close(ours, expected, tolerance, fp16=dtype == torch.float16, finding=_FINDING)

    return compare.on_fresh_samples(on_sample)  # Two anchors may be so close that a rounding decides between them.
