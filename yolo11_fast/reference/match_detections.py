"""Twin of `match_detections`."""

import torch
from torch import Tensor

from yolo11_fast.reference.non_max_suppression import overlap_and_union

UNION_EPSILON = 1e-7


def match_detections(detections: Tensor, labels: Tensor, iou_thresholds: Tensor, images: int) -> Tensor:
    correct = torch.zeros(len(detections), len(iou_thresholds), dtype=torch.bool, device=detections.device)
    columns = torch.arange(len(iou_thresholds), device=detections.device)
    dtype = torch.promote_types(detections.dtype, torch.float32)
    detections, labels, iou_thresholds = detections.to(dtype), labels.to(dtype), iou_thresholds.to(dtype)
    for image in range(images):
        rows, own_labels = (detections[:, 0] == image).nonzero()[:, 0], labels[labels[:, 0] == image]
        overlap, union = overlap_and_union(detections[rows, None, 2:], own_labels[:, 2:])
        iou = overlap / (union + UNION_EPSILON)
        iou = iou.where((detections[rows, None, 1] == own_labels[:, 1]) & (iou > 0), 0)
        taken = correct.new_zeros(len(own_labels), len(iou_thresholds))
        for detection in (iou > 0).any(1).nonzero()[:, 0].tolist():
            best, label = iou[detection, :, None].masked_fill(taken, 0).max(0)
            correct[rows[detection]] = matched = (best > 0) & (best >= iou_thresholds)
            taken[label, columns] |= matched
    return correct
