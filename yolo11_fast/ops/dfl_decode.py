"""The box decode of a detection head, over all its levels at once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yolo11_fast.ops import dispatch
from yolo11_fast.ops.compilable import compilable
from yolo11_fast.ops.levels import check_levels
from yolo11_fast.reference import dfl_decode as reference
from yolo11_fast.reference.dfl_decode import BoxFormat

if dispatch.HAS_TRITON:
    from yolo11_kernels import dfl_decode as kernels


def dfl_decode(
    box_logits: Sequence[Tensor],
    strides: Sequence[float],
    class_logits: Sequence[Tensor] | None = None,
    *,
    box_format: BoxFormat = "xywh",
) -> Tensor:
    """Decode per-level logits to (batch, 4 + classes, anchors) in fp32: boxes in pixels, then sigmoid scores.

    Each level gives (batch, 4·reg_max, height, width) box logits and, optionally, (batch, classes, height, width) class
    logits, in any memory layout. "ltrb" gives the distances from each anchor to its box's four sides.
    """
    check_levels(box_logits, class_logits, strides)
    if box_format not in ("xywh", "xyxy", "ltrb"):
        raise ValueError(f"box_format: expected 'xywh', 'xyxy' or 'ltrb', got {box_format!r}")
    logits = [*box_logits, *(class_logits or ())]
    if not dispatch.takes_kernel("dfl_decode", logits[0], lambda: dispatch.obstacle(logits[-1])):
        return reference.dfl_decode(box_logits, strides, class_logits, box_format=box_format)
    scales = [float(stride) for stride in strides]
    if dispatch.needs_gradient(*logits):
        return _Decode.apply(scales, box_format, *logits)
    return _forward(logits, scales, box_format)


def _empty_result(logits: list[Tensor], strides: list[float], box_format: str) -> Tensor:
    anchors = sum([level.shape[2] * level.shape[3] for level in logits[: len(strides)]])
    classes = logits[-1].shape[1] if len(logits) > len(strides) else 0
    return logits[0].new_empty((logits[0].shape[0], 4 + classes, anchors), dtype=torch.float32)


@compilable("dfl_decode", fake=_empty_result)
def _forward(logits: list[Tensor], strides: list[float], box_format: str) -> Tensor:
    """`logits` holds the box levels, then the class levels if there are any."""
    decoded, count = _empty_result(logits, strides, box_format), len(strides)
    kernels.forward(logits[:count], logits[count:], decoded, strides, box_format)
    return decoded


def _empty_gradients(logits: list[Tensor], gradient: Tensor, strides: list[float], box_format: str) -> list[Tensor]:
    return [torch.empty_like(level) for level in logits]


@compilable("dfl_decode_backward", fake=_empty_gradients)
def _backward(logits: list[Tensor], gradient: Tensor, strides: list[float], box_format: str) -> list[Tensor]:
    results, count = _empty_gradients(logits, gradient, strides, box_format), len(strides)
    kernels.backward(logits[:count], logits[count:], results[:count], results[count:], gradient, strides, box_format)
    return results


class _Decode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, strides: list[float], box_format: str, *logits: Tensor) -> Tensor:
        ctx.save_for_backward(*logits)
        ctx.strides, ctx.box_format = strides, box_format
        return _forward(list(logits), strides, box_format)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_backward(list(ctx.saved_tensors), gradient, ctx.strides, ctx.box_format)
