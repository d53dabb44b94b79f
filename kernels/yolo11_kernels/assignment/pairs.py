"""For an overlap that the caller computes: lists the anchors inside each label's box, and finds a pair in that list.

Pairs are in the order of their labels, and within a label in the order of their anchors. A program owns a label.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from yolo11_kernels.assignment.candidates import locate_candidates
from yolo11_kernels.assignment.work import (
    CANDIDATES,
    Geometry,
    Predictions,
    Rules,
    Work,
    anchor_points,
    load_image,
    load_target,
    of_label,
)
from yolo11_kernels.levels import Place, anchor_count

_BLOCK = 512


@triton.jit
def list_pairs(
    geometry: Geometry,
    predictions: Predictions,
    work: Work,
    rules: Rules,
    starts: tl.tensor,
    counts: tl.tensor,
    pair_rows: tl.tensor,
    pair_anchors: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Count a label's pairs, and write as many as `starts` leaves room for."""
    row = tl.program_id(0)
    box, image = load_target(work.targets, row, row >= 0, geometry.length)[0], load_image(work.targets, row, row >= 0)
    start, end = tl.load(starts + row), tl.load(starts + row + 1)
    count = 0 * start
    for first in range(0, tl.load(of_label(work, work.tallies, CANDIDATES, row)), BLOCK):
        place = locate_candidates(predictions.levels, predictions.points, image, box, first + tl.arange(0, BLOCK), 0)
        x, y = anchor_points(predictions.points, place)
        inside = place.mask & geometry.contains(box, x, y, rules)
        position = start + count + tl.cumsum(inside.to(tl.int32), 0) - 1
        tl.store(pair_rows + position, row, inside & (position < end))
        tl.store(pair_anchors + position, place.anchor, inside & (position < end))
        count += tl.sum(inside.to(tl.int32), 0)
    tl.store(counts + row + 1, count)


@triton.jit
def given_overlap(predictions: Predictions, place: Place, row: tl.tensor) -> tl.tensor:
    """By bisection among the label's pairs. It is zero for an anchor that is not among them."""
    first = predictions.pair_starts + row + 0 * place.anchor
    low, high = tl.load(first, place.mask, other=0), tl.load(first + 1, place.mask, other=0)
    exists, span = low < high, anchor_count(predictions.levels)
    while span > 1:
        middle = (low + high) >> 1
        is_reached = tl.load(predictions.pair_anchors + middle, exists, other=0) <= place.anchor
        low, high = tl.where(is_reached, middle, low), tl.where(is_reached, high, middle)
        span = (span + 1) >> 1
    is_found = exists & (tl.load(predictions.pair_anchors + low, exists, other=0) == place.anchor)
    return tl.load(predictions.pair_overlaps + low, is_found, other=0)


def find_pairs(geometry: Geometry, predictions: Predictions, work: Work, rules: Rules) -> tuple[Tensor, Tensor, Tensor]:
    """Where each label's pairs start, and each pair's row and anchor. It waits for the device to learn their number.

    One compiled kernel both counts and writes, so the two cannot round an anchor on a box's edge differently.
    """
    labels = len(work.targets)
    starts, counts = (work.assigned.new_zeros(labels + 1, dtype=torch.int64) for _ in range(2))
    list_pairs[(labels,)](geometry, predictions, work, rules, starts, counts, work.assigned, work.assigned, _BLOCK)
    starts = counts.cumsum(0)
    total = int(starts[-1])
    rows, anchors = (work.assigned.new_empty(total) for _ in range(2))
    if total:
        list_pairs[(labels,)](geometry, predictions, work, rules, starts, counts, rows, anchors, _BLOCK)
    return starts, rows, anchors
