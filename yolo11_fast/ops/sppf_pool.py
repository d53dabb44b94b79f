"""The pools and the concatenation of an `SPPF` block as one op."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from yolo11_fast.ops import dispatch
from yolo11_fast.ops.backward import gradients_by_twin, needs_history
from yolo11_fast.ops.checks import check_count, check_float
from yolo11_fast.ops.compilable import compilable
from yolo11_fast.reference import sppf_pool as reference
from yolo11_fast.wiring.layout import empty_image_like, memory_format_of

if dispatch.HAS_TRITON:
    from yolo11_kernels import sppf_pool as kernels
    from yolo11_kernels.positions import image_obstacle

    _pool = compilable("sppf_pool", mutates=("output", "scratch", "choices"))(kernels.forward)
    _pool_gradient = compilable("sppf_pool_backward", mutates=("grad_x",))(kernels.backward)


def sppf_pool(x: Tensor, kernel_size: int = 5, repeats: int = 3) -> Tensor:
    """`x` and its `repeats` chained max-pools of stride 1, concatenated: (B, C, H, W) to (B, (repeats + 1)·C, H, W).

    As in PyTorch, a window's gradient goes to its first maximum in reading order, or to its last NaN.
    """
    check_float("x", x, "batch, channels, height, width")
    if 0 in x.shape[1:]:
        raise ValueError(f"x: expected at least one channel and position, got shape {tuple(x.shape)}")
    check_count("kernel_size", kernel_size)
    if kernel_size % 2 == 0:
        raise ValueError(f"kernel_size: expected an odd number, got {kernel_size}")
    check_count("repeats", repeats, least=0)
    if not x.shape[0] or not dispatch.takes_kernel("sppf_pool", x, lambda: _obstacle(x, kernel_size, repeats)):
        return reference.sppf_pool(x, kernel_size, repeats)
    if dispatch.needs_gradient(x):
        return _Pool.apply(x, kernel_size, repeats)
    return _forward(x, None, kernel_size, repeats)


def _obstacle(x: Tensor, kernel_size: int, repeats: int) -> str | None:
    reason = kernels.obstacle(x, kernel_size, repeats)
    if reason or dispatch.is_on(dispatch.Mode.STRICT):
        return reason
    return kernels.why_slower(x, kernel_size, repeats, dispatch.launches_are_free())


def _forward(x: Tensor, choices: Tensor | None, kernel_size: int, repeats: int) -> Tensor:
    output = empty_image_like(x, (repeats + 1) * x.shape[1])
    _pool(x, output, empty_image_like(x, x.shape[1]), choices, kernel_size)
    return output


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel_size: int, repeats: int) -> Tensor:
        choices = x.new_empty(2 * repeats * x.numel(), dtype=torch.int8)
        ctx.save_for_backward(x, choices)
        ctx.kernel_size, ctx.repeats, ctx.memory_format = kernel_size, repeats, memory_format_of(x)
        return _forward(x, choices, kernel_size, repeats)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, None, None]:
        x, choices = ctx.saved_tensors
        if needs_history():
            twin = partial(reference.sppf_pool, kernel_size=ctx.kernel_size, repeats=ctx.repeats)
            return gradients_by_twin(twin, [x], grad_output)[0], None, None
        if image_obstacle(grad_output):
            grad_output = grad_output.contiguous()
        grad_x = torch.empty_like(x, memory_format=ctx.memory_format)
        _pool_gradient(grad_output, choices, grad_x, ctx.kernel_size)
        return grad_x, None, None
