"""The loss of a segmentation head: the detection loss, and a term for the masks of its assigned anchors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from yolo11_fast.ops.checks import check_count, check_device, check_float, check_shape
from yolo11_fast.ops.fused_loss import checked_branch, fused_loss, takes_kernel
from yolo11_fast.ops.levels import HeadLogits, as_levels, checked_output
from yolo11_fast.ops.loss_checks import check_amount, check_kind, check_numbers
from yolo11_fast.reference import mask_loss as reference
from yolo11_fast.reference.detection_loss import YOLO11
from yolo11_fast.reference.detection_loss.arguments import DetectionLoss, Labels, LossSettings, MaskSettings
from yolo11_fast.reference.mask_loss import YOLO11_MASKS

MAX_CHANNELS = 128  # A tile's prototypes and their gradient must fit in registers.
MAX_SIDE = 2**13  # The coefficients' gradient is summed over a mask's pixels in fixed point.


def mask_loss(
    logits: HeadLogits,
    coefficients: Tensor | Sequence[Tensor],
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
    """The box, mask, class and DFL terms, in fp32.

    `coefficients` has a channel for each of the (batch, channels, height, width) `prototypes`, level by level or as
    (batch, channels, anchors). `masks` has any size. With `mask_settings.overlap` it has one mask for each image, and
    otherwise one for each row of the labels, where padding at their end needs none. See `detection_loss` for the rest.
    """
    branch = checked_branch(logits, strides, labels, settings, class_weights, pos_weight)
    outputs = checked_output("coefficients", coefficients, branch.boxes)
    _check_settings(mask_settings)
    _check_maps(prototypes, masks, outputs[0], None if mask_settings.overlap else labels.images.shape[0])
    too_wide = f"there are more than {MAX_CHANNELS} prototypes" if prototypes.shape[1] > MAX_CHANNELS else None

    def twin(boxes: list[Tensor], classes: list[Tensor], *outputs: Tensor) -> DetectionLoss:
        predictions = boxes, classes, as_levels(outputs[:-1], boxes), outputs[-1]
        return reference.mask_loss(
            *predictions, strides, labels, masks, settings, mask_settings, class_weights, pos_weight=pos_weight
        )

    if not takes_kernel("mask_loss", (branch.boxes[0], branch.classes[0], outputs[0], prototypes), too_wide):
        return twin(*logits.levels(), *outputs, prototypes)
    return fused_loss(
        "mask_loss",
        branch,
        (settings.box_gain, mask_settings.gain, settings.class_gain, settings.dfl_gain),
        twin,
        outputs=[*outputs, prototypes],
        task_labels=[masks.view(torch.uint8) if masks.dtype == torch.bool else masks],
        options=(bool(mask_settings.overlap), mask_settings.resize == "prototypes", mask_settings.rounded_below),
    )


def _check_settings(settings: MaskSettings) -> None:
    check_kind("mask_settings", settings, MaskSettings)
    check_amount("mask_settings.gain", settings.gain)
    check_count("mask_settings.rounded_below", settings.rounded_below, least=0)
    if settings.resize not in ("prototypes", "masks"):
        raise ValueError(f"mask_settings.resize: expected 'prototypes' or 'masks', got {settings.resize!r}")


def _check_maps(prototypes: Tensor, masks: Tensor, coefficients: Tensor, rows: int | None) -> None:
    """`rows` is the number of labels, where each has a mask of its own."""
    batch, channels = coefficients.shape[:2]
    check_float("prototypes", prototypes, "batch, channels, height, width")
    check_shape("prototypes", prototypes, (batch, channels, *prototypes.shape[2:]))
    check_device("prototypes", prototypes, coefficients.device)
    check_numbers("masks", masks, coefficients.device, or_booleans=True)
    if masks.ndim != 3 or (masks.shape[0] != batch if rows is None else masks.shape[0] > rows):
        wanted = (
            f"each of the {batch} images, as overlap is on"
            if rows is None
            else f"each of the {rows} labels, as overlap is off"
        )
        raise ValueError(f"masks: expected one (height, width) mask for {wanted}, got shape {tuple(masks.shape)}")
    for name, (height, width) in (("prototypes", prototypes.shape[2:]), ("masks", masks.shape[1:])):
        if not (height and width and max(height, width) <= MAX_SIDE):
            raise ValueError(f"{name}: expected sides of 1 to {MAX_SIDE} pixels, got {height} × {width}")
