"""ProbIoU: the overlap of two rotated boxes, each taken as the Gaussian with its centre and covariance.

The order of these operations decides on which side of a threshold a pair falls. It rounds as Ultralytics' does.
"""

import torch
from torch import Tensor

EPSILON = 1e-7
MAX_DISTANCE = 100.0


def covariance(width: Tensor, height: Tensor, angle: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """xx, yy and xy, of a point drawn evenly from the box."""
    along, across, cos, sin = width.square() / 12, height.square() / 12, angle.cos(), angle.sin()
    cos_squared, sin_squared = cos.square(), sin.square()
    xx, yy = along * cos_squared + across * sin_squared, along * sin_squared + across * cos_squared
    return xx, yy, (along - across) * cos * sin


def _determinant(covariances: Tensor) -> Tensor:
    xx, yy, xy = covariances.unbind(-1)
    return xx * yy - xy.square()


def probiou(first: Tensor, second: Tensor) -> Tensor:
    """Of rows of x, y, xx, yy and xy that broadcast."""
    dx, dy = (first[..., :2] - second[..., :2]).unbind(-1)
    summed = first[..., 2:] + second[..., 2:]
    (xx, yy, xy), joint = summed.unbind(-1), _determinant(summed)
    offset = (xx * dy.square() + yy * dx.square()) / (joint + EPSILON) / 4 + xy * -dx * dy / (joint + EPSILON) / 2
    own = _determinant(first[..., 2:]).clamp(min=0) * _determinant(second[..., 2:]).clamp(min=0)
    distance = offset + torch.log(joint / (4 * own.sqrt() + EPSILON) + EPSILON) / 2
    return 1 - torch.sqrt(1 - torch.exp(-distance.clamp(EPSILON, MAX_DISTANCE)) + EPSILON)
