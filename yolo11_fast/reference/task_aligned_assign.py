"""The twin of `ops.task_aligned_assign`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from yolo11_fast.reference.detection_loss.arguments import AssignerSettings, Assignment, LabelError
from yolo11_fast.reference.detection_loss.assignment import Targets, assign

YOLO11_ASSIGNER = AssignerSettings()
Overlap = Callable[[Tensor, Tensor], Tensor]


class BadOverlapError(ValueError):
    """An overlap of the caller's own gave something that cannot be ranked."""


def overlaps_of_pairs(overlap: Overlap, pd_bboxes: Tensor, gt_bboxes: Tensor, rows: Tensor, anchors: Tensor) -> Tensor:
    """Call `overlap` on the boxes of these pairs. `rows` count through all images."""
    values = overlap(gt_bboxes.flatten(0, 1)[rows], pd_bboxes[rows // gt_bboxes.shape[1], anchors])
    if not isinstance(values, Tensor) or values.shape != rows.shape:
        got = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise BadOverlapError(f"overlap: expected it to return shape ({len(rows)},), got {got}")
    if not ((values >= 0) & (values < torch.inf)).all():
        raise BadOverlapError("overlap: expected it to return finite numbers, zero or more")
    return values.float().contiguous()


@torch.no_grad()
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
    (batch, _, classes), rows = pd_scores.shape, gt_bboxes.shape[1]
    if not (rows and pd_scores.numel()):
        nothing = pd_scores.new_zeros(pd_scores.shape[:2])
        results = nothing + classes, torch.zeros_like(pd_bboxes), torch.zeros_like(pd_scores), nothing.bool(), nothing
        return Assignment(*results), nothing.new_zeros((), dtype=torch.int32)
    dtype = torch.promote_types(pd_scores.dtype, pd_bboxes.dtype)
    wide = torch.promote_types(dtype, torch.float32)
    given_classes, boxes, valid = gt_labels.flatten(), gt_bboxes.flatten(0, 1).to(wide), mask_gt.flatten() != 0
    bad_class, bad_box = valid & ~((given_classes >= 0) & (given_classes < classes)), valid & ~boxes.sum(1).isfinite()
    errors = (bad_class.any() * LabelError.CLASS.value + bad_box.any() * LabelError.BOX.value).int()
    real, images = ~(bad_class | bad_box), torch.arange(batch * rows, device=boxes.device) // rows
    targets = Targets(images, given_classes.where(valid & real, 0).long(), boxes, real, valid & real)
    predictions = pd_bboxes.mT.to(wide), pd_scores.mT.to(wide), anc_points.T.to(wide)
    overlaps_of = overlap and partial(overlaps_of_pairs, overlap, pd_bboxes, gt_bboxes)
    assigned, weights = assign(*predictions, targets, settings, overlaps_of)

    first_rows = images[::rows, None] * rows
    owner = assigned.where(assigned >= 0, first_rows)
    scores = torch.zeros_like(pd_scores, dtype=wide, memory_format=torch.contiguous_format)
    scores = scores.scatter_(2, targets.classes[owner][..., None], weights[..., None]).where(errors == 0, torch.nan)
    target_classes, target_boxes = given_classes[owner].long().clamp(min=0), gt_bboxes.flatten(0, 1)[owner]
    return Assignment(target_classes, target_boxes, scores.to(dtype), assigned >= 0, owner - first_rows), errors
