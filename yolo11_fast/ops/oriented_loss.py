"""The loss of rotated boxes, with its assigner."""

from collections.abc import Sequence

from torch import Tensor

from yolo11_fast.ops.fused_loss import checked_branch, fused_loss, takes_kernel
from yolo11_fast.ops.levels import HeadLogits, as_levels, checked_output
from yolo11_fast.ops.loss_checks import check_amount, check_kind
from yolo11_fast.reference import oriented_loss as reference
from yolo11_fast.reference.detection_loss import YOLO11
from yolo11_fast.reference.detection_loss.arguments import DetectionLoss, Labels, LossSettings, OrientedSettings
from yolo11_fast.reference.oriented_loss import YOLO11_ORIENTED


def oriented_loss(
    logits: HeadLogits,
    angles: Tensor | Sequence[Tensor],
    strides: Sequence[float],
    labels: Labels,
    settings: LossSettings = YOLO11,
    oriented_settings: OrientedSettings = YOLO11_ORIENTED,
    class_weights: Tensor | None = None,
    *,
    pos_weight: Tensor | None = None,
) -> DetectionLoss:
    """The box (ProbIoU), class, DFL and angle terms, in fp32. A label's box has its angle in radians as a fifth value.

    `angles` is (batch, 1, height, width) for each level, or one (batch, 1, anchors). See `detection_loss` for the rest.
    """
    branch = checked_branch(logits, strides, labels, settings, class_weights, pos_weight, box_values=5)
    outputs = checked_output("angles", angles, branch.boxes)
    if outputs[0].shape[1] != 1:
        raise ValueError(f"angles: expected one channel, got {outputs[0].shape[1]}")
    _check_settings(own := oriented_settings)

    def twin(boxes: list[Tensor], classes: list[Tensor], *outputs: Tensor) -> DetectionLoss:
        levels = boxes, classes, as_levels(outputs, boxes)
        return reference.oriented_loss(*levels, strides, labels, settings, own, class_weights, pos_weight=pos_weight)

    if not takes_kernel("oriented_loss", (branch.boxes[0], branch.classes[0], outputs[0])):
        return twin(*logits.levels(), *outputs)
    gains = settings.box_gain, settings.class_gain, settings.dfl_gain, own.angle_gain
    options = (
        *(own.image_size or (0, 0)),
        *(own.variance_floor, own.aspect_scale, own.min_size, own.crossed_sizes, own.turned_distances),
        *(own.from_logits, own.widens_targets),
    )
    return fused_loss("oriented_loss", branch, gains, twin, outputs=outputs, options=options)


def _check_settings(settings: OrientedSettings) -> None:
    check_kind("oriented_settings", settings, OrientedSettings)
    for name in ("angle_gain", "variance_floor", "aspect_scale", "min_size"):
        check_amount(f"oriented_settings.{name}", getattr(settings, name))
    if not settings.aspect_scale:
        raise ValueError("oriented_settings.aspect_scale: expected more than zero, got 0")
    if (size := settings.image_size) is not None:
        is_pair = isinstance(size, list | tuple) and len(size) == 2
        if not (is_pair and all(isinstance(side, int | float) and 0 < side < float("inf") for side in size)):
            raise ValueError(f"oriented_settings.image_size: expected a positive height and width, got {size!r}")
