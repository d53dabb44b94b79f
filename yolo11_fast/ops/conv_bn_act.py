"""A whole `Conv` block as one op: convolution, BatchNorm, activation and residual."""

from typing import Any

import torch
from torch import Tensor

from yolo11_fast.ops import dispatch
from yolo11_fast.ops.batch_norm_act import batch_norm_act, bias_act, check_ending, size_pays
from yolo11_fast.ops.checks import check_count, check_device, check_float
from yolo11_fast.ops.norm import check_norm, check_per_channel
from yolo11_fast.reference import batch_norm_act as norm_twins
from yolo11_fast.reference import conv_bn_act as reference
from yolo11_fast.reference.batch_norm_act import Activation
from yolo11_fast.reference.norm import BatchNormState
from yolo11_fast.versions import autocast_dtype, is_compiling
from yolo11_fast.wiring.inbox import exposed
from yolo11_fast.wiring.layout import memory_format_of
from yolo11_fast.wiring.slots import Place, Result, Slot

if dispatch.HAS_TRITON:
    from yolo11_fast.ops.conv_passes import MAX_POSITIONS, run_passes


def conv_bn_act(
    x: Tensor,
    weight: Tensor,
    norm: BatchNormState | None = None,
    *,
    bias: Tensor | None = None,
    stride: int = 1,
    groups: int = 1,
    activation: Activation = "silu",
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(norm(conv2d(x, weight, bias))) + residual`, for a square kernel of odd size padded by half of it.

    Each of the convolution's passes is ours or cuDNN's, whichever is faster. `out` is as in `batch_norm_act`.
    """
    _check(x, weight, bias, stride, groups)
    result = result_of(x, weight, stride)
    check_ending(*result[:3], activation, negative_slope, residual, out)
    if out is not None and x.numel() and out.data_ptr() == x.data_ptr():
        raise ValueError("out: expected memory apart from x, which is read while out is written, got x's own")
    ending = {"activation": activation, "negative_slope": negative_slope, "residual": residual}
    return exposed(write_conv_block(x, weight, norm, bias, stride, groups, lambda _: Place(out), **ending))


def result_of(x: Tensor, weight: Tensor, stride: int) -> Result:
    batch, _, height, width = x.shape
    device, dtype = x.device, x.dtype
    if dtype != torch.float64:
        dtype = autocast_dtype(device) or dtype
    follows_weight = weight.stride(1) == 1 and weight.shape[1] > 1 and weight.shape[2] > 1
    shape = batch, len(weight), (height - 1) // stride + 1, (width - 1) // stride + 1
    return Result(shape, dtype, device, torch.channels_last if follows_weight else memory_format_of(x))


def result_pays(result: Result) -> bool:
    batch, channels, height, width = result.shape
    return size_pays(batch * channels * height * width * result.dtype.itemsize, result.device)


def write_conv_block(
    x: Tensor,
    weight: Tensor,
    norm: BatchNormState | None,
    bias: Tensor | None,
    stride: int,
    groups: int,
    slot: Slot | None,
    **ending: Any,
) -> Tensor:
    """`conv_bn_act` for the wiring of blocks: it writes to a slot, and its result may have an inbox."""
    result, residual = result_of(x, weight, stride), ending["residual"]
    batch, channels, height, width = result.shape
    if norm is not None:
        check_norm(norm, channels, x.device, batch * height * width)
    place = Place() if slot is None else slot(result)

    def obstacle() -> str | None:
        if not result_pays(result):
            return "the tensor is too small to pay for launches outside a CUDA graph"
        if residual is not None and residual.dtype != result.dtype:
            return "the residual's dtype is not the result's"
        return f"a channel has more than {MAX_POSITIONS} values" if batch * height * width > MAX_POSITIONS else None

    if not x.numel() or not dispatch.takes_kernel("conv_bn_act", x, obstacle):
        return reference.conv_bn_act(x, weight, norm, bias=bias, stride=stride, groups=groups, out=place.out, **ending)
    if is_compiling() or (norm is not None and bias is not None):
        # The compiler plans convolutions and memory itself. A bias before a BatchNorm is too rare for a kernel.
        raw = torch.conv2d(x, weight, None if norm is None else bias, stride, weight.shape[2] // 2, 1, groups)
        if norm is None and dispatch.needs_gradient(raw, bias, residual):  # The compiler fuses this itself.
            return norm_twins.bias_act(raw, bias, out=place.out, **ending)
        if norm is None:
            return bias_act(raw, bias, out=place.out, **ending)
        return batch_norm_act(raw, norm, out=place.out, **ending)
    return run_passes(x, weight, norm, bias, stride, groups, result, place, **ending)


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, groups: int) -> None:
    check_float("x", x, "batch, channels, height, width")
    check_float("weight", weight, "outputs, inputs, size, size")
    check_device("weight", weight, x.device)
    check_count("stride", stride)
    check_count("groups", groups)
    outputs, inputs, *size = weight.shape
    if size[0] != size[1] or size[0] % 2 == 0:
        raise ValueError(f"weight: expected a square kernel of odd size, got {size[0]}×{size[1]}")
    if not outputs or outputs % groups or inputs * groups != x.shape[1] or 0 in x.shape[1:]:
        raise ValueError(
            f"weight: expected a multiple of {groups} outputs and {x.shape[1] / groups:g} inputs, for x of shape "
            f"{tuple(x.shape)} in {groups} groups, got shape {tuple(weight.shape)}"
        )
    if x.dtype != weight.dtype and not autocast_dtype(x.device):
        raise TypeError(f"weight: expected {x.dtype}, like x, outside autocast, got {weight.dtype}")
    if bias is not None:
        check_per_channel("bias", bias, outputs, x.device)
