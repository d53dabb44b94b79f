"""The task-aligned assignment, with nothing of size labels × anchors.

    overlap = max(CIoU, 0),   alignment = score^α · overlap^β,   both zero outside a label's box

`pick` gives each label a program, which visits only the cells inside the box and keeps the best k. `resolve` gives
each anchor to the one label that picked it or, if several did, to the closest of all the labels that contain it.
`trim` is the second top-k. Programs meet only in integer atomics, whose result does not depend on their order.
"""

import triton
import triton.language as tl

from yolo11_kernels.detection_loss.overlap import ciou, distances_to
from yolo11_kernels.detection_loss.work import (
    CLASS,
    CUTOFF,
    IMAGE,
    PEAK_ALIGNMENT,
    PEAK_COLUMNS,
    PEAK_OVERLAP,
    TARGET_COLUMNS,
    Kept,
    Scratch,
    image_size,
    load_distances,
    load_target,
    locate_block,
    narrowed,
    slot_of,
)
from yolo11_kernels.levels import Levels, Maps, Place, anchor_count, load_one_channel, locate_anchors, revealed, scaled
from yolo11_kernels.ranks import ABOVE_ALL, LAST_INDEX, bits_of, index_of, rank_of
from yolo11_kernels.rounding import rounded_product

# The bits of `label_errors`.
BAD_IMAGE, BAD_CLASS, BAD_BOX = tl.constexpr(1), tl.constexpr(2), tl.constexpr(4)
_ONE_PICK = tl.constexpr(2**32)


@triton.jit
def _power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Zero for a NaN, which reaches the gradients by another way."""
    logarithm = tl.log(tl.where(base > 0, base, 1.0))
    return tl.where(base > 0, tl.exp(exponent * logarithm), tl.where(exponent == 0, 1.0, 0.0))


@triton.jit
def _overlap(levels: Levels, kept: Kept, place: Place, corners: tl.tuple) -> tl.tensor:
    overlap = ciou(scaled(load_distances(levels, kept, place), place.stride), distances_to(place, corners))
    return tl.where(place.mask & (overlap > 0), overlap, 0.0)


@triton.jit
def _alignment(logit: tl.tensor, overlap: tl.tensor, mask: tl.tensor, alpha: tl.tensor, beta: tl.tensor) -> tl.tensor:
    return tl.where(mask, _power(tl.sigmoid(logit), alpha) * _power(overlap, beta), 0.0)


@triton.jit
def _widened(low: tl.tensor, high: tl.tensor, min_side: tl.tensor) -> tl.tuple:
    """The rounding here decides whether an anchor on a box's edge is inside, so it follows Ultralytics'."""
    centre, half = (low + high) * 0.5, tl.maximum(high - low, min_side) * 0.5
    return tl.where(min_side > 0, centre - half, low), tl.where(min_side > 0, centre + half, high)


@triton.jit
def _cells_between(low: tl.tensor, high: tl.tensor, stride: tl.tensor, cells: tl.tensor) -> tl.tuple:
    """The first cell whose centre is strictly between the two, and how many such cells there are."""
    # The division only has to find the cell; an exact comparison then places the edge against its centre.
    first, end, limit = tl.floor(low / stride), tl.floor(high / stride), cells.to(tl.float32)
    first = tl.minimum(tl.maximum(tl.where((first + 0.5) * stride > low, first, first + 1), 0.0), limit)
    end = tl.minimum(tl.maximum(tl.where((end + 0.5) * stride < high, end + 1, end), first), limit)
    return first.to(tl.int32), (end - first).to(tl.int32)


@triton.jit
def _cover(levels: Levels, corners: tl.tuple, min_side: tl.tensor) -> tl.tuple:
    """The box that anchors must lie in, the rectangle of such cells on each level, and their number.

    Coarse levels come first: there a large box soon meets anchors that most later ones cannot beat.
    """
    left, right = _widened(corners[0], corners[2], min_side)
    top, bottom = _widened(corners[1], corners[3], min_side)
    rectangles = ()
    count = tl.full((), 0, tl.int32)
    for level in tl.static_range(len(levels.strides) - 1, -1, -1):
        width = revealed(levels.widths[level])
        column, columns = _cells_between(left, right, levels.strides[level], width)
        row, rows = _cells_between(top, bottom, levels.strides[level], revealed(levels.heights[level]))
        corner = revealed(levels.first_anchors[level]) * levels.alignment + row * width + column
        rectangles += ((count, corner, tl.maximum(columns, 1), width),)  # type: ignore[assignment]
        count += rows * columns
    return (left, top, right, bottom), rectangles, count


@triton.jit
def _covered_anchors(rectangles: tl.tuple, index: tl.tensor) -> tl.tensor:
    """The anchors that stand at `index` when the rectangles' cells are counted one after another."""
    start, corner, columns, width = rectangles[0]
    for later in tl.static_range(1, len(rectangles)):
        reached = index >= rectangles[later][0]
        start, corner = tl.where(reached, rectangles[later][0], start), tl.where(reached, rectangles[later][1], corner)
        columns = tl.where(reached, rectangles[later][2], columns)
        width = tl.where(reached, rectangles[later][3], width)
    row = (index - start) // columns
    return corner + row * (width - columns) + index - start


@triton.jit
def _first_ranks(top_k: tl.tensor, SLOTS: tl.constexpr) -> tl.tensor:
    """The best k before any cell is seen: all alignments are zero, and ties go to the first anchors."""
    slot = tl.arange(0, SLOTS)
    return tl.where(slot < top_k, rank_of(tl.zeros((SLOTS,), tl.float32), slot), ABOVE_ALL)


@triton.jit
def _merged(best: tl.tensor, alignment: tl.tensor, anchor: tl.tensor) -> tl.tensor:
    """The best k of `best` and these anchors. It takes one round for each anchor that gets in."""
    ranks = tl.where(alignment > 0, rank_of(alignment, anchor), 0)
    entrant, weakest = tl.max(ranks, 0), tl.min(best, 0)
    while entrant > weakest:
        own_slot = best == (entrant & LAST_INDEX)  # One of the first anchors may be in already, at zero.
        best = tl.where(own_slot | (best == weakest) & (tl.max(own_slot.to(tl.int32), 0) == 0), entrant, best)
        ranks = tl.where(ranks == entrant, 0, ranks)
        entrant, weakest = tl.max(ranks, 0), tl.min(best, 0)
    return best


@triton.jit
def _locate_ranks(levels: Levels, image: tl.tensor, ranks: tl.tensor) -> Place:
    anchor = index_of(ranks)
    return locate_anchors(levels, image, anchor, (ranks != ABOVE_ALL) & (anchor < anchor_count(levels)))


@triton.jit
def _read_box(levels: Levels, box: tl.tensor, coordinate_stride: tl.tensor) -> tl.tuple:
    width, height = image_size(levels)
    x = rounded_product(tl.load(box).to(tl.float32), width)
    y = rounded_product(tl.load(box + coordinate_stride).to(tl.float32), height)
    half_width = tl.load(box + 2 * coordinate_stride).to(tl.float32) * width * 0.5
    half_height = tl.load(box + 3 * coordinate_stride).to(tl.float32) * height * 0.5
    return x - half_width, y - half_height, x + half_width, y + half_height


@triton.jit(
    do_not_specialize=["image_stride", "class_stride", "box_stride", "coordinate_stride", "batch", "classes", "top_k"],
    do_not_specialize_on_alignment=["label_images", "label_classes", "label_boxes"],
)
def pick(
    levels: Levels,
    class_logits: Maps,
    kept: Kept,
    scratch: Scratch,
    label_images: tl.tensor,
    label_classes: tl.tensor,
    label_boxes: tl.tensor,
    image_stride: tl.tensor,
    class_stride: tl.tensor,
    box_stride: tl.tensor,
    coordinate_stride: tl.tensor,
    batch: tl.tensor,
    classes: tl.tensor,
    top_k: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    min_side: tl.tensor,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    long_row = row.to(tl.int64)
    given_image = tl.load(label_images + long_row * image_stride).to(tl.float32)
    given_class = tl.load(label_classes + long_row * class_stride).to(tl.float32)
    corners = _read_box(levels, label_boxes + long_row * box_stride, coordinate_stride.to(tl.int64))
    corner_sum = corners[0] + corners[1] + corners[2] + corners[3]
    errors = tl.where((given_image >= 0) & (given_image < batch) & (given_image == tl.floor(given_image)), 0, BAD_IMAGE)
    errors |= tl.where((given_class >= 0) & (given_class < classes), 0, BAD_CLASS)
    errors |= tl.where(tl.abs(corner_sum) < float("inf"), 0, BAD_BOX)
    takes_part = (errors == 0) & (corner_sum > 0)

    target = kept.targets + long_row * TARGET_COLUMNS
    for corner in tl.static_range(4):
        tl.store(target + corner, corners[corner])
    tl.store(target + CLASS, given_class)
    tl.store(target + IMAGE, tl.where(takes_part, given_image, -1.0))
    for column in tl.static_range(PEAK_COLUMNS):
        tl.store(scratch.peaks + long_row * PEAK_COLUMNS + column, 0)
    if errors == 0:
        tl.atomic_min(scratch.first_rows + given_image.to(tl.int32), row, sem="relaxed")
    elif given_image != -1:
        tl.atomic_or(scratch.label_errors, errors, sem="relaxed")

    if takes_part:
        image, category = given_image.to(tl.int32), given_class.to(tl.int32)
        reach, rectangles, count = _cover(levels, corners, min_side)
        best = _first_ranks(top_k, SLOTS)
        for first in range(0, count, BLOCK):
            index = first + tl.arange(0, BLOCK)
            place = locate_anchors(levels, image, _covered_anchors(rectangles, index), index < count)
            logit = load_one_channel(class_logits, place, category)
            overlap = _overlap(levels, kept, place, corners)
            tl.atomic_max(scratch.closest + slot_of(levels, place), rank_of(overlap, row), overlap > 0, sem="relaxed")
            best = _merged(best, _alignment(logit, overlap, place.mask, alpha, beta), place.anchor)
        chosen = _locate_ranks(levels, image, best)
        margins = distances_to(chosen, reach)
        inside = chosen.mask & (margins[0] > 0) & (margins[1] > 0) & (margins[2] > 0) & (margins[3] > 0)
        tl.atomic_add(scratch.picks + slot_of(levels, chosen), long_row + _ONE_PICK, inside, sem="relaxed")


@triton.jit
def resolve(
    levels: Levels,
    class_logits: Maps,
    kept: Kept,
    scratch: Scratch,
    alpha: tl.tensor,
    beta: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    place = locate_block(levels, BLOCK)
    slot = slot_of(levels, place)
    picks = tl.load(scratch.picks + slot, place.mask, other=0)
    contested = picks >= 2 * _ONE_PICK
    closest = tl.load(scratch.closest + slot, contested, other=0)
    row = tl.where(contested, index_of(closest), (picks & LAST_INDEX).to(tl.int32))
    # Where all overlaps are zero, the tie goes to the image's first label, which need not contain the anchor.
    tied = contested & (closest == 0)
    row = tl.where(tied, tl.load(scratch.first_rows + place.image), row)
    tl.store(kept.assigned + slot, tl.where(picks > 0, row, -1), place.mask)

    owned = narrowed(place, (picks > 0) & ~tied)
    corners, category = load_target(kept, row, owned.mask)
    overlap = _overlap(levels, kept, owned, corners)
    alignment = _alignment(load_one_channel(class_logits, owned, category), overlap, owned.mask, alpha, beta)
    tl.store(kept.weights + slot, alignment, place.mask)
    peaks = scratch.peaks + row.to(tl.int64) * PEAK_COLUMNS
    tl.atomic_max(peaks + PEAK_ALIGNMENT, bits_of(alignment), owned.mask, sem="relaxed")
    tl.atomic_max(peaks + PEAK_OVERLAP, bits_of(overlap), owned.mask, sem="relaxed")


@triton.jit(do_not_specialize=["top_k"])
def trim(
    levels: Levels,
    kept: Kept,
    scratch: Scratch,
    top_k: tl.tensor,
    min_side: tl.tensor,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Set the rank that a label's anchors need to stay its own, and the peak overlap of those that do."""
    row = tl.program_id(0)
    image = tl.load(kept.targets + row.to(tl.int64) * TARGET_COLUMNS + IMAGE).to(tl.int32)
    peaks = scratch.peaks + row.to(tl.int64) * PEAK_COLUMNS
    best = _first_ranks(top_k, SLOTS)
    if image >= 0:
        corners = load_target(kept, row, image >= 0)[0]
        _, rectangles, count = _cover(levels, corners, min_side)
        for first in range(0, count, BLOCK):
            index = first + tl.arange(0, BLOCK)
            anchor = _covered_anchors(rectangles, index)
            slot = image.to(tl.int64) * anchor_count(levels) + anchor
            owned = tl.load(kept.assigned + slot, index < count, other=-1) == row
            best = _merged(best, tl.where(owned, tl.load(kept.weights + slot, index < count, other=0), 0.0), anchor)
        chosen = _locate_ranks(levels, image, best)
        chosen = narrowed(chosen, tl.load(kept.assigned + slot_of(levels, chosen), chosen.mask, other=-1) == row)
        tl.store(peaks + PEAK_OVERLAP, bits_of(tl.max(_overlap(levels, kept, chosen, corners), 0)))
    tl.store(peaks + CUTOFF, tl.min(best, 0))
