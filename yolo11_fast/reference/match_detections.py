"""Twin of the matching ops. It goes image by image, and matches on the host."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from yolo11_fast.reference.non_max_suppression import overlap_and_union
from yolo11_fast.reference.packed_masks import unpacked
from yolo11_fast.reference.probiou import probiou

EPSILON = 1e-7
BODY_SHARE = 0.53  # Of its box's area, which stands in for the area of a body.


def _of_boxes(boxes: Tensor, label_boxes: Tensor) -> Tensor:
    overlap, union = overlap_and_union(boxes[:, None], label_boxes)
    return overlap / (union + EPSILON)


def _of_gaussians(gaussians: Tensor, label_gaussians: Tensor) -> Tensor:
    return probiou(gaussians[:, None], label_gaussians)


def _of_keypoints(_: Tensor, label_boxes: Tensor, points: Tensor, label_points: Tensor, sigmas: Tensor) -> Tensor:
    area = (label_boxes[:, 2:] - label_boxes[:, :2]).prod(1, keepdim=True) * BODY_SHARE + EPSILON
    dx, dy = (label_points[..., axis] - points[:, None, :, axis] for axis in (0, 1))
    visible = label_points[..., 2] != 0
    nearness = torch.exp(-(dx.square() + dy.square()) / ((2 * sigmas).square() * area * 2))
    return (nearness * visible).sum(2) / (visible.sum(1) + EPSILON)


def _of_masks(boxes: Tensor, label_boxes: Tensor, bits: Tensor, label_bits: Tensor) -> Tensor:
    return mask_iou(unpacked(bits).float(), unpacked(label_bits).float())


def mask_iou(masks: Tensor, label_masks: Tensor) -> Tensor:
    """Of rows of zeros and ones."""
    with torch.autocast(masks.device.type, enabled=False):
        overlap = masks @ label_masks.T
    return overlap / (masks.sum(1, keepdim=True) + label_masks.sum(1) - overlap + EPSILON)


# Each takes the geometry of an image's detections and of its labels, then their extras, and last what all share.
SIMILARITIES: dict[str, Callable[..., Tensor]] = {
    "boxes": _of_boxes,
    "gaussians": _of_gaussians,
    "keypoints": _of_keypoints,
    "masks": _of_masks,
}


def match_image(alike: Tensor, same_class: Tensor, thresholds: Tensor, fall_back: bool) -> Tensor:
    """(detections, thresholds) flags, from the (detections, labels) similarities of one image."""
    values, bounds = alike.where(same_class & (alike > 0), 0).numpy(force=True), thresholds.numpy(force=True)
    if not fall_back:
        values = values[:, ::-1]  # The last of equal labels is best.
    correct, taken = np.zeros((len(values), len(bounds)), bool), np.zeros((len(bounds), values.shape[1]), bool)
    columns = np.arange(len(bounds))
    for detection in np.flatnonzero((values >= bounds.min(initial=np.inf)).any(1)):
        row = values[detection]
        label = np.where(taken & fall_back, 0, row).argmax(1)
        correct[detection] = (row[label] > 0) & (row[label] >= bounds) & ~taken[columns, label]
        taken[columns, label] |= correct[detection]
    return torch.from_numpy(correct).to(alike.device)


def match_detections(
    detections: Tensor,
    labels: Tensor,
    thresholds: Tensor,
    images: int,
    kind: str,
    extras: Sequence[Tensor],
    fall_back: bool,
) -> Tensor:
    correct = torch.zeros(len(detections), len(thresholds), dtype=torch.bool, device=detections.device)
    for image in range(images):
        rows, label_rows = ((table[:, 0] == image).nonzero()[:, 0] for table in (detections, labels))
        own, theirs = detections[rows], labels[label_rows]
        own_extras = (extras[0][rows], extras[1][label_rows], *extras[2:]) if extras else ()
        alike = SIMILARITIES[kind](own[:, 2:], theirs[:, 2:], *own_extras)
        correct[rows] = match_image(alike, own[:, 1, None] == theirs[:, 1], thresholds, fall_back)
    return correct
