"""The anchors that a label must look at, and how labels and anchors are made ready for the assigner.

A label's candidates are the image's first `top_k` anchors, which win ties at zero alignment wherever they lie, and
then the cells within its box's bounds. Given points have no grid, so all of them are candidates.
"""

import triton
import triton.language as tl

from yolo11_kernels.assignment.work import (
    BAD_BOX,
    BAD_CLASS,
    CANDIDATES,
    CLASS,
    IMAGE,
    TALLIES,
    TARGET_COLUMNS,
    Geometry,
    Rules,
    Work,
    of_label,
)
from yolo11_kernels.levels import Levels, Place, anchor_count, locate_anchors, revealed, slot_of
from yolo11_kernels.ranks import LAST_INDEX


@triton.jit
def _cells_between(low: tl.tensor, high: tl.tensor, stride: tl.tensor, cells: tl.tensor) -> tl.tuple:
    """The first cell whose centre is strictly between the two, and how many such cells there are."""
    # The division only has to find the cell; an exact comparison then places the edge against its centre.
    first, end, limit = tl.floor(low / stride), tl.floor(high / stride), cells.to(tl.float32)
    first = tl.minimum(tl.maximum(tl.where((first + 0.5) * stride > low, first, first + 1), 0.0), limit)
    end = tl.minimum(tl.maximum(tl.where((end + 0.5) * stride < high, end + 1, end), first), limit)
    return first.to(tl.int32), (end - first).to(tl.int32)


@triton.jit
def _cover(levels: Levels, bounds: tl.tuple) -> tl.tuple:
    """The rectangle of cells within `bounds` on each level, and their number.

    Coarse levels come first: there a large box soon meets anchors that most later ones cannot beat.
    """
    rectangles = ()
    count = tl.zeros_like(bounds[0]).to(tl.int32)
    for level in tl.static_range(len(levels.strides) - 1, -1, -1):
        width = revealed(levels.widths[level])
        column, columns = _cells_between(bounds[0], bounds[2], levels.strides[level], width)
        row, rows = _cells_between(bounds[1], bounds[3], levels.strides[level], revealed(levels.heights[level]))
        corner = revealed(levels.first_anchors[level]) * levels.alignment + row * width + column
        rectangles += ((count, corner, tl.maximum(columns, 1), width),)  # type: ignore[assignment]
        count += rows * columns
    return rectangles, count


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
def locate_candidates(
    levels: Levels, points: tl.tensor, image: tl.tensor, bounds: tl.tuple, index: tl.tensor, top_k: tl.tensor
) -> Place:
    """The candidates at `index`. Each anchor is at one index only."""
    if points is None:
        rectangles, count = _cover(levels, bounds)
        anchor = tl.where(index < top_k, index, _covered_anchors(rectangles, index - top_k))
        mask = (index < top_k) | (index < top_k + count) & (anchor >= top_k)
    else:
        anchor, mask = index, index >= 0
    return locate_anchors(levels, image, anchor, mask & (anchor < anchor_count(levels)))


@triton.jit
def errors_of(category: tl.tensor, classes: tl.tensor, box_sum: tl.tensor) -> tl.tensor:
    errors = tl.where((category >= 0) & (category < classes), 0, BAD_CLASS)
    return errors | tl.where(tl.abs(box_sum) < float("inf"), 0, BAD_BOX)


@triton.jit
def enter_labels(
    geometry: Geometry,
    levels: Levels,
    points: tl.tensor,
    work: Work,
    rules: Rules,
    row: tl.tensor,
    label: tl.tuple,
    errors: tl.tensor,
    takes_part: tl.tensor,
) -> None:
    """Write a block of labels, each an image, a class and a box, and clear what atomics will change for them."""
    image, category, box = label
    mask, target = row < revealed(work.labels), work.targets + row.to(tl.int64) * TARGET_COLUMNS
    for index in tl.static_range(geometry.length):
        tl.store(target + index, box[index], mask)
    tl.store(target + CLASS, category, mask)
    tl.store(target + IMAGE, tl.where(errors == 0, image, -1.0 - errors), mask)
    if points is None:
        candidates = tl.cast(rules.top_k, tl.int32) + _cover(levels, geometry.bounds(box, rules))[1]
    else:
        candidates = anchor_count(levels)
    tl.store(of_label(work, work.tallies, CANDIDATES, row), tl.where(takes_part & (errors == 0), candidates, 0), mask)
    for line in tl.static_range(CANDIDATES + 1, TALLIES):
        tl.store(of_label(work, work.tallies, line, row), 0, mask)
    for position in range(tl.cast(rules.top_k + rules.second_top_k, tl.int32)):
        tl.store(of_label(work, work.rankings, position, row), 0, mask)


@triton.jit
def clear_anchors(levels: Levels, work: Work, place: Place) -> None:
    """Clear what atomics will change for these anchors. Over a whole grid, that includes the batch's tallies."""
    tl.store(work.picks + slot_of(levels, place), 0, place.mask)
    tl.store(work.closest + slot_of(levels, place), 0, place.mask)
    tl.store(work.first_rows + place.image + place.anchor, LAST_INDEX, place.anchor == 0)
    tl.store(work.label_errors, 0, tl.program_id(0) == 0)
