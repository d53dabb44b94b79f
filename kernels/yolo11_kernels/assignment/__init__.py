"""The task-aligned assigner of every loss, with nothing of size labels × anchors.

    alignment = score^α · max(overlap, 0)^β   inside a label's box, and zero outside

A `Geometry` supplies the inside test and the overlap: CIoU for `UPRIGHT` boxes, ProbIoU for `ROTATED` ones.

A caller's first launch writes the predicted boxes and calls `enter_labels` and `clear_anchors`. `assign` then takes two
launches, or three with a second top-k, and the caller's next launch reads `work.assigned` and `target_score`.
Programs meet only in integer atomics, whose result does not depend on their order.
"""

from typing import NamedTuple

from yolo11_kernels.assignment import owners, picking
from yolo11_kernels.assignment.work import Geometry, Predictions, Rules, Work
from yolo11_kernels.choices import choose
from yolo11_kernels.launch import cdiv, gpu_of, next_power_of_2


class Blocks(NamedTuple):
    block: int  # Anchors that a program takes at once.
    warps: int


# A lone warp reduces without shared memory or barriers, and most boxes cover few cells.
_ROUNDS = (Blocks(128, 1), Blocks(64, 1), Blocks(128, 2), Blocks(256, 2), Blocks(256, 4), Blocks(512, 4))
_ANCHOR_BLOCKS = (Blocks(256, 4), Blocks(128, 4), Blocks(128, 2), Blocks(512, 8))
_RESIDENT_WARPS = 16  # On each multiprocessor, at the 128 registers that `pick` may take.


def anchor_blocks(work: Work) -> Blocks:
    """The config of the kernels that pass once over the anchors, and skip blocks in which none is assigned."""
    return choose("assignment.anchors", work.assigned.device.index, tuple(work.assigned.shape), _ANCHOR_BLOCKS)


def assign(geometry: Geometry, predictions: Predictions, work: Work, rules: Rules) -> None:
    (batch, anchors), labels = work.assigned.shape, work.targets.shape[0]
    if labels:
        key = (batch, anchors, next_power_of_2(labels), geometry.length.value, int(predictions.points is None))
        block, warps = choose("assignment.pick", work.assigned.device.index, key, _ROUNDS)
        groups, most_rounds = cdiv(labels, picking.GROUP.value), cdiv(anchors + int(rules.top_k), block)
        resident = gpu_of(work.assigned).multiprocessors * _RESIDENT_WARPS // warps
        # Enough programs to fill the card, to give each label one, and to take the largest box in two turns.
        members = max(resident // groups, picking.GROUP.value, cdiv(most_rounds, 2))
        members = min(members, cdiv(labels, groups) * most_rounds)
        picking.pick[(groups * members,)](geometry, predictions, work, rules, groups, BLOCK=block, num_warps=warps)
    block, warps = anchor_blocks(work)
    grid = (batch * cdiv(anchors, block),)
    owners.resolve[grid](geometry, predictions, work, rules, BLOCK=block, num_warps=warps)
    if rules.second_top_k:
        owners.trim[grid](predictions.levels, work, rules, BLOCK=block, num_warps=warps)
