"""The box, class and DFL terms with their assigner, for upright and for rotated boxes, which add an angle term.

Five launches forward (six with a second top-k) and one backward. The losses of masks and keypoints put their own
between `sum_terms` and `finish`.

box logits: (B, 4·reg_max, H, W) for each level; class logits: (B, nc, H, W); angles: (B, 1, H, W); labels: a flat list,
in any order. The forward reads every logit once. The backward reads the class logits again and writes every gradient
once. The rest grows with the anchors and with the cells that boxes cover.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from yolo11_kernels.assignment import anchor_blocks, assign
from yolo11_kernels.assignment.rotated import ROTATED
from yolo11_kernels.assignment.upright import UPRIGHT
from yolo11_kernels.assignment.work import TARGET_COLUMNS, Geometry, Predictions, Rules, allocate_work
from yolo11_kernels.detection_loss import gradients, survey, terms
from yolo11_kernels.detection_loss.head import Head, Kept, Settings
from yolo11_kernels.launch import cdiv
from yolo11_kernels.levels import (
    Levels,
    Tiling,
    choose_tiling,
    describe_levels,
    describe_maps,
    disguised,
    runs_along_cells,
    shapes_of,
)

__all__ = ["Kept", "Rules", "Settings"]


class Branch(NamedTuple):
    """One branch of a head, level by level."""

    boxes: Sequence[Tensor]
    classes: Sequence[Tensor]
    angles: Sequence[Tensor]  # Empty for upright boxes.
    strides: tuple[float, ...]
    class_weights: Tensor | None
    pos_weight: Tensor | None


class Task(NamedTuple):
    """What masks or keypoints add to a branch. Their modules have `allocate_kept`, `sum_terms` and `backward`."""

    logits: Sequence[Tensor]  # The head's third output, level by level.
    strides: tuple[float, ...]
    prototypes: Tensor | None
    labels: Sequence[Tensor]
    options: Sequence[float]


class Sums(NamedTuple):
    """What `sum_terms` leaves for the launches after it."""

    levels: Levels
    settings: Settings
    kept: Kept
    label_errors: Tensor
    backgrounds: Tensor
    positives: Tensor  # (terms.SUMS, programs), where a program has `block` anchors.
    block: int


class Upstream(NamedTuple):
    """What every backward launch starts from. The last two have an entry for each of all the terms."""

    settings: Settings
    kept: Kept
    term_gradients: Tensor
    gains: tuple[float, ...]


def allocate_kept(like: Tensor, anchors: int, labels: int, rotated: bool) -> Kept:
    batch = like.shape[0]
    return Kept(
        like.new_empty((batch, anchors), dtype=torch.int32),
        like.new_empty((batch, anchors), dtype=torch.float32),
        like.new_empty((batch, 6 if rotated else 4, anchors), dtype=torch.float32),
        like.new_empty((labels, TARGET_COLUMNS.value), dtype=torch.float32),
        like.new_empty(2, dtype=torch.float32),
    )


def _describe(name: str, branch: Branch) -> tuple[Geometry, Head, Tiling]:
    boxes, classes = describe_maps(branch.boxes), describe_maps(branch.classes)
    geometry, angles = (ROTATED, describe_maps(branch.angles)) if branch.angles else (UPRIGHT, None)
    tiling = choose_tiling(name, boxes, classes)
    levels = describe_levels(shapes_of(branch.boxes), branch.strides, tiling.constants["TILE"], runs_along_cells(boxes))
    return geometry, Head(levels, boxes, classes, angles, branch.class_weights, branch.pos_weight), tiling


def sum_terms(
    branch: Branch,
    guide: tuple[Sequence[Tensor], Sequence[Tensor]] | None,
    labels: Sequence[Tensor],
    rules: Rules,
    settings: Settings,
    kept: Kept,
    label_errors: Tensor,
) -> Sums:
    """Assign the labels, fill `label_errors` and all of `kept` but its normalisers, and sum the terms in parts.

    `labels` are image indices, classes and normalised boxes. `guide` is the box and class logits of another branch, if
    its predictions decide the assignment. The batch is not empty.
    """
    geometry, head, (tiles, constants) = _describe("detection_loss.survey", branch)
    batch, anchors = kept.assigned.shape
    work = allocate_work(kept.assigned, kept.targets, label_errors, rules)
    log_totals, backgrounds = torch.empty_like(kept.weights), kept.weights.new_empty(batch * tiles)
    if guide is None:
        predictions, guide_logits = Predictions(head.levels, None, head.classes, kept.boxes), None
    else:
        predictions = Predictions(head.levels, None, describe_maps(guide[1]), torch.empty_like(kept.boxes))
        guide_logits = describe_maps(guide[0])
    survey.survey[(batch * tiles,)](
        *(geometry, head, guide_logits, work, rules, settings),
        *(*labels, disguised([stride for column in labels for stride in column.stride()]), batch),
        *(kept.boxes, predictions.boxes if guide else None, log_totals, backgrounds),
        **constants,
    )
    assign(geometry, predictions, work, rules)
    block, warps = anchor_blocks(work)
    positives = kept.weights.new_empty((terms.SUMS.value, batch * cdiv(anchors, block)))
    terms.sum_positives[(positives.shape[1],)](
        *(geometry, head, work, kept, rules, settings, log_totals, positives),
        REG_MAX=constants["REG_MAX"],
        BLOCK=block,
        num_warps=warps,
    )
    return Sums(head.levels, settings, kept, label_errors, backgrounds, positives, block)


def finish(sums: Sums, task_sums: Tensor | None, gains: Sequence[float], results: Tensor) -> None:
    """Fill `results` with one term for each gain. `task_sums` is (terms, parts), for those that follow the box term."""
    task_terms, task_blocks = (0, 0) if task_sums is None else task_sums.shape
    terms.finish[(len(gains),)](
        *(sums.backgrounds, sums.positives, sums.positives if task_sums is None else task_sums),
        *(sums.label_errors, results, sums.kept.normalisers, tuple(gains)),
        *(sums.backgrounds.shape[0], sums.positives.shape[1], task_terms, task_blocks),
        BLOCK=8192,  # One pass of loads, all in flight together, up to a batch of 16 at 1280 px.
        num_warps=16,
    )


def backward(branch: Branch, results: Branch, upstream: Upstream) -> None:
    """Fill the gradients in `results`."""
    settings, kept, term_gradients, gains = upstream
    geometry, head, (tiles, constants) = _describe("detection_loss.gradients", branch)
    task_terms = len(gains) - (4 if branch.angles else 3)
    gradients.write_gradients[(kept.assigned.shape[0] * tiles,)](
        *(geometry, head, kept, settings, describe_maps(results.boxes), describe_maps(results.classes)),
        describe_maps(results.angles) if branch.angles else None,
        *(term_gradients, term_gradients.stride(0), task_terms, (gains[0], *gains[1 + task_terms :])),
        **constants,
    )
