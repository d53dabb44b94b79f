"""Rows for `ops.keypoint_loss`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yolo11_fast.ops import HeadLogits, Labels, keypoint_loss
from yolo11_fast.reference import keypoint_loss as reference
from yolo11_fast.reference.detection_loss import Levels
from yolo11_fast.verify.case import Case, Inputs
from yolo11_fast.verify.head_logits import Head
from yolo11_fast.verify.loss_rows import FP16, FP32, SMALL, Tag, loss_row, stock


def _row(
    name: str, tag: Tag, head: Head, counts: int | Sequence[int], shape: tuple[int, int] = (17, 3), **options: Any
) -> Case:
    def more_inputs(labels: Labels, dtype: torch.dtype, device: torch.device) -> Inputs:
        return {
            "outputs": head.outputs(shape[0] * shape[1], dtype, device, scale=0.5),
            "keypoints": head.keypoints(labels, *shape),
            "sigmas": 0.05 + 0.2 * torch.rand(shape[0], device=device),
        }

    def fused(box_logits: Levels, class_logits: Levels, labels: Labels, outputs: Levels, **given: Any) -> Any:
        return keypoint_loss(HeadLogits.by_level(box_logits, class_logits), outputs, head.strides, labels, **given)

    def twin(box_logits: Levels, class_logits: Levels, labels: Labels, outputs: Levels, **given: Any) -> Any:
        return reference.keypoint_loss(box_logits, class_logits, outputs, head.strides, labels, **given)

    def peer(box_logits: Levels, class_logits: Levels, labels: Labels, **others: Any) -> Tensor:
        return stock("keypoint_loss", box_logits, class_logits, head.strides, labels, **others)

    options |= {"launches": (6, 2), "more_elements": (0, head.anchors * shape[0] * shape[1])}
    return loss_row("keypoint_loss", name, tag, head, counts, (fused, twin, peer), more_inputs, **options)


CASES = [
    _row("17-keypoints", "tiny", SMALL, (4, 2), dtypes=FP32 + FP16),
    _row("no-labels", "edge", SMALL, 0, dtypes=FP32),
    _row("40-keypoints-2-values", "edge", Head(3, (64, 64), 3, layout="joined"), (1, 0, 12), (40, 2), dtypes=FP32),
    _row("b16-640-14-boxes", "model", Head(16, (640, 640), 1), 14),
    _row("b16-640-joined", "model", Head(16, (640, 640), 1, layout="joined"), 14, dtypes=FP16),
    _row("b16-640-133-keypoints", "model", Head(16, (640, 640), 1), 14, (133, 3), dtypes=FP16),
    _row("b4-640-uneven", "model", Head(4, (640, 640)), (1, 0, 1000, 3), filling=True, dtypes=FP16, compiled=True),
]
