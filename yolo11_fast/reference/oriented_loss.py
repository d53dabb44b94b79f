"""The twin of `ops.oriented_loss`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from yolo11_fast.reference.detection_loss import (
    YOLO11,
    Head,
    Levels,
    class_term,
    distance_term,
    normaliser,
    read_labels,
)
from yolo11_fast.reference.detection_loss.arguments import DetectionLoss, Labels, LossSettings, OrientedSettings
from yolo11_fast.reference.detection_loss.assignment import Targets, assign
from yolo11_fast.reference.detection_loss.geometry import in_axes, probiou, widened
from yolo11_fast.reference.dfl_decode import joined

YOLO11_ORIENTED = OrientedSettings()


def _targets(labels: Labels, head: Head, settings: OrientedSettings) -> tuple[Targets, Tensor]:
    given, sides = labels.boxes.to(head.bins.dtype), (head.width, head.height)
    boxes = torch.stack([given[:, index] * side for index, side in enumerate((*sides, *sides, 1))], 1)
    by_width, by_height = sides[::-1] if settings.crossed_sizes else sides
    dropped = (given[:, 2] * by_width).minimum(given[:, 3] * by_height) < settings.min_size
    return read_labels(labels._replace(boxes=boxes), head, dropped)


def _scaled(boxes: Tensor, factor: Tensor) -> Tensor:
    return torch.cat((boxes[:, :4] * factor, boxes[:, 4:]), 1)


def oriented_loss(
    box_logits: Levels,
    class_logits: Levels,
    angles: Levels,
    strides: Sequence[float],
    labels: Labels,
    settings: LossSettings = YOLO11,
    oriented_settings: OrientedSettings = YOLO11_ORIENTED,
    class_weights: Tensor | None = None,
    *,
    pos_weight: Tensor | None = None,
) -> DetectionLoss:
    head, angle = Head.of(box_logits, class_logits, strides), joined(angles)[:, 0]
    if oriented_settings.image_size:
        head = head._replace(height=oriented_settings.image_size[0], width=oriented_settings.image_size[1])
    if oriented_settings.from_logits:
        angle = (angle.sigmoid() - 0.25) * math.pi
    (left, top, right, bottom), centres, scales = head.distances.unbind(1), head.centres, head.scales
    x, y = in_axes((right - left) / 2, (bottom - top) / 2, -angle)
    boxes = torch.stack((x + centres[0], y + centres[1], left + right, top + bottom, angle), 1)
    with torch.no_grad():
        targets, errors = _targets(labels, head, oriented_settings)
        rules = settings.for_assigner(strides)
        if oriented_settings.widens_targets:
            targets.boxes[:, 2:4] = widened(targets.boxes[:, 2:4], rules.widening())
        assigned, weights = assign(_scaled(boxes, scales), head.logits.sigmoid(), centres * scales, targets, rules)
        # An anchor without weight gets a square for a target, on which nothing below is infinite.
        labelled = _scaled(targets.boxes[assigned].transpose(1, 2), 1 / scales).where(weights[:, None] > 0, 1)
        x, y, width, height, target_angle = labelled.unbind(1)
        u, v = in_axes(x - centres[0], y - centres[1], target_angle * oriented_settings.turned_distances)
        target_distances = torch.stack((width / 2 - u, height / 2 - v, width / 2 + u, height / 2 + v), 1)
        squareness = (-((((width + 1e-9) / (height + 1e-9)).log() / oriented_settings.aspect_scale) ** 2)).exp()
    overlaps = probiou(boxes.unbind(1), labelled.unbind(1), oriented_settings.variance_floor)
    terms = (
        ((1 - overlaps) * weights).sum() * settings.box_gain,
        class_term(head, targets.classes[assigned], weights, class_weights, pos_weight) * settings.class_gain,
        distance_term(head, target_distances, weights) * settings.dfl_gain,
        ((2 * (angle - target_angle)).sin() ** 2 * squareness * weights).sum() * oriented_settings.angle_gain,
    )
    return DetectionLoss(torch.stack(terms) / normaliser(weights, errors, boxes), assigned.int(), weights, errors)
