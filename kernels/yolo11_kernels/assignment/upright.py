"""Upright boxes: which points they contain, and complete IoU with its gradient.

    CIoU = IoU − centre distance² / enclosing diagonal² − α·v
    v = 4/π² · (atan(W/H) − atan(w/h))²,   α = v / (1 − IoU + v)

A label's box is its corners. Seen from an anchor, a box is its four distances from it: left, top, right and bottom.
Small numbers keep more digits than corners do.
"""

import math

import triton
import triton.language as tl

from yolo11_kernels.assignment.work import Geometry, Rules, widened

EPSILON = tl.constexpr(1e-7)
_QUARTER_TURN = tl.constexpr(math.pi / 2)
_ASPECT_SCALE = tl.constexpr(4 / math.pi**2)


@triton.jit
def _atan(ratio: tl.tensor) -> tl.tensor:
    """Abramowitz and Stegun 4.4.49, good to 2e-8. The interpreter has no libdevice."""
    size = tl.abs(ratio)
    reduced = tl.where(size > 1, 1 / tl.where(size > 1, size, 1.0), size)
    square = reduced * reduced
    series = ((0.0028662257 * square - 0.0161657367) * square + 0.0429096138) * square - 0.0752896400
    series = ((series * square + 0.1065626393) * square - 0.1420889944) * square + 0.1999355085
    angle = ((series * square - 0.3333314528) * square + 1) * reduced
    angle = tl.where(size > 1, _QUARTER_TURN - angle, angle)
    return tl.where(ratio < 0, -angle, angle)


@triton.jit
def seen_from(corners: tl.tuple, x: tl.tensor, y: tl.tensor) -> tl.tuple:
    return x - corners[0], y - corners[1], corners[2] - x, corners[3] - y


@triton.jit
def _stretched(low: tl.tensor, high: tl.tensor, rules: Rules) -> tl.tuple:
    """The rounding here decides whether an anchor on a box's edge is inside, so it follows Ultralytics'."""
    centre, half = (low + high) * 0.5, widened(high - low, rules) * 0.5
    return tl.where(rules.widen_below > 0, centre - half, low), tl.where(rules.widen_below > 0, centre + half, high)


@triton.jit
def bounds(corners: tl.tuple, rules: Rules) -> tl.tuple:
    left, right = _stretched(corners[0], corners[2], rules)
    top, bottom = _stretched(corners[1], corners[3], rules)
    return left, top, right, bottom


@triton.jit
def contains(corners: tl.tuple, x: tl.tensor, y: tl.tensor, rules: Rules) -> tl.tensor:
    margins = seen_from(bounds(corners, rules), x, y)
    return tl.minimum(tl.minimum(margins[0], margins[1]), tl.minimum(margins[2], margins[3])) > 1e-9


@triton.jit
def _along(box: tl.tuple, target: tl.tuple, axis: tl.constexpr) -> tl.tuple:
    """The length that the two share (negative if they are apart), the length that they span, and their offset."""
    shared = tl.minimum(box[axis], target[axis]) + tl.minimum(box[axis + 2], target[axis + 2])
    span = tl.maximum(box[axis], target[axis]) + tl.maximum(box[axis + 2], target[axis + 2])
    return shared, span, (box[axis + 2] - box[axis] - target[axis + 2] + target[axis]) * 0.5


@triton.jit
def _exceeds(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """The derivative of max(first, second) by `first`. At a tie it is a half, as in PyTorch."""
    return tl.where(first > second, 1.0, tl.where(first == second, 0.5, 0.0))


@triton.jit
def ciou(box: tl.tuple, target: tl.tuple, GRADIENT: tl.constexpr = False) -> tl.tensor:
    """CIoU, or its four derivatives by the sides of `box`. α counts as a constant."""
    horizontal, vertical = _along(box, target, 0), _along(box, target, 1)
    width, height = box[0] + box[2], box[1] + box[3] + EPSILON
    target_width, target_height = target[0] + target[2], target[1] + target[3] + EPSILON
    shared_width, shared_height = tl.maximum(horizontal[0], 0.0), tl.maximum(vertical[0], 0.0)
    union = width * height + target_width * target_height - shared_width * shared_height + EPSILON
    iou = shared_width * shared_height / union
    diagonal = horizontal[1] * horizontal[1] + vertical[1] * vertical[1] + EPSILON
    remoteness = (horizontal[2] * horizontal[2] + vertical[2] * vertical[2]) / diagonal
    twist = _atan(target_width / target_height) - _atan(width / height)
    aspect = _ASPECT_SCALE * twist * twist
    alpha = aspect / (1 - iou + aspect + EPSILON)
    if GRADIENT:
        by_angle = 2 * _ASPECT_SCALE * alpha * twist / (width * width + height * height)
        by_size = by_angle * height - iou / union * height, -by_angle * width - iou / union * width
        by_shared = (
            tl.where(horizontal[0] >= 0, shared_height * (1 + iou) / union, 0.0),
            tl.where(vertical[0] >= 0, shared_width * (1 + iou) / union, 0.0),
        )
        axes = horizontal, vertical
        result = ()
        for side in tl.static_range(4):
            outermost = _exceeds(box[side], target[side])
            by_span = 2 * remoteness * axes[side % 2][1] / diagonal
            by_offset = (1.0 if side < 2 else -1.0) * axes[side % 2][2] / diagonal
            by_side = by_size[side % 2] + (1 - outermost) * by_shared[side % 2] + outermost * by_span + by_offset
            result += (by_side,)  # type: ignore[assignment]
    else:
        result = iou - (remoteness + aspect * alpha)
    return result


UPRIGHT = Geometry(tl.constexpr(4), bounds, contains, seen_from, ciou)
