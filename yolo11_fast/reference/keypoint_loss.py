"""The twin of `ops.keypoint_loss`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from yolo11_fast.reference.detection_loss import YOLO11, Head, Levels, detection_loss, upright_targets, with_task_terms
from yolo11_fast.reference.detection_loss.arguments import (
    DetectionLoss,
    KeypointSettings,
    LabelError,
    Labels,
    LossSettings,
)
from yolo11_fast.reference.dfl_decode import joined

YOLO11_KEYPOINTS = KeypointSettings()


def keypoint_loss(
    box_logits: Levels,
    class_logits: Levels,
    keypoint_logits: Levels,
    strides: Sequence[float],
    labels: Labels,
    keypoints: Tensor,
    sigmas: Tensor,
    settings: LossSettings = YOLO11,
    keypoint_settings: KeypointSettings = YOLO11_KEYPOINTS,
    class_weights: Tensor | None = None,
    *,
    pos_weight: Tensor | None = None,
) -> DetectionLoss:
    loss = detection_loss(box_logits, class_logits, strides, labels, settings, class_weights, pos_weight=pos_weight)
    logits = (
        joined(keypoint_logits).unflatten(1, (len(sigmas), -1)).permute(2, 1, 0, 3)
    )  # Value, keypoint, image, anchor.
    with torch.no_grad():
        head = Head.of(box_logits, class_logits, strides)
        targets, is_assigned = upright_targets(labels, head)[0], loss.assigned >= 0
        keypoints = functional.pad(keypoints.to(logits.dtype), (0, 0, 0, 0, 0, 1)).where(targets.real[:, None, None], 0)
        errors = (~keypoints.isfinite()).any() * LabelError.KEYPOINT.value
        labelled = keypoints.permute(2, 1, 0)[:, :, loss.assigned]
        visible = is_assigned & (
            labelled[2] != 0 if len(labelled) == 3 else torch.ones_like(labelled[0], dtype=torch.bool)
        )
        left, top, right, bottom = targets.boxes.T[:, loss.assigned] / head.scales
        spread = 2 * (2 * sigmas.to(logits.dtype)[:, None, None]) ** 2 * ((right - left) * (bottom - top) + 1e-9)
    squares = sum(
        (2 * logits[axis] + head.centres[axis] - 0.5 - labelled[axis] * side / head.scales).where(visible, 0) ** 2
        for axis, side in enumerate((head.width, head.height))
    )
    pose = ((1 - (-squares / spread).exp()).sum(0) / (visible.sum(0).to(logits.dtype) + 1e-9)).sum()
    visibility = torch.zeros_like(pose)
    if len(logits) == 3:
        entropies = functional.binary_cross_entropy_with_logits(logits[2], visible.to(logits.dtype), reduction="none")
        visibility = entropies.where(is_assigned, 0).mean(0).sum()
    sums = torch.stack((pose * keypoint_settings.pose_gain, visibility * keypoint_settings.visibility_gain))
    return with_task_terms(loss, sums, errors)
