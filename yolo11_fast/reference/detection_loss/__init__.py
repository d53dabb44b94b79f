"""The twin of `ops.detection_loss`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from yolo11_fast.reference.detection_loss.arguments import DetectionLoss, LabelError, Labels, LossSettings
from yolo11_fast.reference.detection_loss.assignment import Targets, assign, ciou
from yolo11_fast.reference.dfl_decode import anchor_grid, corners_of, expected_distances, joined

YOLO11 = LossSettings()


def label_corners(boxes: Tensor, width: float, height: float) -> Tensor:
    """Normalised centres and sizes to x1, y1, x2, y2 in pixels."""
    x, y, half_width, half_height = (boxes[:, index] * side for index, side in enumerate((width, height) * 2))
    half_width, half_height = half_width / 2, half_height / 2
    return torch.stack((x - half_width, y - half_height, x + half_width, y + half_height), 1)


def _read_labels(labels: Labels, scores: Tensor, width: float, height: float) -> tuple[Targets, Tensor]:
    """The targets and the bits of `LabelError`."""
    # One more row of padding gives unassigned anchors something to index, even with no labels.
    images, classes, boxes = (
        torch.cat((column.to(scores.dtype), scores.new_full((1, *column.shape[1:]), -1))) for column in labels
    )
    corners = label_corners(boxes, width, height)
    sound = {
        LabelError.IMAGE: (images >= 0) & (images < scores.shape[0]) & (images == images.floor()),
        LabelError.CLASS: (classes >= 0) & (classes < scores.shape[1]),
        LabelError.BOX: corners.sum(1).isfinite(),
    }
    errors = torch.stack([(~mask & (images != -1)).any() * error.value for error, mask in sound.items()]).sum().int()
    real = torch.stack(list(sound.values())).all(0)
    return Targets(
        images.where(real, 0).long(), classes.where(real, 0).long(), corners.where(real[:, None], 0), real
    ), errors


def _distribution_focal_loss(box_logits: Tensor, distances: Tensor) -> Tensor:
    """Cross-entropy against the two bins around each target distance, (batch, 4, anchors)."""
    log_shares = box_logits.unflatten(1, (4, -1)).log_softmax(2)
    distances = distances.clamp(0, log_shares.shape[2] - 1.01)[:, :, None]
    below, upper_share = distances.long(), distances.frac()
    return -(log_shares.gather(2, below) * (1 - upper_share) + log_shares.gather(2, below + 1) * upper_share)[:, :, 0]


def detection_loss(
    box_logits: Sequence[Tensor],
    class_logits: Sequence[Tensor],
    strides: Sequence[float],
    labels: Labels,
    settings: LossSettings = YOLO11,
    class_weights: Tensor | None = None,
) -> DetectionLoss:
    bins, logits = joined(box_logits), joined(class_logits)
    centres, scales = anchor_grid([level.shape[2:] for level in box_logits], strides, bins)
    height, width = (side * strides[0] for side in box_logits[0].shape[2:])
    distances = expected_distances(bins)
    boxes = corners_of(centres, distances)
    with torch.no_grad():
        targets, errors = _read_labels(labels, logits, width, height)
        if len(logits):
            min_side = settings.min_side_for(strides)
            assigned, weights = assign(boxes * scales, logits.sigmoid(), centres * scales, targets, settings, min_side)
        else:
            assigned, weights = logits[:, 0].long(), logits[:, 0].clone()
        corners = targets.corners[assigned].transpose(1, 2) / scales
        target_scores = torch.zeros_like(logits).scatter_(1, targets.classes[assigned][:, None], weights[:, None])
        normaliser = weights.sum().clamp(min=1).where((errors == 0) & distances.isfinite().all(), torch.nan)

    class_losses = functional.binary_cross_entropy_with_logits(logits, target_scores, reduction="none")
    if class_weights is not None:
        class_losses = class_losses * class_weights[:, None]
    target_distances = torch.cat((centres - corners[:, :2], corners[:, 2:] - centres), 1)
    if bins.shape[1] == 4:
        spread = (distances - target_distances).abs() * torch.stack((scales / width, scales / height) * 2)
    else:
        spread = _distribution_focal_loss(bins, target_distances)

    terms = (
        ((1 - ciou(boxes.unbind(1), corners.unbind(1))) * weights).sum() * settings.box_gain,
        class_losses.sum() * settings.class_gain,
        (spread.mean(1).where(weights > 0, 0) * weights).sum() * settings.dfl_gain,  # A bin may be −inf.
    )
    return DetectionLoss(torch.stack(terms) / normaliser, assigned.int(), weights, errors)
