"""Upright and rotated boxes: which points they contain, and how much two of them overlap.

A box is a sequence of tensors: x1, y1, x2 and y2, or centre x, centre y, width, height and angle.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

EPSILON = 1e-7
Box = Sequence[Tensor]


class Geometry(NamedTuple):
    contains: Callable[[Box, Tensor, tuple[float, float]], Tensor]
    overlap: Callable[[Box, Box], Tensor]


def widened(side: Tensor, widening: tuple[float, float]) -> Tensor:
    return side.where(side >= widening[0], widening[1]) if widening[0] else side


def _upright_contains(box: Box, points: Tensor, widening: tuple[float, float]) -> Tensor:
    margins = []
    for low, high, point in zip(box[:2], box[2:], points, strict=True):
        if widening[0]:
            middle, half = (low + high) / 2, widened(high - low, widening) / 2
            low, high = middle - half, middle + half
        margins.append((point - low).minimum(high - point))
    return margins[0].minimum(margins[1]) > 1e-9


def ciou(first: Box, second: Box) -> Tensor:
    """Complete IoU."""
    shared, spans, offsets = [], [], []
    for low, high in ((0, 2), (1, 3)):
        shared.append((first[high].minimum(second[high]) - first[low].maximum(second[low])).clamp(min=0))
        spans.append(first[high].maximum(second[high]) - first[low].minimum(second[low]))
        offsets.append((first[low] + first[high] - second[low] - second[high]) / 2)
    sizes = [(box[2] - box[0], box[3] - box[1] + EPSILON) for box in (first, second)]
    intersection = shared[0] * shared[1]
    iou = intersection / (sum(width * height for width, height in sizes) - intersection + EPSILON)
    angles = [(width / height).atan() for width, height in sizes]
    aspect = 4 / math.pi**2 * (angles[0] - angles[1]) ** 2
    remoteness = (offsets[0] ** 2 + offsets[1] ** 2) / (spans[0] ** 2 + spans[1] ** 2 + EPSILON)
    return iou - remoteness - aspect * (aspect / (1 - iou + aspect + EPSILON)).detach()


def _rotated_contains(box: Box, points: Tensor, widening: tuple[float, float]) -> Tensor:
    """A point is inside if, measured from one corner, it projects onto both sides that meet there."""
    centre, cos, sin = torch.stack(tuple(box[:2])), box[4].cos(), box[4].sin()
    along = widened(box[2], widening) / 2 * torch.stack((cos, sin))
    across = widened(box[3], widening) / 2 * torch.stack((-sin, cos))
    corner = centre + along + across
    offset, verdicts = points[:, None] - corner, []
    for side in (centre + along - across - corner, centre - along + across - corner):
        projection = (offset * side).sum(0)
        verdicts.append((projection >= 0) & (projection <= (side * side).sum(0)))
    return verdicts[0] & verdicts[1]


def in_axes(x: Tensor, y: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    """A vector's parts along the width and the height of a box at `angle`."""
    return x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()


def probiou(first: Box, second: Box, floor: float = 0.0) -> Tensor:
    """One less the Hellinger distance of the boxes' Gaussians, in each box's own axes, where no digits cancel."""
    variances = [(box[2] ** 2 / 12 + floor, box[3] ** 2 / 12 + floor) for box in (first, second)]
    (along, across), (other_along, other_across) = variances
    turn, own, other = first[4] - second[4], along * across, other_along * other_across
    determinant = own + other + (along * other_across + across * other_along) * turn.cos() ** 2
    determinant = determinant + (along * other_along + across * other_across) * turn.sin() ** 2
    offsets = [in_axes(first[0] - second[0], first[1] - second[1], box[4]) for box in (first, second)]
    quadratic = sum(own[1] * u**2 + own[0] * v**2 for own, (u, v) in zip(variances, offsets, strict=True))
    areas = 4 * (own * other).clamp(min=1e-36).sqrt()  # At zero, the root's gradient is infinite.
    distance = quadratic / (4 * (determinant + EPSILON)) + (determinant / (areas + EPSILON) + EPSILON).log() / 2
    likeness = (-distance.clamp(EPSILON, 100)).exp()
    return (likeness - EPSILON) / (1 + (1 - likeness + EPSILON).sqrt())


UPRIGHT, ROTATED = Geometry(_upright_contains, ciou), Geometry(_rotated_contains, probiou)
