"""The task-aligned assignment in plain PyTorch, with static shapes and no read on the host."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from yolo11_fast.reference.detection_loss.arguments import AssignerSettings
from yolo11_fast.reference.detection_loss.geometry import ROTATED, UPRIGHT, Box

# Labels meet anchors this many pairs at a time, so that crowded images fit in memory.
PAIRS_AT_ONCE = 2**24


class Targets(NamedTuple):
    """The labels, made safe to index with."""

    images: Tensor
    classes: Tensor
    boxes: Tensor  # (labels, 4 or 5), in pixels.
    real: Tensor  # Neither padding nor in error.
    takes_part: Tensor  # Real, and allowed to pick anchors.


def _best(values: Tensor, count: int) -> Tensor:
    """A mask of each row's `count` largest values. Ties go to the lower index."""
    threshold = values.topk(min(count, values.shape[1])).values[:, -1:]
    above, tied = values > threshold, values == threshold
    return above | tied & (tied.cumsum(1) <= count - above.sum(1, keepdim=True))


def assign(
    boxes: Tensor,
    scores: Tensor,
    centres: Tensor,
    targets: Targets,
    settings: AssignerSettings,
    overlaps_of: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Each anchor's label row, or −1, and its target score. `targets` has at least one row.

    boxes: (batch, 4 or 5, anchors) and centres: (2, anchors), in pixels; scores: (batch, classes, anchors).
    `overlaps_of` replaces the geometry's overlap. It gets the row and the anchor of each anchor inside a label's box.
    """
    (batch, _, anchors), count = boxes.shape, len(targets.images)
    if not batch:
        return scores[:, 0].long(), scores[:, 0].clone()
    rows = torch.arange(count, device=boxes.device)
    step = max(1, PAIRS_AT_ONCE // anchors)
    parts = [slice(first, first + step) for first in range(0, count, step)]
    geometry = UPRIGHT if boxes.shape[1] == 4 else ROTATED

    def inside_of(part: slice) -> Tensor:
        labelled = targets.boxes[part, :, None].unbind(1)
        return geometry.contains(labelled, centres, settings.widening()) & targets.takes_part[part, None]

    given = None
    if overlaps_of is not None:
        pairs = inside_of(slice(None)).nonzero(as_tuple=True)
        given = boxes.new_zeros(count, anchors).index_put_(pairs, overlaps_of(*pairs).to(boxes.dtype))

    def measure(predicted: Box, row: Tensor, own_scores: Tensor, inside: Tensor) -> tuple[Tensor, Tensor]:
        """Overlap and alignment with the labels in `row`: zero outside, and in place of a NaN."""
        if given is None:
            overlap = geometry.overlap(predicted, targets.boxes[row].unbind(2))
        else:
            overlap = given[row, torch.arange(anchors, device=row.device)]
        overlap = overlap.where(inside & (overlap > 0), 0)
        alignment = own_scores**settings.alpha * overlap**settings.beta
        return overlap, alignment.where(inside & (alignment > 0), 0)

    def by_anchor(start: Tensor, part: slice, values: Tensor, reduction: str) -> Tensor:
        return start.scatter_reduce(0, targets.images[part, None].expand_as(values), values, reduction)

    # With no overlap above zero, an anchor's closest label is its image's first.
    first_rows = rows.new_full((batch,), count).scatter_reduce(
        0, targets.images, rows.where(targets.real, count), "amin"
    )
    closest, closest_overlap = first_rows[:, None].expand(-1, anchors), boxes.new_zeros(batch, anchors)
    picks = picker = rows.new_zeros(batch, anchors)
    for part in parts:
        images, inside = targets.images[part], inside_of(part)
        own_scores = scores[images, targets.classes[part]]
        overlap, alignment = measure(boxes[images].unbind(1), rows[part, None], own_scores, inside)
        picked = _best(alignment, settings.top_k) & inside
        picks = by_anchor(picks, part, picked.long(), "sum")
        picker = by_anchor(picker, part, picked * rows[part, None], "amax")
        highest = by_anchor(closest_overlap, part, overlap, "amax")
        leaders = rows[part, None].where(overlap == highest[images], count)
        leader = by_anchor(torch.full_like(picks, count), part, leaders, "amin")
        closest, closest_overlap = leader.where(highest > closest_overlap, closest), highest

    owner, assigned = closest.where(picks > 1, picker), picks > 0
    overlap, alignment = measure(
        boxes.unbind(1),
        owner,
        scores.gather(1, targets.classes[owner][:, None])[:, 0],
        (picks == 1) | (picks > 1) & (closest_overlap > 0),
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

    return owner.where(assigned, -1), alignment * peak(overlap) / (peak(alignment) + settings.eps)
