"""What the loss's kernels hand each other: 44 bytes for each anchor and 56 for each label."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from yolo11_kernels.levels import Levels, Place, anchor_count, locate_anchors, revealed
from yolo11_kernels.overlap import load_box

ANCHOR_BLOCK = 256
# A row of `Kept.targets`: corners in pixels, then these, padded to one 32-byte sector.
CLASS, IMAGE, TARGET_COLUMNS = tl.constexpr(4), tl.constexpr(5), tl.constexpr(8)
# A row of `Scratch.peaks`.
PEAK_ALIGNMENT, PEAK_OVERLAP, CUTOFF, PEAK_COLUMNS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)


class Kept(NamedTuple):
    """What outlives the forward pass."""

    assigned: torch.Tensor  # (B, A) int32: the row of each anchor's label, or −1.
    weights: torch.Tensor  # (B, A): each anchor's target score. Its alignment, until the last pass over the anchors.
    distances: torch.Tensor  # (B, 4, A): the predicted boxes, in cells.
    targets: torch.Tensor  # (labels, TARGET_COLUMNS)
    normaliser: torch.Tensor  # (): the sum of the weights, at least 1. NaN where the loss must not be trained on.


class Scratch(NamedTuple):
    log_totals: torch.Tensor  # (B, A): the logarithm of the softmax's denominator, averaged over the sides.
    picks: torch.Tensor  # (B, A) int64: how many labels picked the anchor, above the sum of their rows.
    closest: torch.Tensor  # (B, A) int64: the rank of overlap and row of the best label that contains the anchor.
    first_rows: torch.Tensor  # (B,) int32: each image's first label.
    peaks: torch.Tensor  # (labels, PEAK_COLUMNS) int64
    label_errors: torch.Tensor  # () int32


def allocate_kept(like: torch.Tensor, batch: int, anchors: int, labels: int) -> Kept:
    return Kept(
        like.new_empty((batch, anchors), dtype=torch.int32),
        like.new_empty((batch, anchors), dtype=torch.float32),
        like.new_empty((batch, 4, anchors), dtype=torch.float32),
        like.new_empty((labels, TARGET_COLUMNS.value), dtype=torch.float32),
        like.new_empty((), dtype=torch.float32),
    )


def allocate_scratch(kept: Kept, label_errors: torch.Tensor) -> Scratch:
    return Scratch(
        torch.empty_like(kept.weights),
        torch.empty_like(kept.weights, dtype=torch.int64),
        torch.empty_like(kept.weights, dtype=torch.int64),
        kept.assigned.new_empty(kept.assigned.shape[0]),
        kept.assigned.new_empty((kept.targets.shape[0], PEAK_COLUMNS.value), dtype=torch.int64),
        label_errors,
    )


@triton.jit
def locate_block(levels: Levels, BLOCK: tl.constexpr) -> Place:
    """This program's anchors, in a grid of batch × ⌈A / BLOCK⌉ programs."""
    anchors = anchor_count(levels)
    blocks = (anchors + BLOCK - 1) // BLOCK
    anchor = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    return locate_anchors(levels, tl.program_id(0) // blocks, anchor, anchor < anchors)


@triton.jit
def narrowed(place: Place, mask: tl.tensor) -> Place:
    return Place(place.image, place.level, place.cell, place.anchor, place.row, place.column, place.stride, mask)


@triton.jit
def slot_of(levels: Levels, place: Place) -> tl.tensor:
    """The offset in a (B, A) tensor."""
    return place.image * anchor_count(levels) + place.anchor


@triton.jit
def image_size(levels: Levels) -> tl.tuple:
    """Width and height in pixels."""
    width, height = revealed(levels.widths[0]).to(tl.float32), revealed(levels.heights[0]).to(tl.float32)
    return width * levels.strides[0], height * levels.strides[0]


@triton.jit
def distance_pointers(levels: Levels, kept: Kept, place: Place, side: tl.constexpr) -> tl.tensor:
    return kept.distances + (place.image * 4 + side) * anchor_count(levels) + place.anchor


@triton.jit
def load_distances(levels: Levels, kept: Kept, place: Place) -> tl.tuple:
    return (
        tl.load(distance_pointers(levels, kept, place, 0), place.mask, other=0),
        tl.load(distance_pointers(levels, kept, place, 1), place.mask, other=0),
        tl.load(distance_pointers(levels, kept, place, 2), place.mask, other=0),
        tl.load(distance_pointers(levels, kept, place, 3), place.mask, other=0),
    )


@triton.jit
def load_target(kept: Kept, row: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """A label's corners and class."""
    target = kept.targets + row.to(tl.int64) * TARGET_COLUMNS
    return load_box(target, mask), tl.load(target + CLASS, mask, other=0).to(tl.int32)
