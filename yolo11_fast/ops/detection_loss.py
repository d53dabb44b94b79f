"""The detection loss with its task-aligned assigner, from raw logits and a flat list of labels."""

from collections.abc import Sequence

from torch import Tensor

from yolo11_fast.ops.checks import check_device, check_shape
from yolo11_fast.ops.fused_loss import Branch, checked_branch, fused_loss, takes_kernel
from yolo11_fast.ops.levels import HeadLogits, check_levels
from yolo11_fast.ops.loss_checks import check_kind, check_settings
from yolo11_fast.reference import detection_loss as reference
from yolo11_fast.reference.detection_loss import YOLO11
from yolo11_fast.reference.detection_loss.arguments import DetectionLoss, Labels, LossSettings

__all__ = ["check_settings", "detection_loss", "packed_detection_loss"]


def detection_loss(
    box_logits: Sequence[Tensor],
    class_logits: Sequence[Tensor],
    strides: Sequence[float],
    labels: Labels,
    settings: LossSettings = YOLO11,
    class_weights: Tensor | None = None,
    *,
    pos_weight: Tensor | None = None,
    assign_from: HeadLogits | None = None,
) -> DetectionLoss:
    """The box (CIoU), class (BCE) and DFL terms of one branch, in fp32. With reg_max 1, L1 replaces DFL.

    Each level gives (batch, 4·reg_max, height, width) and (batch, classes, height, width) logits, in any memory layout.
    `class_weights` and `pos_weight` are the `weight` and `pos_weight` of `BCEWithLogitsLoss`. With `assign_from`,
    another branch's predictions decide the assignment and the target scores; that branch gets no gradient.

    Nothing is read on the host: a bad label makes the terms and all gradients NaN, and `check_labels` on the result
    names the cause.
    """
    logits = HeadLogits.by_level(box_logits, () if class_logits is None else class_logits)
    return packed_detection_loss(
        logits, strides, labels, settings, class_weights, pos_weight=pos_weight, assign_from=assign_from
    )


def packed_detection_loss(
    logits: HeadLogits,
    strides: Sequence[float],
    labels: Labels,
    settings: LossSettings = YOLO11,
    class_weights: Tensor | None = None,
    *,
    pos_weight: Tensor | None = None,
    assign_from: HeadLogits | None = None,
) -> DetectionLoss:
    """`detection_loss` for logits in any packing, as those of a head that has concatenated them."""
    branch = checked_branch(logits, strides, labels, settings, class_weights, pos_weight)
    guide = None if assign_from is None else _checked_guide(assign_from, branch)
    firsts = [branch.boxes[0], branch.classes[0], *([part[0] for part in guide] if guide else [])]

    def twin(boxes: list[Tensor], classes: list[Tensor]) -> DetectionLoss:
        return reference.detection_loss(
            boxes, classes, strides, labels, settings, class_weights, pos_weight=pos_weight, assign_from=guide
        )

    if not takes_kernel("detection_loss", firsts):
        return twin(*logits.levels())
    gains = settings.box_gain, settings.class_gain, settings.dfl_gain
    return fused_loss("detection_loss", branch, gains, twin, assign_from=assign_from)


def _checked_guide(assign_from: HeadLogits, branch: Branch) -> tuple[list[Tensor], list[Tensor]]:
    check_kind("assign_from", assign_from, HeadLogits)
    boxes, classes = assign_from.levels()
    check_levels(boxes, classes, branch.strides)
    for level, own in zip((*boxes, *classes), (*branch.boxes, *branch.classes), strict=True):
        check_shape("assign_from", level, own.shape)
        check_device("assign_from", level, own.device)
    return boxes, classes
