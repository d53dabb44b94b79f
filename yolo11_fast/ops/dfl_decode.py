"""The box decode of a detection head, over all its levels at once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yolo11_fast.ops import dispatch
from yolo11_fast.ops.backward import gradients_by_twin, needs_history
from yolo11_fast.ops.compilable import compilable
from yolo11_fast.ops.levels import check_levels
from yolo11_fast.ops.norm import check_per_channel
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
    bin_values: Tensor | None = None,
) -> Tensor:
    """Decode per-level logits to (batch, 4 + classes, anchors) in fp32: boxes in pixels, then sigmoid scores.

    Each level gives (batch, 4·reg_max, height, width) box logits and, optionally, (batch, classes, height, width) class
    logits, in any memory layout. "ltrb" gives the distances from each anchor to its box's four sides. `bin_values`
    are the distances in cells that the bins stand for, by default 0, 1, 2, …
    """
    check_levels(box_logits, class_logits, strides)
    if box_format not in ("xywh", "xyxy", "ltrb"):
        raise ValueError(f"box_format: expected 'xywh', 'xyxy' or 'ltrb', got {box_format!r}")
    logits = [*box_logits, *(class_logits or ())]
    if bin_values is not None:
        if (reg_max := logits[0].shape[1] // 4) == 1:
            raise ValueError("bin_values: expected None, since with one bin a side the logit is the distance")
        check_per_channel("bin_values", bin_values, reg_max, logits[0].device)

    def obstacle() -> str | None:
        return "bin_values needs a gradient" if dispatch.needs_gradient(bin_values) else dispatch.obstacle(logits[-1])

    if not dispatch.takes_kernel("dfl_decode", logits[0], obstacle):
        return reference.dfl_decode(box_logits, strides, class_logits, box_format=box_format, bin_values=bin_values)
    scales, bin_values = [float(stride) for stride in strides], None if bin_values is None else bin_values.contiguous()
    if dispatch.needs_gradient(*logits):
        return _Decode.apply(scales, box_format, bin_values, *logits)
    return _forward(logits, scales, box_format, bin_values)


def _empty_result(logits: list[Tensor], strides: list[float], *_: Any) -> Tensor:
    anchors = sum([level.shape[2] * level.shape[3] for level in logits[: len(strides)]])
    classes = logits[-1].shape[1] if len(logits) > len(strides) else 0
    return logits[0].new_empty((logits[0].shape[0], 4 + classes, anchors), dtype=torch.float32)


@compilable("dfl_decode", fake=_empty_result)
def _forward(logits: list[Tensor], strides: list[float], box_format: str, bin_values: Tensor | None) -> Tensor:
    """`logits` holds the box levels, then the class levels if there are any."""
    decoded, count = _empty_result(logits, strides), len(strides)
    kernels.forward(logits[:count], logits[count:], decoded, strides, box_format, bin_values)
    return decoded


def _empty_gradients(logits: list[Tensor], *_: Any) -> list[Tensor]:
    return [torch.empty_like(level) for level in logits]


@compilable("dfl_decode_backward", fake=_empty_gradients)
def _backward(
    logits: list[Tensor], gradient: Tensor, strides: list[float], box_format: str, bin_values: Tensor | None
) -> list[Tensor]:
    results, count = _empty_gradients(logits), len(strides)
    lists = logits[:count], logits[count:], results[:count], results[count:]
    kernels.backward(*lists, gradient, strides, box_format, bin_values)
    return results


class _Decode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, strides: list[float], box_format: str, bin_values: Tensor | None, *logits: Tensor) -> Tensor:
        ctx.save_for_backward(bin_values, *logits)
        ctx.strides, ctx.box_format = strides, box_format
        return _forward(list(logits), strides, box_format, bin_values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        bin_values, *logits = ctx.saved_tensors
        if needs_history():
            count, options = len(ctx.strides), {"box_format": ctx.box_format, "bin_values": bin_values}

            def twin(*levels: Tensor) -> Tensor:
                return reference.dfl_decode(levels[:count], ctx.strides, levels[count:] or None, **options)

            return None, None, None, *gradients_by_twin(twin, logits, gradient)
        return None, None, None, *_backward(logits, gradient, ctx.strides, ctx.box_format, bin_values)
