"""One branch of a head as the loss's kernels see it, and the arithmetic that its two passes share."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from yolo11_kernels.assignment.rotated import cos_and_sin, turn_between, turned
from yolo11_kernels.assignment.work import Geometry, anchor_points, load_target
from yolo11_kernels.levels import Levels, Maps, Place, load_one_channel, scaled

_HALF_TURN = tl.constexpr(math.pi)


class Head(NamedTuple):
    levels: Levels
    boxes: Maps
    classes: Maps
    angles: Maps | None  # Only rotated boxes have them.
    class_weights: torch.Tensor | None
    pos_weight: torch.Tensor | None


class Settings(NamedTuple):
    """All are floats, so that changing one compiles nothing. All but the first two are for rotated boxes."""

    height: float  # Of the image, in pixels.
    width: float
    variance_floor: float = 0.0
    aspect_scale: float = 1.0
    min_size: float = 0.0
    crossed_sizes: float = 0.0
    turned_distances: float = 0.0
    from_logits: float = 0.0
    widens_targets: float = 0.0


class Kept(NamedTuple):
    """What outlives the forward pass."""

    assigned: torch.Tensor  # (B, A) int32: the row of each anchor's label, or −1.
    weights: torch.Tensor  # (B, A): each anchor's target score.
    boxes: torch.Tensor  # (B, 4 or 6, A): the predicted boxes as seen from their anchors, in cells.
    targets: torch.Tensor  # (labels, TARGET_COLUMNS)
    # (2,): the sum of the weights and the number of assigned anchors, each at least 1. Both are NaN where the loss must
    # not be trained on.
    normalisers: torch.Tensor


@triton.jit
def load_angle(head: Head, settings: Settings, place: Place) -> tl.tuple:
    """The predicted angle, and its derivative by what was loaded."""
    given = load_one_channel(head.angles, place, 0)
    share = tl.sigmoid(given)
    angle = tl.where(settings.from_logits > 0, (share - 0.25) * _HALF_TURN, given)
    return angle, tl.where(settings.from_logits > 0, share * (1 - share) * _HALF_TURN, 1.0)


@triton.jit
def rotated_box(distances: tl.tuple, angle: tl.tensor) -> tl.tuple:
    """The box whose sides lie at `distances` from the anchor, in axes that are turned by `angle`."""
    cos, sin = cos_and_sin(angle)
    x, y = turned((distances[2] - distances[0]) * 0.5, (distances[3] - distances[1]) * 0.5, cos, sin)
    return x, y, distances[0] + distances[2], distances[1] + distances[3], cos, sin


@triton.jit
def target_of(geometry: Geometry, kept: Kept, settings: Settings, place: Place, row: tl.tensor) -> tl.tuple:
    """The label's box as seen from each anchor, the four distances that the bins should give, and its class."""
    box, category = load_target(kept.targets, row, place.mask, geometry.length)
    x, y = anchor_points(None, place)
    box = scaled(geometry.seen_from(box, x, y), 1 / place.stride)
    if geometry.length == 4:
        distances = box
    else:
        is_turned = settings.turned_distances > 0
        u, v = turned(box[0], box[1], tl.where(is_turned, box[4], 1.0), tl.where(is_turned, -box[5], 0.0))
        distances = box[2] * 0.5 - u, box[3] * 0.5 - v, box[2] * 0.5 + u, box[3] * 0.5 + v
    return box, distances, category


@triton.jit
def angle_error(box: tl.tuple, target: tl.tuple, settings: Settings) -> tl.tuple:
    """sin²(2Δ), weighted by how nearly square the target is, and its derivative by the predicted angle."""
    cos, sin = turn_between(box, target)
    elongation = tl.log((target[2] + 1e-9) / (target[3] + 1e-9)) / settings.aspect_scale
    weighted = tl.exp(-elongation * elongation) * 4 * sin * cos
    return weighted * sin * cos, weighted * 2 * (cos * cos - sin * sin)


@triton.jit
def nearest_bins(distance: tl.tensor, REG_MAX: tl.constexpr) -> tl.tuple:
    """The bin below a target distance, and the share that goes to the bin above."""
    distance = tl.minimum(tl.maximum(distance, 0.0), REG_MAX - 1.01)
    below = tl.floor(distance)
    return below.to(tl.int32), distance - below


@triton.jit
def share_of_image(settings: Settings, place: Place, side: tl.constexpr) -> tl.tensor:
    """A cell's length as a share of the image's: the unit of the L1 term."""
    return place.stride / (settings.height if side % 2 else settings.width)
