"""Rows for `ops.oriented_loss`. Their angles are logits, as the head's last convolutions give them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yolo11_fast.ops import HeadLogits, Labels, LossSettings, OrientedSettings, oriented_loss
from yolo11_fast.reference import oriented_loss as reference
from yolo11_fast.reference.detection_loss import YOLO11, Levels
from yolo11_fast.verify.case import Case, Inputs
from yolo11_fast.verify.head_logits import Head
from yolo11_fast.verify.loss_rows import FP16, FP32, SMALL, Tag, loss_row, stock

NEWEST = OrientedSettings(from_logits=True)
OLDEST = OrientedSettings(angle_gain=0, from_logits=True, variance_floor=0, crossed_sizes=True, turned_distances=False)


def _row(
    name: str,
    tag: Tag,
    head: Head,
    counts: int | Sequence[int],
    settings: LossSettings = YOLO11,
    own: OrientedSettings = NEWEST,
    **options: Any,
) -> Case:
    def more_inputs(labels: Labels, dtype: torch.dtype, device: torch.device) -> Inputs:
        return {"angles": head.outputs(1, dtype, device)}

    def fused(box_logits: Levels, class_logits: Levels, labels: Labels, angles: Levels) -> Any:
        return oriented_loss(HeadLogits.by_level(box_logits, class_logits), angles, head.strides, labels, settings, own)

    def twin(box_logits: Levels, class_logits: Levels, labels: Labels, angles: Levels) -> Any:
        return reference.oriented_loss(box_logits, class_logits, angles, head.strides, labels, settings, own)

    def peer(box_logits: Levels, class_logits: Levels, labels: Labels, angles: Levels) -> Tensor:
        return stock("oriented_loss", box_logits, class_logits, head.strides, labels, settings, outputs=angles)

    options |= {"launches": (5 + bool(settings.second_top_k), 1), "more_elements": (head.anchors, head.anchors)}
    return loss_row("oriented_loss", name, tag, head, counts, (fused, twin, peer), more_inputs, **options)


DOTA = 15  # Classes.
CASES = [
    _row("three-levels", "tiny", SMALL, (4, 2), dtypes=FP32 + FP16),
    _row("oldest-rules", "edge", SMALL, (9, 0), LossSettings(min_side=0), OLDEST, dtypes=FP32),
    _row("widened-targets", "edge", SMALL, (9, 9), own=NEWEST._replace(widens_targets=True), dtypes=FP32),
    _row("radians-filling-box", "edge", Head(1, (160, 192), 20), 3, own=OrientedSettings(), filling=True, dtypes=FP32),
    _row("one-to-one-l1", "edge", Head(1, (64, 96), 3, 1, layout="joined"), 8, LossSettings(7, 1), dtypes=FP32),
    _row("b16-640-14-boxes", "model", Head(16, (640, 640), DOTA), 14, compiled=True, wide_loads=("survey",)),
    _row("b16-640-joined", "model", Head(16, (640, 640), DOTA, layout="joined"), 14, dtypes=FP16),
    _row("b16-1024-100-boxes", "model", Head(16, (1024, 1024), DOTA), 100, filling=True, dtypes=FP16),
    _row("b4-640-uneven", "model", Head(4, (640, 640), DOTA), (1, 0, 1000, 3), dtypes=FP16),
]
