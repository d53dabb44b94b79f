"""A module beside stock: the probe of new code on the CPU, and the check of the kernels on the device."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from yolo11_fast.guard import compare
from yolo11_fast.guard.follow import following
from yolo11_fast.guard.isolate import noise_like, private_draws, replicate
from yolo11_fast.guard.verdict import AGREES, Kind, Verdict, attempt, fused_side, unchecked, unless
from yolo11_fast.guard.watch import Watch
from yolo11_fast.integration.swap import as_stock
from yolo11_fast.ops import dispatch

Trial = Callable[[nn.Module], dict[str, Tensor]]
# Stock needs more memory than we do, so beyond this size its side of a check takes only the first images.
MOST_ELEMENTS = 2**20
GRADIENT_SCALES = (2**-4, 2**-9)


def randomised(module: nn.Module) -> Any:
    """Fresh BatchNorms are the identity, which would hide an edit around them."""
    with torch.no_grad():
        for name, weight in module.named_parameters():
            if "dfl" not in name:
                fan_in = weight[0].numel() if weight.ndim > 1 else 4
                weight.normal_(weight.ndim == 1 and name.endswith("weight"), fan_in**-0.5)
            weight.requires_grad_("dfl" not in name)
        for norm in module.modules():
            if isinstance(norm, nn.BatchNorm2d) and norm.running_mean is not None and norm.running_var is not None:
                norm.running_mean.normal_(0, 0.3)
                norm.running_var.uniform_(0.5, 2)
    return module


def probe(ours: Any, stock: nn.Module, trials: Iterable[Trial]) -> Verdict:
    for trial in trials:
        expected = trial(stock)
        with fused_side():
            got = trial(ours)
        if obstacle := ours.child_obstacle():  # Then stock has been compared with itself.
            return unchecked(obstacle)
        compare.close(got, expected, compare.SAME_FORMULA).require()
    return AGREES


def observe_block(
    replica: nn.Module, x: Tensor, scale: float | None, autocast: torch.dtype | None = None, copies: int = 1
) -> dict[str, Tensor]:
    """All that a call on `copies` times the images `x` yields, as if on one. Gradients start from `scale`, if any."""
    x = _repeated(x, copies).requires_grad_(scale is not None)
    with torch.set_grad_enabled(scale is not None), torch.autocast(x.device.type, autocast, bool(autocast), False):
        output = replica(x.clone())
    by_image, seen = {"output": output}, {}
    if scale is not None:
        weights = [weight for weight in replica.parameters() if weight.requires_grad]
        incoming = _repeated(noise_like(output[: len(output) // copies]) * scale, copies)
        by_image["input gradient"], *of_weights = torch.autograd.grad(
            output, [x, *weights], incoming, materialize_grads=True
        )
        if weights:  # They are joined, since a gradient that is zero but for rounding says nothing alone.
            seen["weight gradients"] = torch.cat([gradient.flatten() for gradient in of_weights]) / copies
    # The least and the greatest value among the copies stand for all.
    seen = {
        name: torch.stack(tensor.detach().unflatten(0, (copies, -1)).aminmax(dim=0))
        for name, tensor in by_image.items()
    } | seen
    for kind in ("running_var", "running_mean", "num_batches_tracked"):
        if buffers := [buffer.flatten() for name, buffer in replica.named_buffers() if name.endswith(kind)]:
            seen[kind] = torch.cat(buffers)
    return seen


def _repeated(images: Tensor, copies: int) -> Tensor:
    return torch.cat([images] * copies)  # Unlike `repeat`, this keeps the memory format.


def against_stock(ours: Callable[[], Any], peer: Callable[[], Any], exact: Callable[[], Any], fp16: bool) -> Verdict:
    """`peer` is stock in our dtype, and `exact` is stock in a wider one."""
    with as_stock():
        rounded = peer()
        # cuDNN builds a plan for each new shape and dtype, which takes far longer than one run on a few images.
        enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
        try:
            expected = exact()
        finally:
            torch.backends.cudnn.enabled = enabled
    with fused_side(), dispatch.graphed():  # So that small layers take the kernels that a graph would give them.
        return compare.within_rounding(ours(), rounded, expected, fp16=fp16)


def check_block(block: nn.Module, x: Tensor, gradients: bool, autocast: torch.dtype | None, all_known: bool) -> Verdict:
    """Our side runs at the size of `x`, since kernels and their tiles are chosen by size.

    Its batch is the same few images over and over. That has their statistics, so stock need only run on those.
    """
    whole = x.numel() <= MOST_ELEMENTS or not all_known
    images = len(x) if whole else next(count for count in (2, 3, 1) if len(x) % count == 0)
    # Warm-up inputs are constant or uninitialised, which would prove nothing.
    tamed = x[:images].detach().nan_to_num(0, 0, 0).clamp(-100, 100)
    wider = torch.float64 if x.dtype == torch.float32 and not autocast else torch.float32

    def at(sample: Tensor, scale: float | None) -> Verdict:
        def side(dtype: torch.dtype | None = None, copies: int = 1) -> dict[str, Tensor]:
            replica = replicate(block, dtype=dtype)
            with nullcontext() if all_known else _contained(replica):
                seen = observe_block(replica, sample.to(dtype), scale, None if dtype else autocast, copies)
            if images < len(x):
                seen.pop("running_var", None)  # Its correction for bias depends on the size of the batch.
            return seen

        fp16 = torch.float16 in (x.dtype, autocast)
        return against_stock(lambda: side(copies=len(x) // images), side, lambda: side(wider), fp16)

    def on_sample(number: int) -> Verdict:
        at_scale = partial(at, tamed + noise_like(tamed, seed=1 + number) / 8)
        return compare.at_falling_scales(at_scale, GRADIENT_SCALES) if gradients else at_scale(None)

    verdict = attempt(lambda: compare.on_fresh_samples(on_sample))
    # An unknown layer may turn a rounding into anything. The known ones beside it will be checked on their own.
    return replace(verdict, kind=Kind.UNSUPPORTED) if verdict.kind is Kind.DIFFERS and not all_known else verdict


@contextmanager
def _contained(replica: nn.Module) -> Iterator[None]:
    """Whatever unknown layers change outside themselves is put back, and they must give the same result each time."""
    watch = Watch(within=Watch(replica))
    try:
        with private_draws() as draws, following(watch):
            yield
    finally:
        watch.put_back()
    obstacle = "it draws random numbers" if draws else watch.obstacle
    unless(obstacle and f"a layer in it cannot be checked, as {obstacle}").require()
