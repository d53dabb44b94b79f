"""The task-aligned assigner alone, with the arguments and results of Ultralytics' `TaskAlignedAssigner.forward`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from yolo11_fast.ops import dispatch
from yolo11_fast.ops.checks import check_float, check_shape
from yolo11_fast.ops.compilable import compilable
from yolo11_fast.ops.fused_loss import rules_of, takes_kernel
from yolo11_fast.ops.levels import MAX_ANCHORS
from yolo11_fast.ops.loss_checks import check_kind, check_numbers, check_settings
from yolo11_fast.reference import task_aligned_assign as reference
from yolo11_fast.reference.detection_loss.arguments import AssignerSettings, Assignment
from yolo11_fast.reference.task_aligned_assign import YOLO11_ASSIGNER, Overlap
from yolo11_fast.versions import is_compiling

if dispatch.HAS_TRITON:
    from yolo11_kernels import task_aligned_assign as kernels


def task_aligned_assign(
    pd_scores: Tensor,
    pd_bboxes: Tensor,
    anc_points: Tensor,
    gt_labels: Tensor,
    gt_bboxes: Tensor,
    mask_gt: Tensor,
    settings: AssignerSettings = YOLO11_ASSIGNER,
    *,
    overlap: Overlap | None = None,
) -> Assignment:
    """Each anchor's target class, box and scores, whether it has a label, and that label's index. None has a gradient.

    pd_scores: (batch, anchors, classes), after the sigmoid; pd_bboxes: (batch, anchors, 4 or 5); anc_points:
    (anchors, 2); gt_labels and mask_gt: (batch, rows, 1); gt_bboxes: (batch, rows, 4 or 5). Four values are corners,
    and five are a rotated box's centre, size and angle. Nothing is read on the host: a bad label makes all scores NaN.

    `overlap` replaces CIoU or ProbIoU. It is called once, with the labelled and the predicted box of each anchor inside
    a label's box, and returns one number of zero or more for each. The call then waits for the device twice.
    """
    arguments = pd_scores, pd_bboxes, anc_points, gt_labels, gt_bboxes, mask_gt
    return checked_task_aligned_assign(*arguments, settings, overlap=overlap)[0]


def checked_task_aligned_assign(
    pd_scores: Tensor,
    pd_bboxes: Tensor,
    anc_points: Tensor,
    gt_labels: Tensor,
    gt_bboxes: Tensor,
    mask_gt: Tensor,
    settings: AssignerSettings = YOLO11_ASSIGNER,
    *,
    overlap: Overlap | None = None,
) -> tuple[Assignment, Tensor]:
    """`task_aligned_assign`, and the label errors as the losses give them."""
    arguments = pd_scores, pd_bboxes, anc_points, gt_labels, gt_bboxes, mask_gt
    _check_tensors(*arguments)
    check_kind("settings", settings, AssignerSettings)
    check_settings(settings)
    if overlap is not None and not callable(overlap):
        raise TypeError(f"overlap: expected a function of two tensors of boxes, got {type(overlap).__name__}")
    has_work = gt_bboxes.shape[1] > 0 and pd_scores.numel() > 0
    if not (has_work and takes_kernel("task_aligned_assign", (pd_scores, pd_bboxes))):
        return reference.checked_task_aligned_assign(*arguments, settings, overlap=overlap)
    tensors, rules = [tensor.detach() for tensor in arguments], rules_of(settings)
    *results, label_errors = _assign(tensors, rules) if overlap is None else _assign_by(overlap, tensors, rules)
    return Assignment(*results), label_errors


def _check_tensors(
    scores: Tensor, boxes: Tensor, points: Tensor, classes: Tensor, labelled: Tensor, mask: Tensor
) -> None:
    check_float("pd_scores", scores, "batch, anchors, classes")
    check_float("pd_bboxes", boxes, "batch, anchors, 4 or 5")
    check_float("gt_bboxes", labelled, "batch, rows, 4 or 5")
    (batch, anchors, _), values, rows = scores.shape, boxes.shape[2], labelled.shape[1]
    if values not in (4, 5):
        raise ValueError(f"pd_bboxes: expected 4 values for each box, or 5 for a rotated one, got {values}")
    if anchors > MAX_ANCHORS:
        raise ValueError(f"pd_scores: expected at most {MAX_ANCHORS} anchors for each image, got {anchors}")
    for name, tensor, shape in (
        ("pd_bboxes", boxes, (batch, anchors, values)),
        ("anc_points", points, (anchors, 2)),
        ("gt_labels", classes, (batch, rows, 1)),
        ("gt_bboxes", labelled, (batch, rows, values)),
        ("mask_gt", mask, (batch, rows, 1)),
    ):
        check_numbers(name, tensor, scores.device, or_booleans=name == "mask_gt")
        check_shape(name, tensor, shape)


def _empty_results(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    scores, boxes, labelled = tensors[0], tensors[1], tensors[4]
    return [
        scores.new_empty(scores.shape[:2], dtype=torch.int64),
        labelled.new_empty(boxes.shape),
        scores.new_empty(scores.shape, dtype=torch.promote_types(scores.dtype, boxes.dtype)),
        scores.new_empty(scores.shape[:2], dtype=torch.bool),
        scores.new_empty(scores.shape[:2], dtype=torch.int64),
        scores.new_empty((), dtype=torch.int32),
    ]


@compilable("task_aligned_assign", fake=_empty_results)
def _assign(tensors: list[Tensor], rules: list[float]) -> list[Tensor]:
    return _launch(tensors, rules)


@torch.no_grad()
def _assign_by(overlap: Overlap, tensors: list[Tensor], rules: list[float]) -> list[Tensor]:
    """A custom op can take no function, so `torch.compile` must leave this call as it is."""
    overlaps_of = partial(reference.overlaps_of_pairs, overlap, tensors[1], tensors[4])
    return (torch.compiler.disable(_launch) if is_compiling() else _launch)(tensors, rules, overlaps_of)


def _launch(tensors: list[Tensor], rules: list[float], overlaps_of: Overlap | None = None) -> list[Tensor]:
    scores, boxes, points, classes, labelled, mask = tensors
    *targets, label_errors = results = _empty_results(tensors)
    labels = classes.flatten(), labelled.flatten(0, 1), mask.flatten()
    kernels.task_aligned_assign(
        scores,
        boxes.contiguous(),
        points.contiguous(),
        labels,
        kernels.Rules(*rules),
        targets,
        label_errors,
        overlaps_of,
    )
    return results
