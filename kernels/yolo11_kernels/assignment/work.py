"""What the assigner's kernels take and hand each other.

With upright boxes, that is 44 bytes for each anchor, and 48 + 8·top_k for each label.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from yolo11_kernels.levels import Levels, Maps, Place, anchor_count, disguised, load_values, revealed

# A row of `Work.targets` is one 32-byte sector: the box in pixels, then these. IMAGE is −1 for padding, and −1 minus
# the bits of its errors for a bad label.
CLASS, IMAGE, TARGET_COLUMNS = tl.constexpr(6), tl.constexpr(7), tl.constexpr(8)
# The rows of `Work.tallies`. All but the first hold the bits of a float.
CANDIDATES, FLOOR, PEAK_ALIGNMENT, PEAK_OVERLAP, TALLIES = map(tl.constexpr, range(5))
# The bits of `label_errors`.
BAD_IMAGE, BAD_CLASS, BAD_BOX, BAD_KEYPOINT, BAD_MASK = map(tl.constexpr, (1, 2, 4, 8, 16))


class Rules(NamedTuple):
    """The assigner's settings. All are floats, so that changing one compiles nothing."""

    top_k: float
    second_top_k: float  # Zero means none.
    alpha: float
    beta: float
    widen_below: float  # For the test of which anchors lie inside a box, a side shorter than this counts as the next.
    widened_side: float
    epsilon: float


class Geometry(NamedTuple):
    """All that the assigner knows of a kind of box, which is a tuple of `length` numbers."""

    length: tl.constexpr
    bounds: triton.JITFunction  # (box, rules): left, top, right and bottom, strictly around all that it contains.
    contains: triton.JITFunction  # (box, x, y, rules)
    seen_from: triton.JITFunction  # (box, x, y): the box relative to an anchor.
    overlap: triton.JITFunction  # (prediction, label), both relative to one anchor.


class Predictions(NamedTuple):
    """Either a head's levels with their class logits, or any `points` as one level of stride 1 with their scores."""

    levels: Levels
    points: torch.Tensor | None  # (A, 2)
    scores: Maps
    boxes: torch.Tensor  # (B, length, A): as seen from their anchors, in units of the stride.
    # Where the caller has computed the overlaps: see `pairs`.
    pair_starts: torch.Tensor | None = None  # (labels + 1,) int64
    pair_anchors: torch.Tensor | None = None  # (pairs,) int32
    pair_overlaps: torch.Tensor | None = None  # (pairs,) float32


class Work(NamedTuple):
    assigned: torch.Tensor  # (B, A) int32: the row of each anchor's label, or −1.
    targets: torch.Tensor  # (labels, TARGET_COLUMNS)
    label_errors: torch.Tensor  # () int32
    picks: torch.Tensor  # (B, A) int64: how many labels picked the anchor, above the sum of their rows.
    closest: torch.Tensor  # (B, A) int64: the rank of overlap and row of the best label that contains the anchor.
    measures: torch.Tensor  # (B, A, 2): alignment and overlap. Only those of assigned anchors are written.
    first_rows: torch.Tensor  # (B,) int32: each image's first label.
    tallies: torch.Tensor  # (TALLIES, labels) int32
    rankings: torch.Tensor  # (top_k + second_top_k, labels) int64: the ranks of each label's best anchors, in order.
    labels: int  # Disguised.


def allocate_work(assigned: torch.Tensor, targets: torch.Tensor, label_errors: torch.Tensor, rules: Rules) -> Work:
    """The three tensors that outlive the assignment, with its scratch memory."""
    (batch, anchors), labels = assigned.shape, targets.shape[0]
    return Work(
        assigned,
        targets,
        label_errors,
        picks=torch.empty_like(assigned, dtype=torch.int64),
        closest=torch.empty_like(assigned, dtype=torch.int64),
        measures=targets.new_empty((batch, anchors, 2)),
        first_rows=assigned.new_empty(batch),
        tallies=assigned.new_empty((TALLIES.value, labels)),
        rankings=assigned.new_empty((int(rules.top_k + rules.second_top_k), labels), dtype=torch.int64),
        labels=disguised([labels])[0],
    )


@triton.jit
def widened(side: tl.tensor, rules: Rules) -> tl.tensor:
    return tl.where((side < rules.widen_below) & (rules.widen_below > 0), rules.widened_side, side)


@triton.jit
def of_label(work: Work, table: tl.tensor, line: tl.tensor, row: tl.tensor) -> tl.tensor:
    """A pointer into `work.tallies` or `work.rankings`."""
    return table + revealed(work.labels).to(tl.int64) * line + row


@triton.jit
def anchor_points(points: tl.tensor, place: Place) -> tl.tuple:
    """x and y in pixels: the given `points`, or without any, the centres of the cells."""
    if points is None:
        x, y = (place.column.to(tl.float32) + 0.5) * place.stride, (place.row.to(tl.float32) + 0.5) * place.stride
    else:
        x = tl.load(points + 2 * place.anchor, place.mask, other=0).to(tl.float32)
        y = tl.load(points + 2 * place.anchor + 1, place.mask, other=0).to(tl.float32)
    return x, y


@triton.jit
def load_boxes(levels: Levels, boxes: tl.tensor, place: Place, VALUES: tl.constexpr) -> tl.tuple:
    anchors = anchor_count(levels)
    return load_values(boxes + place.image * VALUES * anchors + place.anchor, anchors, place.mask, VALUES)


@triton.jit
def store_boxes(levels: Levels, boxes: tl.tensor, place: Place, box: tl.tuple) -> None:
    for index in tl.static_range(len(box)):
        tl.store(boxes + (place.image * len(box) + index) * anchor_count(levels) + place.anchor, box[index], place.mask)


@triton.jit
def load_target(targets: tl.tensor, row: tl.tensor, mask: tl.tensor, VALUES: tl.constexpr) -> tl.tuple:
    """A label's box and class."""
    target = targets + row.to(tl.int64) * TARGET_COLUMNS
    return load_values(target, 1, mask, VALUES), tl.load(target + CLASS, mask, other=0).to(tl.int32)


@triton.jit
def load_image(targets: tl.tensor, row: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A label's image, which is negative for padding and for a bad label."""
    return tl.load(targets + row.to(tl.int64) * TARGET_COLUMNS + IMAGE, mask, other=-1).to(tl.int32)
