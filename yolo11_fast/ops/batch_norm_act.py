"""BatchNorm or a folded bias, an activation and a residual add, in one op."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from yolo11_fast.ops import dispatch
from yolo11_fast.ops.backward import gradients_by_twin, needs_history
from yolo11_fast.ops.calibration import describe_gpu
from yolo11_fast.ops.checks import check_device, check_float, check_shape
from yolo11_fast.ops.compilable import compilable
from yolo11_fast.ops.norm import check_norm, check_per_channel
from yolo11_fast.reference import batch_norm_act as reference
from yolo11_fast.reference.batch_norm_act import ACTIVATIONS, Activation
from yolo11_fast.reference.norm import BatchNormState
from yolo11_fast.versions import is_compiling
from yolo11_kernels.choices import Question, choose

if dispatch.HAS_TRITON:
    from yolo11_kernels import batch_norm_act as kernels

# The sizes from which the kernels may beat stock although Python launches them. On an H100, stock's passes over 80 MiB
# take as long as our launches take Python. A card without stacked memory has about a third of that bandwidth.
PAYING_MIB = (32, 1, 2, 4, 8, 16, 64, 128, 256, 1024)
PAYING_MIB_WITH_STACKED_MEMORY = tuple(dict.fromkeys((128, *PAYING_MIB)))
STACKED_MEMORY = (80, 90, 100, 103)  # Architectures.
PAYING_SIZE = Question("paying_mib", ())


def size_pays(result_bytes: int, device: torch.device) -> bool:
    """Whether the kernels beat stock: their launches are free, or the result is large enough to hide them."""
    if dispatch.launches_are_free():
        return True
    if device.type != "cuda" or is_compiling():
        return result_bytes >> 20 >= PAYING_MIB[0]
    return result_bytes >> 20 >= choose(PAYING_SIZE.name, device.index, PAYING_SIZE.key, paying_sizes(device.index))


@cache
def paying_sizes(device_index: int) -> tuple[int, ...]:
    """In MiB, with the default first."""
    return PAYING_MIB_WITH_STACKED_MEMORY if describe_gpu(device_index)[1] in STACKED_MEMORY else PAYING_MIB


def batch_norm_act_pays(x: Tensor) -> bool:
    return size_pays(x.numel() * x.element_size(), x.device)


def batch_norm_act(
    x: Tensor,
    norm: BatchNormState,
    *,
    activation: Activation = "silu",
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(norm(x)) + residual`, for `x` of shape (batch, channels, height, width).

    With `out`, the result lives in its memory, but is no autograd view of it and has a version counter of its own.
    So the slices of one buffer can be filled while earlier ones are saved for backward.
    """
    check_float("x", x, "batch, channels, height, width")
    check_ending(x.shape, x.dtype, x.device, activation, negative_slope, residual, out)
    batch, channels, height, width = x.shape
    check_norm(norm, channels, x.device, batch * height * width)
    if out is not None and x.numel() and out.data_ptr() == x.data_ptr():
        raise ValueError("out: expected memory apart from x, which the backward pass reads, got x's own")
    if not x.numel() or not dispatch.takes_kernel("batch_norm_act", x, lambda: _obstacle(x, residual)):
        return reference.batch_norm_act(
            x, norm, activation=activation, negative_slope=negative_slope, residual=residual, out=out
        )
    arguments = (
        x,
        norm.weight,
        norm.bias,
        residual,
        out,
        norm.running_mean,
        norm.running_var,
        norm.batches_tracked if norm.training else None,
        norm.uses_batch_statistics,
        None if norm.momentum is None else float(norm.momentum),
        float(norm.eps),
        activation,
        float(negative_slope),
    )
    if dispatch.needs_gradient(x, norm.weight, norm.bias, residual):
        return _BatchNormAct.apply(*arguments)
    return _forward(*arguments)[0]


def bias_act(
    x: Tensor,
    bias: Tensor | None,
    *,
    activation: Activation = "silu",
    negative_slope: float = 0.01,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(x + bias) + residual`: `batch_norm_act` after `fuse()`. Here `out` may be `x` itself."""
    check_float("x", x, "batch, channels, height, width")
    check_ending(x.shape, x.dtype, x.device, activation, negative_slope, residual, out)
    if bias is not None:
        check_per_channel("bias", bias, x.shape[1], x.device)

    def obstacle() -> str | None:
        if dispatch.needs_gradient(x, bias, residual):
            return "the kernel has no backward pass"
        return _obstacle(x, residual)

    if not x.numel() or not dispatch.takes_kernel("bias_act", x, obstacle):
        return reference.bias_act(
            x, bias, activation=activation, negative_slope=negative_slope, residual=residual, out=out
        )
    return _add_bias(x, bias, residual, out, activation, float(negative_slope))


def check_ending(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    activation: Activation,
    negative_slope: float,
    residual: Tensor | None,
    out: Tensor | None,
) -> None:
    """The arguments that say what happens to a result of this shape and dtype."""
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        raise ValueError(f"activation: expected None or one of {', '.join(map(repr, ACTIVATIONS))}, got {activation!r}")
    if not isinstance(negative_slope, int | float):
        raise TypeError(f"negative_slope: expected a number, got {type(negative_slope).__name__}")
    for name, tensor in (("residual", residual), ("out", out)):
        if tensor is not None:
            check_float(name, tensor)
            check_shape(name, tensor, shape)
            check_device(name, tensor, device)
    if out is None:
        return
    if is_compiling():
        raise ValueError("out: expected None under torch.compile, which plans memory itself, got a tensor")
    if out.dtype != dtype:
        raise TypeError(f"out: expected {dtype}, like the result, got {out.dtype}")
    if out.requires_grad:
        raise ValueError("out: expected a tensor that needs no gradient, got one that does")
    if 0 in out.stride() and any(size > 1 and not step for size, step in zip(out.shape, out.stride(), strict=True)):
        raise ValueError(f"out: expected memory for each element, got an expanded tensor with strides {out.stride()}")


def _obstacle(x: Tensor, residual: Tensor | None) -> str | None:
    if not batch_norm_act_pays(x):
        return "the tensor is too small to pay for launches outside a CUDA graph"
    if residual is not None and residual.dtype != x.dtype:
        return "the residual's dtype is not that of x"
    if x.numel() > kernels.MAX_POSITIONS * x.shape[1]:
        return f"a channel has more than {kernels.MAX_POSITIONS} values"
    return None


def _result_for(x: Tensor, out: Tensor | None) -> Tensor:
    return torch.empty_like(x) if out is None else out.data


def _fake_forward(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), x.new_empty((kernels.SAVED_ROWS, x.shape[1]), dtype=torch.float32)


@compilable("batch_norm_act", fake=_fake_forward, mutates=("running_mean", "running_var", "batches_tracked"))
def _forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    out: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches_tracked: Tensor | None,
    batch_statistics: bool,
    momentum: float | None,
    eps: float,
    activation: str | None,
    negative_slope: float,
) -> tuple[Tensor, Tensor]:
    result = _result_for(x, out)
    norm = kernels.Norm(weight, bias, running_mean, running_var, batches_tracked, momentum, eps)
    ending = kernels.activation_arguments(activation, negative_slope)
    saved = kernels.forward(x, norm, residual, result, ending, batch_statistics=batch_statistics)
    assert saved is not None
    return result, saved


def _fake_backward(x: Tensor, saved: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(x), saved.new_empty(x.shape[1]), saved.new_empty(x.shape[1])


@compilable("batch_norm_act_backward", fake=_fake_backward)
def _backward(
    x: Tensor,
    saved: Tensor,
    gradient: Tensor,
    affine_gradients: bool,
    batch_statistics: bool,
    activation: str | None,
    negative_slope: float,
) -> tuple[Tensor, Tensor, Tensor]:
    ending = kernels.activation_arguments(activation, negative_slope)
    return kernels.backward(x, saved, [(gradient, 0)], ending, batch_statistics, affine_gradients)[:3]


@compilable("bias_act", fake=lambda x, *_: torch.empty_like(x))
def _add_bias(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    out: Tensor | None,
    activation: str | None,
    negative_slope: float,
) -> Tensor:
    result, ending = _result_for(x, out), kernels.activation_arguments(activation, negative_slope)
    kernels.forward(x, kernels.Norm(bias=bias), residual, result, ending, batch_statistics=False, saves=False)
    return result


def repeating_twin(
    saved: Tensor, eps: float, batch_statistics: bool, activation: Activation, negative_slope: float
) -> Callable[..., Tensor]:
    """The function of x, weight and bias that the kernel computed when it left `saved`. It moves no statistics."""
    mean, variance = (None, None) if batch_statistics else (saved[2], saved[3] ** -2 - eps)

    def twin(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        weight, bias = (None if tensor is None else tensor.float() for tensor in (weight, bias))
        norm = BatchNormState(weight, bias, mean, variance, eps=eps)
        return reference.batch_norm_act(x, norm, activation=activation, negative_slope=negative_slope)

    return twin


class _BatchNormAct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *arguments: Any) -> Tensor:
        result, saved = _forward(x, *arguments)
        ctx.save_for_backward(x, *arguments[:2], saved)
        ctx.settings, ctx.eps = (arguments[-5], *arguments[-2:]), arguments[-3]
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad
        x, weight, bias, saved = ctx.saved_tensors
        if needs_history():
            own = gradients_by_twin(repeating_twin(saved, ctx.eps, *ctx.settings), (x, weight, bias), gradient)
        else:
            own = list(_backward(x, saved, gradient, needed[1] or needed[2], *ctx.settings))
        gradients = *own, gradient
        return tuple(gradients[index] if wanted else None for index, wanted in enumerate(needed))
