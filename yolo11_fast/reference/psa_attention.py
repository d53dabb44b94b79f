"""The core of an `Attention` block: softmax attention over all positions, plus a 3×3 positional branch.

This is also what runs where the kernel declines, so like the kernel it keeps scores in fp32 and stores no N×N tensor.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from yolo11_fast.reference.layout import memory_format_of
from yolo11_fast.reference.norm import BatchNormState, batch_norm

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
) -> Tensor:
    head_dim = qkv.shape[1] // num_heads - 2 * key_dim
    query, key, value = qkv.unflatten(1, (num_heads, -1)).split((key_dim, key_dim, head_dim), 2)
    attended = _attend(query, key, value, key_dim**-0.5 if scale is None else scale)
    memory_format = memory_format_of(qkv)
    positional = positional_branch(_as_image(value, memory_format), stencil, stencil_bias, norm)
    return (positional + attended).to(qkv.dtype).contiguous(memory_format=memory_format)


def positional_branch(image: Tensor, stencil: Tensor, bias: Tensor | None, norm: BatchNormState | None) -> Tensor:
    bias = None if bias is None else bias.to(image.dtype)
    convolved = functional.conv2d(image, stencil.to(image.dtype), bias, padding=1, groups=image.shape[1])
    return convolved if norm is None else batch_norm(convolved, norm)


def _as_image(heads: Tensor, memory_format: torch.memory_format) -> Tensor:
    """(B, heads, width, H, W) as (B, heads·width, H, W), in one copy."""
    if memory_format == torch.channels_last:
        return heads.permute(0, 3, 4, 1, 2).flatten(3).permute(0, 3, 1, 2)
    return heads.flatten(1, 2)


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Three tensors of (B, heads, width, H, W) to one of (B, heads·head_dim, H, W)."""
    head_dim = value.shape[2]
    # PyTorch builds the N×N matrix unless all three have dense rows of one width that divides by 8.
    width = (max(query.shape[2], head_dim) + 7) // 8 * 8
    rows = [part.flatten(3).permute(0, 3, 1, 2) for part in (query, key, value)]
    rows = [functional.pad(part, (0, width - part.shape[3])).contiguous().transpose(1, 2) for part in rows]
    recording = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if not recording and rows[0].requires_grad and torch.get_deterministic_debug_mode() == _WARN:
        attended = _RepeatableAttention.apply(scale, *rows)
    else:
        attended = functional.scaled_dot_product_attention(rows[0], rows[1], rows[2], scale=scale)
    return attended[..., :head_dim].transpose(1, 2).flatten(2).transpose(1, 2).unflatten(2, value.shape[3:])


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
