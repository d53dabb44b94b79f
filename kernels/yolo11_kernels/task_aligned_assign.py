"""The task-aligned assigner between decoded predictions and dense targets, as a loss of one's own calls it.

scores: (B, A, nc); boxes: (B, A, 4 or 5); points: (A, 2); labels: M rows for each image, with a mask.

`prepare` turns these into what the assigner takes, and `write_targets` spreads its result. Of the scores, only each
label's class inside its box is read, so nearly all the bytes are those of the (B, A, nc) target scores, written once.
"""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from yolo11_kernels.assignment import Blocks, anchor_blocks, assign
from yolo11_kernels.assignment.candidates import clear_anchors, enter_labels, errors_of
from yolo11_kernels.assignment.owners import target_score
from yolo11_kernels.assignment.pairs import find_pairs
from yolo11_kernels.assignment.rotated import ROTATED, with_axis
from yolo11_kernels.assignment.upright import UPRIGHT
from yolo11_kernels.assignment.work import (
    TARGET_COLUMNS,
    Geometry,
    Predictions,
    Rules,
    Work,
    allocate_work,
    anchor_points,
    store_boxes,
)
from yolo11_kernels.choices import choose
from yolo11_kernels.launch import cdiv, next_power_of_2, on_device_of
from yolo11_kernels.levels import (
    Levels,
    describe_levels,
    describe_maps,
    disguised,
    load_values,
    locate_block,
    revealed,
    slot_of,
)

__all__ = ["Rules", "task_aligned_assign"]

_WRITERS = (Blocks(64, 2), Blocks(128, 4), Blocks(64, 4), Blocks(256, 4))


@triton.jit
def _as_box(given: tl.tuple) -> tl.tuple:
    if len(given) == 5:  # noqa: SIM108
        box = with_axis(given)
    else:
        box = given
    return box


@triton.jit(
    do_not_specialize=["rows_per_image", "classes"],
    do_not_specialize_on_alignment=["label_classes", "label_boxes", "label_mask"],
)
def prepare(
    geometry: Geometry,
    predictions: Predictions,
    work: Work,
    rules: Rules,
    given_boxes: tl.tensor,
    label_classes: tl.tensor,
    label_boxes: tl.tensor,
    label_mask: tl.tensor,
    label_strides: tl.tuple,
    rows_per_image: tl.tensor,
    classes: tl.tensor,
    GIVEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    levels = predictions.levels
    for first in range(tl.program_id(0) * BLOCK, revealed(work.labels), tl.num_programs(0) * BLOCK):
        row = (first + tl.arange(0, BLOCK)).to(tl.int64)
        exists = row < revealed(work.labels)
        category = tl.load(label_classes + row * revealed(label_strides[0]), exists, other=0).to(tl.float32)
        step = revealed(label_strides[2]).to(tl.int64)
        given = load_values(label_boxes + row * revealed(label_strides[1]), step, exists, GIVEN)
        takes_part = tl.load(label_mask + row * revealed(label_strides[3]), exists, other=0).to(tl.float32) != 0
        box_sum = given[0] + given[1] + given[2] + given[3] + given[GIVEN - 1]
        errors = tl.where(takes_part, errors_of(category, classes, box_sum), 0)
        label = (row.to(tl.int32) // rows_per_image).to(tl.float32), category, _as_box(given)
        enter_labels(geometry, levels, predictions.points, work, rules, row, label, errors, takes_part)

    place = locate_block(levels, BLOCK)
    box = _as_box(load_values(given_boxes + slot_of(levels, place) * GIVEN, 1, place.mask, GIVEN))
    x, y = anchor_points(predictions.points, place)
    store_boxes(levels, predictions.boxes, place, geometry.seen_from(box, x, y))
    clear_anchors(levels, work, place)


@triton.jit(do_not_specialize=["rows_per_image"], do_not_specialize_on_alignment=["label_classes", "label_boxes"])
def write_targets(
    levels: Levels,
    work: Work,
    rules: Rules,
    label_classes: tl.tensor,
    label_boxes: tl.tensor,
    label_strides: tl.tuple,
    rows_per_image: tl.tensor,
    results: tl.tuple,
    GIVEN: tl.constexpr,
    CLASSES: tl.constexpr,
    CLASS_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """An anchor without a label gets the class and the box of its image's first row, and no score."""
    target_classes, target_boxes, target_scores, foreground, target_rows = results
    place = locate_block(levels, BLOCK)
    slot = slot_of(levels, place)
    assigned, first_row = tl.load(work.assigned + slot, place.mask, other=-1), place.image * rows_per_image
    row = tl.where(assigned >= 0, assigned, first_row)
    category = tl.maximum(tl.load(label_classes + row * revealed(label_strides[0])).to(tl.int64), 0)
    tl.store(target_classes + slot, category, place.mask)
    tl.store(foreground + slot, assigned >= 0, place.mask)
    tl.store(target_rows + slot, row - first_row, place.mask)

    value = tl.arange(0, 4 if GIVEN == 4 else 8)[None, :]
    offsets = row[:, None] * revealed(label_strides[1]) + value * revealed(label_strides[2]).to(tl.int64)
    wanted = place.mask[:, None] & (value < GIVEN)
    tl.store(target_boxes + slot[:, None] * GIVEN + value, tl.load(label_boxes + offsets, wanted, other=0), wanted)

    nothing = tl.where(tl.load(work.label_errors) == 0, 0.0, float("nan"))
    score = target_score(work, rules, slot, assigned) + nothing
    for first in range(0, CLASSES, CLASS_BLOCK):
        classes = first + tl.arange(0, CLASS_BLOCK)[None, :]
        scores = tl.where(classes == category.to(tl.int32)[:, None], score[:, None], nothing)
        tl.store(target_scores + slot[:, None] * CLASSES + classes, scores, place.mask[:, None] & (classes < CLASSES))


def task_aligned_assign(
    scores: Tensor,
    boxes: Tensor,
    points: Tensor,
    labels: Sequence[Tensor],
    rules: Rules,
    results: Sequence[Tensor],
    label_errors: Tensor,
    overlaps_of: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> None:
    """Fill the five contiguous `results`. `boxes` and `points` are contiguous, and nothing is empty.

    `labels` are the classes, the boxes and the mask of B·M rows. `overlaps_of` replaces the geometry's overlap: it
    gets the row and the anchor of each pair of a label and an anchor inside it, and returns contiguous fp32.
    """
    (batch, anchors, classes), given, rows = scores.shape, boxes.shape[2], labels[0].shape[0]
    geometry, levels = ROTATED if given == 5 else UPRIGHT, describe_levels(((1, anchors),), (1.0,))
    assigned = scores.new_empty((batch, anchors), dtype=torch.int32)
    targets = scores.new_empty((rows, TARGET_COLUMNS.value), dtype=torch.float32)
    work = allocate_work(assigned, targets, label_errors, rules)
    relative_boxes = targets.new_empty((batch, geometry.length.value, anchors))
    predictions = Predictions(levels, points, describe_maps([scores.transpose(1, 2)[:, :, None]]), relative_boxes)
    strides = disguised([stride for column in labels for stride in column.stride()])
    with on_device_of(scores):
        block, warps = anchor_blocks(work)
        prepare[(batch * cdiv(anchors, block),)](
            *(geometry, predictions, work, rules, boxes, *labels, strides, rows // batch, classes),
            GIVEN=given,
            BLOCK=block,
            num_warps=warps,
        )
        if overlaps_of is not None:
            starts, pair_rows, pair_anchors = find_pairs(geometry, predictions, work, rules)
            overlaps = overlaps_of(pair_rows, pair_anchors)
            if len(overlaps):  # Otherwise no overlap is ever asked for.
                predictions = predictions._replace(
                    pair_starts=starts, pair_anchors=pair_anchors, pair_overlaps=overlaps
                )
        assign(geometry, predictions, work, rules)
        block, warps = choose("task_aligned_assign.write", scores.device.index, (batch, anchors, classes), _WRITERS)
        write_targets[(batch * cdiv(anchors, block),)](
            *(levels, work, rules, *labels[:2], strides, rows // batch, tuple(results)),
            GIVEN=given,
            CLASSES=classes,
            CLASS_BLOCK=min(16, next_power_of_2(classes)),
            BLOCK=block,
            num_warps=warps,
        )
