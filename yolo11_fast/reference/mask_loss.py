"""The twin of `ops.mask_loss`. It reads on the host which anchors are assigned, and builds their whole masks."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from yolo11_fast.reference.detection_loss import YOLO11, Head, Levels, detection_loss, upright_targets, with_task_terms
from yolo11_fast.reference.detection_loss.arguments import DetectionLoss, LabelError, Labels, LossSettings, MaskSettings
from yolo11_fast.reference.dfl_decode import joined

YOLO11_MASKS = MaskSettings()


def _within(low: Tensor, high: Tensor, pixels: int, rounded: bool) -> Tensor:
    """(boxes, pixels), from the two edges as shares of the image."""
    pixel = torch.arange(pixels, device=low.device)
    low, high = ((edge * pixels).round() if rounded else edge * pixels for edge in (low, high))
    return (pixel >= low[:, None]) & (pixel < high[:, None])


def mask_loss(
    box_logits: Levels,
    class_logits: Levels,
    coefficients: Levels,
    prototypes: Tensor,
    strides: Sequence[float],
    labels: Labels,
    masks: Tensor,
    settings: LossSettings = YOLO11,
    mask_settings: MaskSettings = YOLO11_MASKS,
    class_weights: Tensor | None = None,
    *,
    pos_weight: Tensor | None = None,
) -> DetectionLoss:
    loss = detection_loss(box_logits, class_logits, strides, labels, settings, class_weights, pos_weight=pos_weight)
    factors = joined(coefficients)
    prototypes = prototypes.to(factors.dtype)
    if mask_settings.resize == "prototypes" and masks.shape[1:] != prototypes.shape[2:]:
        prototypes = functional.interpolate(prototypes, masks.shape[1:], mode="bilinear")
    height, width = prototypes.shape[2:]
    with torch.no_grad():
        head = Head.of(box_logits, class_logits, strides)
        targets = upright_targets(labels, head)[0]
        # By a tensor, since a GPU would multiply by the reciprocal of a number, and move an edge that lies on a pixel.
        shares = targets.boxes / targets.boxes.new_tensor((head.width, head.height) * 2)
    is_bad = targets.real[len(masks) :].any() & (not mask_settings.overlap)
    total = 0 * (factors[..., :0].sum() + prototypes[..., :0].sum())  # Both get a gradient even without labels.
    for image, assigned in enumerate(loss.assigned):
        anchors = ((assigned >= 0) & (mask_settings.overlap | (assigned < len(masks)))).nonzero()[:, 0]
        if not len(anchors):
            continue
        rows = assigned[anchors].long()
        wanted = (masks[image, None] if mask_settings.overlap else masks[rows]).to(factors.dtype)
        wanted = functional.interpolate(wanted[None], (height, width), mode="nearest")[0]
        if mask_settings.overlap:
            numbers = (targets.real & (targets.images == image)).cumsum(0)
            wanted = (wanted == numbers[rows, None, None]).to(factors.dtype)
        left, top, right, bottom = shares[rows].unbind(1)
        rounded = len(anchors) < mask_settings.rounded_below
        inside = _within(top, bottom, height, rounded)[:, :, None] & _within(left, right, width, rounded)[:, None]
        is_bad = is_bad | (inside & ~wanted.isfinite()).any()
        with torch.autocast(factors.device.type, enabled=False):
            logits = (factors[image].T[anchors] @ prototypes[image].flatten(1)).view_as(wanted)
        entropies = functional.binary_cross_entropy_with_logits(logits, wanted.where(inside, 0), reduction="none")
        areas = ((right - left) * (bottom - top)).where((left < right) & (top < bottom), 1)
        total = total + (entropies.where(inside, 0).mean((1, 2)) / areas).sum()
    return with_task_terms(loss, total[None] * mask_settings.gain, is_bad * LabelError.MASK.value)
