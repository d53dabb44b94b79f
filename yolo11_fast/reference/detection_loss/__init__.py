"""The twin of `ops.detection_loss`, and the parts of it that the other losses' twins build on."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from yolo11_fast.reference.detection_loss.arguments import DetectionLoss, LabelError, Labels, LossSettings
from yolo11_fast.reference.detection_loss.assignment import Targets, assign
from yolo11_fast.reference.detection_loss.geometry import ciou
from yolo11_fast.reference.dfl_decode import anchor_grid, corners_of, expected_distances, joined

YOLO11 = LossSettings()
Levels = Sequence[Tensor]


class Head(NamedTuple):
    """One branch's logits, with the levels joined."""

    bins: Tensor  # (batch, 4·reg_max, anchors)
    logits: Tensor  # (batch, classes, anchors)
    distances: Tensor  # (batch, 4, anchors), in cells.
    centres: Tensor  # (2, anchors), in cells.
    scales: Tensor  # (anchors,): each one's stride.
    height: float  # Of the image, in pixels.
    width: float

    @staticmethod
    def of(box_logits: Levels, class_logits: Levels, strides: Sequence[float]) -> "Head":
        bins = joined(box_logits)
        centres, scales = anchor_grid([level.shape[2:] for level in box_logits], strides, bins)
        height, width = (side * strides[0] for side in box_logits[0].shape[2:])
        return Head(bins, joined(class_logits), expected_distances(bins), centres, scales, height, width)


def label_corners(boxes: Tensor, width: float, height: float) -> Tensor:
    """Normalised centres and sizes to x1, y1, x2, y2 in pixels."""
    x, y, half_width, half_height = (boxes[:, index] * side for index, side in enumerate((width, height) * 2))
    half_width, half_height = half_width / 2, half_height / 2
    return torch.stack((x - half_width, y - half_height, x + half_width, y + half_height), 1)


def read_labels(labels: Labels, head: Head, dropped: Tensor | None = None) -> tuple[Targets, Tensor]:
    """The targets and the bits of `LabelError`, from labels whose boxes are in pixels."""
    # One more row of padding gives unassigned anchors something to index, even with no labels.
    images, classes, boxes = (
        torch.cat((column.to(head.bins.dtype), head.bins.new_full((1, *column.shape[1:]), -1))) for column in labels
    )
    sound = {
        LabelError.IMAGE: (images >= 0) & (images < head.logits.shape[0]) & (images == images.floor()),
        LabelError.CLASS: (classes >= 0) & (classes < head.logits.shape[1]),
        LabelError.BOX: boxes.sum(1).isfinite(),
    }
    errors = torch.stack([(~mask & (images != -1)).any() * error.value for error, mask in sound.items()]).sum().int()
    real = torch.stack(list(sound.values())).all(0)
    if dropped is not None:
        real = real & ~functional.pad(dropped, (0, 1))
    images, classes, boxes = images.where(real, 0).long(), classes.where(real, 0).long(), boxes.where(real[:, None], 0)
    return Targets(images, classes, boxes, real, real & (boxes.sum(1) > 0)), errors


def upright_targets(labels: Labels, head: Head) -> tuple[Targets, Tensor]:
    corners = label_corners(labels.boxes.to(head.bins.dtype), head.width, head.height)
    return read_labels(labels._replace(boxes=corners), head)


def class_term(
    head: Head, classes: Tensor, weights: Tensor, class_weights: Tensor | None, pos_weight: Tensor | None
) -> Tensor:
    """The summed cross-entropy, where each anchor's target is its weight at its class."""
    targets = torch.zeros_like(head.logits).scatter_(1, classes[:, None], weights[:, None])
    weight, pos_weight = (None if given is None else given.reshape(-1, 1) for given in (class_weights, pos_weight))
    pos_weight = None if pos_weight is None else pos_weight.to(targets.dtype)
    losses = functional.binary_cross_entropy_with_logits(head.logits, targets, pos_weight=pos_weight, reduction="none")
    return (losses if weight is None else losses * weight.to(targets.dtype)).sum()


def distance_term(head: Head, targets: Tensor, weights: Tensor) -> Tensor:
    """The summed cross-entropy against the two bins around each target distance or, with one bin, the L1 distance."""
    if head.bins.shape[1] == 4:
        shares_of_image = torch.stack((head.scales / head.width, head.scales / head.height) * 2)
        spread = (head.distances - targets).abs() * shares_of_image
    else:
        log_shares = head.bins.unflatten(1, (4, -1)).log_softmax(2)
        targets = targets.clamp(0, log_shares.shape[2] - 1.01)[:, :, None]
        below, upper_share = targets.long(), targets.frac()
        lower, upper = log_shares.gather(2, below), log_shares.gather(2, below + 1)
        spread = -(lower * (1 - upper_share) + upper * upper_share)[:, :, 0]
    return (spread.mean(1).where(weights > 0, 0) * weights).sum()  # A bin may be −inf.


def normaliser(weights: Tensor, errors: Tensor, boxes: Tensor) -> Tensor:
    return weights.sum().clamp(min=1).where((errors == 0) & boxes.isfinite().all(), torch.nan)


def with_task_terms(loss: DetectionLoss, sums: Tensor, errors: Tensor) -> DetectionLoss:
    """`loss` with the means of `sums` over the assigned anchors after its box term, and with more label errors."""
    means = sums / ((loss.assigned >= 0).sum().clamp(min=1) + 0 * loss.terms[0].detach())
    terms = torch.cat((loss.terms[:1], means, loss.terms[1:])) * torch.where(errors == 0, 1, torch.nan)
    return loss._replace(terms=terms, label_errors=loss.label_errors | errors.int())


def detection_loss(
    box_logits: Levels,
    class_logits: Levels,
    strides: Sequence[float],
    labels: Labels,
    settings: LossSettings = YOLO11,
    class_weights: Tensor | None = None,
    *,
    pos_weight: Tensor | None = None,
    assign_from: tuple[Levels, Levels] | None = None,
) -> DetectionLoss:
    head = Head.of(box_logits, class_logits, strides)
    centres, scales = head.centres, head.scales
    with torch.no_grad():
        guide = head if assign_from is None else Head.of(*assign_from, strides)
        targets, errors = upright_targets(labels, head)
        predicted, scores = corners_of(centres, guide.distances) * scales, guide.logits.sigmoid()
        assigned, weights = assign(predicted, scores, centres * scales, targets, settings.for_assigner(strides))
        corners = targets.boxes[assigned].transpose(1, 2) / scales
        target_distances = torch.cat((centres - corners[:, :2], corners[:, 2:] - centres), 1)
    overlaps = ciou(corners_of(centres, head.distances).unbind(1), corners.unbind(1))
    terms = (
        ((1 - overlaps) * weights).sum() * settings.box_gain,
        class_term(head, targets.classes[assigned], weights, class_weights, pos_weight) * settings.class_gain,
        distance_term(head, target_distances, weights) * settings.dfl_gain,
    )
    return DetectionLoss(
        torch.stack(terms) / normaliser(weights, errors, head.distances), assigned.int(), weights, errors
    )
