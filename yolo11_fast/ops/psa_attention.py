"""The core of an `Attention` or `AAttn` block as one op."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from yolo11_fast.ops import dispatch
from yolo11_fast.ops.backward import gradients_by_twin, needs_history, save_with_layouts, saved_in_their_layouts
from yolo11_fast.ops.checks import check_count, check_device, check_float, check_shape
from yolo11_fast.ops.compilable import compilable
from yolo11_fast.ops.norm import check_norm, check_per_channel
from yolo11_fast.reference import psa_attention as reference
from yolo11_fast.reference.norm import BatchNormState
from yolo11_fast.wiring.layout import empty_image_like

if dispatch.HAS_TRITON:
    from torch.nn import attention

    from yolo11_kernels import psa_attention as kernels
    from yolo11_kernels.positions import image_obstacle

    _STATISTICS = ("batch_mean", "batch_variance", "running_mean", "running_var", "batches_tracked")
    _RESULTS = ("output", "convolved", "attended", "log_sums")
    _attend = compilable("psa_attention", mutates=_RESULTS)(kernels.forward)
    _attend_moving_statistics = compilable("psa_attention_training", mutates=_STATISTICS + _RESULTS)(kernels.forward)
    _backward = compilable(
        "psa_attention_backward", mutates=("grad_qkv", "grad_stencil", "grad_stencil_bias", "grad_weight", "grad_bias")
    )(kernels.backward)


def psa_attention(
    qkv: Tensor,
    stencil: Tensor,
    *,
    num_heads: int,
    key_dim: int,
    scale: float | None = None,
    stencil_bias: Tensor | None = None,
    norm: BatchNormState | None = None,
    areas: int = 1,
) -> Tensor:
    """`softmax(scale · q kᵀ) v + norm(depthwise(v) + stencil_bias)` over the H·W positions of each image.

    `qkv` is (B, num_heads·(2·key_dim + head_dim), H, W), head by head as [q | k | v]. `stencil` is the depthwise
    weight, (C, 1, size, size) for C = num_heads·head_dim and an odd size. `scale` defaults to 1/√key_dim. `areas` cuts
    the positions, in reading order, into equal runs that attend only to themselves. The result is (B, C, H, W), in the
    dtype and memory format of `qkv`. A `norm` in training has its running tensors moved in place.
    """
    _check(qkv, stencil, num_heads, key_dim, scale, stencil_bias, norm, areas)
    head_dim = stencil.shape[0] // num_heads
    if not qkv.shape[0] or not dispatch.takes_kernel(
        "psa_attention", qkv, lambda: kernels.obstacle(qkv, key_dim, head_dim, stencil.shape[2])
    ):
        branch: dict[str, Any] = {"stencil_bias": stencil_bias, "norm": norm}
        return reference.psa_attention(
            qkv, stencil, num_heads=num_heads, key_dim=key_dim, scale=scale, areas=areas, **branch
        )
    weight, bias = (None, None) if norm is None else (norm.weight, norm.bias)
    inputs = (qkv, stencil, stencil_bias, weight, bias)
    scale = key_dim**-0.5 if scale is None else float(scale)
    if dispatch.needs_gradient(*inputs):
        return _Attention.apply(*inputs, norm, scale, num_heads, key_dim, areas)
    return _forward(*inputs, norm, scale, num_heads, key_dim, areas, for_backward=False)[0]


def _check(
    qkv: Tensor,
    stencil: Tensor,
    num_heads: int,
    key_dim: int,
    scale: float | None,
    stencil_bias: Tensor | None,
    norm: BatchNormState | None,
    areas: int,
) -> None:
    check_float("qkv", qkv, "batch, channels, height, width")
    check_count("num_heads", num_heads)
    check_count("key_dim", key_dim)
    check_count("areas", areas)
    batch, packed_channels, height, width = qkv.shape
    if not height * width:
        raise ValueError(f"qkv: expected at least one position, got shape {tuple(qkv.shape)}")
    if height * width % areas:
        raise ValueError(f"areas: expected a divisor of the {height}×{width} positions, got {areas}")
    if packed_channels % num_heads:
        raise ValueError(f"qkv: expected channels that divide by num_heads={num_heads}, got {packed_channels}")
    channels = packed_channels - 2 * key_dim * num_heads
    if channels <= 0:
        per_head = packed_channels // num_heads
        raise ValueError(f"key_dim: expected less than half of a head's {per_head} channels, got {key_dim}")
    if scale is not None and not isinstance(scale, (int, float)):
        raise TypeError(f"scale: expected a number or None, got {type(scale).__name__}")
    if scale is not None and not 0 < scale < math.inf:
        raise ValueError(f"scale: expected a positive number, got {scale}")
    check_float("stencil", stencil, "channels, 1, size, size")
    size = stencil.shape[2]
    check_shape("stencil", stencil, (channels, 1, size, size))
    if size % 2 == 0:
        raise ValueError(f"stencil: expected an odd size, got {size}×{size}")
    check_device("stencil", stencil, qkv.device)
    if stencil_bias is not None:
        check_per_channel("stencil_bias", stencil_bias, channels, qkv.device)
    if norm is not None:
        check_norm(norm, channels, qkv.device, batch * height * width)


def _forward(
    qkv: Tensor,
    stencil: Tensor,
    stencil_bias: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    norm: BatchNormState | None,
    scale: float,
    heads: int,
    key_dim: int,
    areas: int,
    for_backward: bool,
) -> tuple[Tensor, tuple[Tensor | None, ...]]:
    """The output, and what the backward pass needs beside the inputs."""
    batch, _, height, width = qkv.shape
    channels = stencil.shape[0]
    output = empty_image_like(qkv, channels)
    convolved = attended = log_sums = None
    if for_backward:
        convolved, attended = None if norm is None else torch.empty_like(output), torch.empty_like(output)
        log_sums = qkv.new_empty(batch, heads, height * width, dtype=torch.float32)
    mean, variance = (None, None) if norm is None else (norm.running_mean, norm.running_var)
    statistics: tuple[Any, Any, Any, Any, Any] = (None, None, mean, variance, None)
    attend, momentum = _attend, None
    if norm is not None and norm.uses_batch_statistics:
        mean, variance = qkv.new_empty(channels, dtype=torch.float32), qkv.new_empty(channels, dtype=torch.float32)
        running = (norm.running_mean, norm.running_var, norm.batches_tracked if norm.training else None)
        attend, statistics = _attend_moving_statistics, (mean, variance, *running)
        momentum = None if norm.momentum is None else float(norm.momentum)
    attend(
        qkv, stencil, stencil_bias, weight, bias, *statistics, output, convolved, attended, log_sums,
        momentum, scale, 0.0 if norm is None else float(norm.eps), heads, key_dim, areas,
    )  # fmt: skip
    return output, (mean, variance, convolved, attended, log_sums)


def _repeat(settings: tuple[Any, ...], mean: Tensor | None, variance: Tensor | None, *inputs: Any) -> Tensor:
    """The forward pass in plain PyTorch. It moves no statistics."""
    scale, eps, heads, key_dim, areas, uses_batch_statistics = settings
    qkv, stencil, stencil_bias, weight, bias = inputs
    running = (None, None) if uses_batch_statistics else (mean, variance)
    norm = None if mean is None else BatchNormState(weight, bias, *running, eps=eps)
    options = {"num_heads": heads, "key_dim": key_dim, "scale": scale, "areas": areas}
    with attention.sdpa_kernel(attention.SDPBackend.MATH):  # No other has a second derivative.
        return reference.psa_attention(qkv, stencil, stencil_bias=stencil_bias, norm=norm, **options)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        stencil: Tensor,
        stencil_bias: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        norm: BatchNormState | None,
        scale: float,
        heads: int,
        key_dim: int,
        areas: int,
    ) -> Tensor:
        inputs = (qkv, stencil, stencil_bias, weight, bias)
        output, saved = _forward(*inputs, norm, scale, heads, key_dim, areas, for_backward=True)
        save_with_layouts(ctx, *inputs, *saved)
        eps, uses_batch_statistics = (0.0, False) if norm is None else (float(norm.eps), norm.uses_batch_statistics)
        ctx.settings = (scale, eps, heads, key_dim, areas, uses_batch_statistics)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        qkv, stencil, stencil_bias, weight, bias, *saved = saved_in_their_layouts(ctx)
        if needs_history():
            twin, inputs = partial(_repeat, ctx.settings, *saved[:2]), (qkv, stencil, stencil_bias, weight, bias)
            return *gradients_by_twin(twin, inputs, grad_output), None, None, None, None, None
        if image_obstacle(grad_output):
            grad_output = grad_output.contiguous()
        grad_qkv = empty_image_like(qkv, qkv.shape[1])
        wanted = zip((stencil, stencil_bias, weight, bias), ctx.needs_input_grad[1:5], strict=True)
        gradients = [grad_qkv, *(torch.empty_like(parameter) if needed else None for parameter, needed in wanted)]
        _backward(grad_output, qkv, stencil, weight, *saved, *gradients, *ctx.settings)
        return *gradients, None, None, None, None, None
