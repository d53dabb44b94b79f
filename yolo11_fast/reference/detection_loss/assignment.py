"""The task-aligned assignment in plain PyTorch, with static shapes and no read on the host."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from yolo11_fast.reference.detection_loss.arguments import LossSettings

EPSILON = 1e-7
# Labels meet anchors this many pairs at a time, so that crowded images fit in memory.
PAIRS_AT_ONCE = 2**24


class Targets(NamedTuple):
    """The labels, made safe to index with."""

    images: Tensor
    classes: Tensor
    corners: Tensor  # (labels, 4), in pixels.
    real: Tensor  # Neither padding nor in error.


def ciou(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
    """Complete IoU of boxes given as x1, y1, x2 and y2."""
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


def _best(values: Tensor, count: int) -> Tensor:
    """A mask of each row's `count` largest values. Ties go to the lower index."""
    threshold = values.topk(min(count, values.shape[1])).values[:, -1:]
    above, tied = values > threshold, values == threshold
    return above | tied & (tied.cumsum(1) <= count - above.sum(1, keepdim=True))


def _inside(centres: Tensor, corners: Tensor, min_side: float) -> Tensor:
    low, high = corners[:, :2, None], corners[:, 2:, None]
    if min_side:
        middle, half = (low + high) / 2, (high - low).clamp(min=min_side) / 2
        low, high = middle - half, middle + half
    return ((centres > low) & (centres < high)).all(1)


def assign(
    boxes: Tensor, scores: Tensor, centres: Tensor, targets: Targets, settings: LossSettings, min_side: float
) -> tuple[Tensor, Tensor]:
    """Each anchor's label row, or −1, and its target score. `targets` has at least one row.

    boxes: (batch, 4, anchors) and centres: (2, anchors), in pixels; scores: (batch, classes, anchors).
    """
    (batch, _, anchors), count = boxes.shape, len(targets.images)
    rows = torch.arange(count, device=boxes.device)
    step = max(1, PAIRS_AT_ONCE // anchors)
    parts = [slice(first, first + step) for first in range(0, count, step)]
    takes_part = targets.real & (targets.corners.sum(1) > 0)

    def by_anchor(start: Tensor, part: slice, values: Tensor, reduction: str) -> Tensor:
        return start.scatter_reduce(0, targets.images[part, None].expand_as(values), values, reduction)

    # With no overlap above zero, an anchor's closest label is its image's first.
    first_rows = rows.new_full((batch,), count).scatter_reduce(
        0, targets.images, rows.where(targets.real, count), "amin"
    )
    closest, closest_overlap = first_rows[:, None].expand(-1, anchors), boxes.new_zeros(batch, anchors)
    picks = picker = rows.new_zeros(batch, anchors)
    for part in parts:
        images, corners = targets.images[part], targets.corners[part]
        inside = _inside(centres, corners, min_side) & takes_part[part, None]
        overlap, alignment = _measure(
            boxes[images].unbind(1),
            corners[..., None].unbind(1),
            scores[images, targets.classes[part]],
            inside,
            settings,
        )
        picked = _best(alignment, settings.top_k) & inside
        picks = by_anchor(picks, part, picked.long(), "sum")
        picker = by_anchor(picker, part, picked * rows[part, None], "amax")
        highest = by_anchor(closest_overlap, part, overlap, "amax")
        leaders = rows[part, None].where(overlap == highest[images], count)
        leader = by_anchor(torch.full_like(picks, count), part, leaders, "amin")
        closest, closest_overlap = leader.where(highest > closest_overlap, closest), highest

    owner, assigned = closest.where(picks > 1, picker), picks > 0
    overlap, alignment = _measure(
        boxes.unbind(1),
        targets.corners[owner].unbind(2),
        scores.gather(1, targets.classes[owner][:, None])[:, 0],
        (picks == 1) | (picks > 1) & (closest_overlap > 0),
        settings,
    )
    if settings.second_top_k:
        survivals = torch.zeros_like(picks)
        for part in parts:
            owned = (owner[targets.images[part]] == rows[part, None]) & assigned[targets.images[part]]
            survives = _best(alignment[targets.images[part]] * owned, settings.second_top_k) & owned
            survivals = by_anchor(survivals, part, survives.long(), "amax")
        assigned = survivals > 0
        overlap, alignment = overlap * assigned, alignment * assigned

    def peak(values: Tensor) -> Tensor:
        return values.new_zeros(count).scatter_reduce(0, owner.flatten(), values.flatten(), "amax")[owner]

    return owner.where(assigned, -1), alignment * peak(overlap) / (peak(alignment) + 1e-9)


def _measure(
    boxes: Sequence[Tensor], corners: Sequence[Tensor], scores: Tensor, inside: Tensor, settings: LossSettings
) -> tuple[Tensor, Tensor]:
    """Overlap and alignment: zero outside, and in place of a NaN."""
    overlap = ciou(boxes, corners)
    overlap = overlap.where(inside & (overlap > 0), 0)
    alignment = scores**settings.alpha * overlap**settings.beta
    return overlap, alignment.where(inside & (alignment > 0), 0)
