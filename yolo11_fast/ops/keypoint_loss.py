"""The loss of a pose head: the detection loss, and two terms for the keypoints of its assigned anchors."""

from collections.abc import Sequence

from torch import Tensor

from yolo11_fast.ops.checks import check_shape
from yolo11_fast.ops.fused_loss import checked_branch, fused_loss, takes_kernel
from yolo11_fast.ops.levels import HeadLogits, as_levels, checked_output
from yolo11_fast.ops.loss_checks import check_amount, check_fixed, check_kind, check_numbers
from yolo11_fast.reference import keypoint_loss as reference
from yolo11_fast.reference.detection_loss import YOLO11
from yolo11_fast.reference.detection_loss.arguments import DetectionLoss, KeypointSettings, Labels, LossSettings
from yolo11_fast.reference.keypoint_loss import YOLO11_KEYPOINTS

MAX_VALUES = 2**30  # Of all the labels' keypoints: the kernel counts them in 32 bits.


def keypoint_loss(
    logits: HeadLogits,
    keypoint_logits: Tensor | Sequence[Tensor],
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
    """The box, pose, visibility, class and DFL terms, in fp32.

    `keypoint_logits` has 2 or 3 channels for each of the K `sigmas`, level by level or as (batch, channels, anchors).
    `keypoints` is (labels, K, 2 or 3): x and y as shares of the image, and zero for one that is not visible. See
    `detection_loss` for the rest.
    """
    branch = checked_branch(logits, strides, labels, settings, class_weights, pos_weight)
    outputs = checked_output("keypoint_logits", keypoint_logits, branch.boxes)
    keypoints = _checked_keypoints(keypoints, sigmas, outputs[0], labels.images.shape[0])
    check_kind("keypoint_settings", keypoint_settings, KeypointSettings)
    for name, gain in zip(KeypointSettings._fields, keypoint_settings, strict=True):
        check_amount(f"keypoint_settings.{name}", gain)

    def twin(boxes: list[Tensor], classes: list[Tensor], *outputs: Tensor) -> DetectionLoss:
        levels = boxes, classes, as_levels(outputs, boxes)
        return reference.keypoint_loss(
            *levels,
            strides,
            labels,
            keypoints,
            sigmas,
            settings,
            keypoint_settings,
            class_weights,
            pos_weight=pos_weight,
        )

    if not takes_kernel("keypoint_loss", (branch.boxes[0], branch.classes[0], outputs[0])):
        return twin(*logits.levels(), *outputs)
    gains = settings.box_gain, *keypoint_settings, settings.class_gain, settings.dfl_gain
    task_labels = keypoints.contiguous(), sigmas.contiguous()
    return fused_loss("keypoint_loss", branch, gains, twin, outputs=outputs, task_labels=task_labels)


def _checked_keypoints(keypoints: Tensor, sigmas: Tensor, logits: Tensor, rows: int) -> Tensor:
    check_fixed("sigmas", sigmas, logits.device)
    count, channels = sigmas.numel(), logits.shape[1]
    check_shape("sigmas", sigmas, (count,))
    if channels not in (2 * count, 3 * count):
        raise ValueError(f"keypoint_logits: expected 2 or 3 channels for each of the {count} sigmas, got {channels}")
    check_numbers("keypoints", keypoints, logits.device)
    if not rows and not keypoints.numel():  # Ultralytics gives a batch without labels keypoints of any empty shape.
        return keypoints.new_empty((0, count, channels // count))
    if keypoints.shape not in ((rows, count, 2), (rows, count, 3)):
        raise ValueError(f"keypoints: expected shape ({rows}, {count}, 2 or 3), got {tuple(keypoints.shape)}")
    if keypoints.numel() > MAX_VALUES:
        raise ValueError(f"keypoints: expected at most {MAX_VALUES} values, got {keypoints.numel()}")
    return keypoints
