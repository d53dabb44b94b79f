"""The loss's terms: `sum_positives` adds what the assigned anchors owe, and `finish` adds up the programs' sums."""

import triton
import triton.language as tl

from yolo11_kernels.assignment.owners import target_score
from yolo11_kernels.assignment.rotated import probiou
from yolo11_kernels.assignment.upright import ciou
from yolo11_kernels.assignment.work import Geometry, Rules, Work, load_boxes
from yolo11_kernels.cross_entropy import softplus
from yolo11_kernels.detection_loss.head import (
    Head,
    Kept,
    Settings,
    angle_error,
    nearest_bins,
    share_of_image,
    target_of,
)
from yolo11_kernels.levels import any_of, load_one_channel, locate_block, narrowed, of_level, slot_of

# The rows of `sums`, which has a column for each program of `sum_positives`.
BOX_SUM, CLASS_SUM, DFL_SUM, ANGLE_SUM, WEIGHT_SUM, ASSIGNED_COUNT, SUMS = map(tl.constexpr, range(7))


@triton.jit
def sum_positives(
    geometry: Geometry,
    head: Head,
    work: Work,
    kept: Kept,
    rules: Rules,
    settings: Settings,
    log_totals: tl.tensor,
    sums: tl.tensor,
    REG_MAX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the target scores, and sum the terms of the anchors that have one."""
    place = locate_block(head.levels, BLOCK)
    slot = slot_of(head.levels, place)
    row = tl.load(work.assigned + slot, place.mask, other=-1)
    log_total = tl.load(log_totals + slot, place.mask, other=0)
    weight = tl.zeros((BLOCK,), tl.float32)
    box_loss, class_loss, spread, angle_loss = weight, weight, weight, weight
    if any_of(row >= 0):
        weight = target_score(work, rules, slot, row)
        positive = narrowed(place, weight > 0)
        target, distances, category = target_of(geometry, kept, settings, positive, row)
        box = load_boxes(head.levels, kept.boxes, positive, geometry.length)
        if geometry.length == 4:
            box_loss = 1 - ciou(box, target)
        else:
            box_loss, angle_loss = (
                1 - probiou(box, target, settings.variance_floor),
                angle_error(box, target, settings)[0],
            )

        class_loss = -load_one_channel(head.classes, positive, category)
        if head.pos_weight is not None:
            pos_weight = tl.load(head.pos_weight + category, positive.mask, other=0).to(tl.float32)
            class_loss += (pos_weight - 1) * softplus(class_loss)
        if head.class_weights is not None:
            class_loss *= tl.load(head.class_weights + category, positive.mask, other=0).to(tl.float32)

        if REG_MAX > 1:
            spread = log_total
        for side in tl.static_range(4):
            if REG_MAX == 1:
                gap = load_one_channel(head.boxes, positive, side) - distances[side]
                spread += 0.25 * tl.abs(gap) * share_of_image(settings, place, side)
            else:
                below, upper_share = nearest_bins(distances[side], REG_MAX)
                lower = load_one_channel(head.boxes, positive, side * REG_MAX + below)
                upper = load_one_channel(head.boxes, positive, side * REG_MAX + below + 1)
                spread -= 0.25 * (lower * (1 - upper_share) + upper * upper_share)
    tl.store(kept.weights + slot, weight, place.mask)

    line = tl.arange(0, 8)
    # A box that is not finite makes the normalisers NaN, and so every gradient, whether it was assigned or not.
    totals = tl.where(line == WEIGHT_SUM, tl.sum(weight + 0 * log_total, 0), 0.0)
    if any_of(row >= 0):
        totals = tl.where(line == ASSIGNED_COUNT, tl.sum((row >= 0).to(tl.float32), 0), totals)
        losses = box_loss, class_loss, spread, angle_loss
        for term in tl.static_range(3 if geometry.length == 4 else 4):
            totals = tl.where(line == term, tl.sum(tl.where(weight > 0, weight * losses[term], 0.0), 0), totals)
    tl.store(sums + line * tl.num_programs(0) + tl.program_id(0), totals, line < SUMS)


@triton.jit
def _total(values: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, count, BLOCK):
        index = first + tl.arange(0, BLOCK)
        total += tl.load(values + index, index < count, other=0)
    return tl.sum(total, 0)


@triton.jit(do_not_specialize=["tiles", "blocks", "task_terms", "task_blocks"])
def finish(
    background_sums: tl.tensor,
    sums: tl.tensor,
    task_sums: tl.tensor,
    label_errors: tl.tensor,
    terms: tl.tensor,
    normalisers: tl.tensor,
    gains: tl.tuple,
    tiles: tl.tensor,
    blocks: tl.tensor,
    task_terms: tl.tensor,
    task_blocks: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A program for each term. Those of masks or keypoints follow the box term, and are means over assigned anchors."""
    term = tl.program_id(0)
    weights = _total(sums + WEIGHT_SUM * blocks, blocks, BLOCK)
    poison = tl.where(tl.load(label_errors) == 0, 0 * weights, float("nan"))
    if (term > 0) & (term <= task_terms):
        normaliser = tl.maximum(_total(sums + ASSIGNED_COUNT * blocks, blocks, BLOCK), 1.0) + poison
        total = _total(task_sums + (term - 1) * task_blocks, task_blocks, BLOCK)
        tl.store(normalisers + 1, normaliser, term == 1)
    else:
        line = tl.maximum(term - task_terms, 0)
        normaliser = tl.maximum(weights, 1.0) + poison
        total = _total(sums + line * blocks, blocks, BLOCK)
        if line == CLASS_SUM:
            total += _total(background_sums, tiles, BLOCK)
        tl.store(normalisers, normaliser, term == 0)
    tl.store(terms + term, total / normaliser * of_level(gains, term))
