"""The core of an `Attention` or `AAttn` block: softmax attention within areas, plus a depthwise positional branch.

This is also what runs where the kernel declines, so like the kernel it keeps scores in fp32 and stores no N×N tensor.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from yolo11_fast.reference.norm import BatchNormState, batch_norm
from yolo11_fast.versions import is_compiling
from yolo11_fast.wiring.layout import memory_format_of

_WARN, _ERROR = 1, 2  # Levels of `torch.set_deterministic_debug_mode`.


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
    batch, packed_channels, height, width = qkv.shape
    per_head, channels = packed_channels // num_heads, stencil.shape[0]
    rows = qkv.permute(0, 2, 3, 1).contiguous().view(batch * areas, height * width // areas, num_heads, per_head)
    query, key, value = rows.transpose(1, 2).split((key_dim, key_dim, per_head - 2 * key_dim), 3)

    def as_image(heads: Tensor) -> Tensor:
        return heads.transpose(1, 2).reshape(batch, height, width, channels).permute(0, 3, 1, 2)

    memory_format = memory_format_of(qkv)
    if memory_format == torch.channels_last:
        image = as_image(value)
    else:
        image = qkv.unflatten(1, (num_heads, per_head))[:, :, 2 * key_dim :].flatten(1, 2)
    positional = positional_branch(image, stencil, stencil_bias, norm)
    attended = as_image(_attend(query, key, value, key_dim**-0.5 if scale is None else scale))
    return (positional + attended).to(qkv.dtype).contiguous(memory_format=memory_format)


def positional_branch(image: Tensor, stencil: Tensor, bias: Tensor | None, norm: BatchNormState | None) -> Tensor:
    bias = None if bias is None else bias.to(image.dtype)
    convolved = functional.conv2d(
        image, stencil.to(image.dtype), bias, padding=stencil.shape[2] // 2, groups=image.shape[1]
    )
    return convolved if norm is None else batch_norm(convolved, norm)


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Each tensor is (B, heads, N, width)."""
    key_dim, head_dim = key.shape[3], value.shape[3]
    # PyTorch builds the N×N matrix unless widths divide by 8, and on the CPU unless they are equal.
    if key_dim % 8 or head_dim % 8 or not query.is_cuda:
        width = (max(key_dim, head_dim) + 7) // 8 * 8
        query, key, value = (
            functional.pad(part, (0, width - part.shape[3])).contiguous() for part in (query, key, value)
        )
    recording = is_compiling() or torch.jit.is_tracing()
    may_use_atomics = not recording and query.requires_grad and _may_fuse()
    if may_use_atomics and torch.get_deterministic_debug_mode() == _WARN:
        attended = _RepeatableAttention.apply(scale, query, key, value)
    else:
        attended = functional.scaled_dot_product_attention(query, key, value, scale=scale)
    if not query.is_cuda:
        # On the CPU, a short row of scores that are all NaN is taken for a masked one, and gives zeros.
        lost = query.isnan().any(3, keepdim=True) | key[:, :, :1].isnan().any(3, keepdim=True)
        attended = attended * torch.ones_like(lost, dtype=attended.dtype).masked_fill(lost, torch.nan)
    return attended if attended.shape[3] == head_dim else attended[..., :head_dim]


def _may_fuse() -> bool:
    return torch.backends.cuda.flash_sdp_enabled() or torch.backends.cuda.mem_efficient_sdp_enabled()


class _RepeatableAttention(torch.autograd.Function):
    """Ultralytics asks for determinism with `warn_only`, and PyTorch's CUDA attention then warns and uses atomics."""

    @staticmethod
    def forward(ctx: Any, scale: float, *rows: Tensor) -> Tensor:
        query, key, value = (part.detach().requires_grad_() for part in rows)
        with torch.enable_grad(), _insisting_on_determinism():
            attended = functional.scaled_dot_product_attention(query, key, value, scale=scale)
        ctx.save_for_backward(attended, query, key, value)
        return attended.detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        attended, *rows = ctx.saved_tensors
        with _insisting_on_determinism():
            return None, *torch.autograd.grad(attended, rows, gradient, retain_graph=True)


@contextmanager
def _insisting_on_determinism() -> Iterator[None]:
    if torch.get_deterministic_debug_mode() != _WARN:  # Also when another thread is in here, and will restore it.
        yield
        return
    torch.set_deterministic_debug_mode(_ERROR)
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(_WARN)
