"""Rows for `ops.detection_loss`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yolo11_fast.ops import HeadLogits, detection_loss
from yolo11_fast.reference import detection_loss as reference
from yolo11_fast.reference.detection_loss import YOLO11, Levels
from yolo11_fast.reference.detection_loss.arguments import Labels, LossSettings
from yolo11_fast.verify.case import Case, Inputs
from yolo11_fast.verify.head_logits import Head
from yolo11_fast.verify.loss_rows import FP16, FP32, SMALL, Tag, loss_row, stock


def _row(
    name: str,
    tag: Tag,
    head: Head,
    counts: int | Sequence[int],
    settings: LossSettings = YOLO11,
    *,
    weighted: bool = False,
    guided: bool = False,
    **options: Any,
) -> Case:
    def more_inputs(labels: Labels, dtype: torch.dtype, device: torch.device) -> Inputs:
        names = ("class_weights", "pos_weight") if weighted else ()
        inputs: Inputs = {name: 0.5 + 2 * torch.rand(head.classes, device=device) for name in names}
        return inputs | ({"assign_from": head.logits(dtype, device)} if guided else {})

    def fused(box_logits: Levels, class_logits: Levels, labels: Labels, assign_from: Any = None, **weights: Any) -> Any:
        guide = assign_from and HeadLogits.by_level(*assign_from)
        return detection_loss(box_logits, class_logits, head.strides, labels, settings, assign_from=guide, **weights)

    def twin(box_logits: Levels, class_logits: Levels, labels: Labels, **others: Any) -> Any:
        return reference.detection_loss(box_logits, class_logits, head.strides, labels, settings, **others)

    def peer(box_logits: Levels, class_logits: Levels, labels: Labels, **weights: Tensor) -> Tensor:
        return stock("detection_loss", box_logits, class_logits, head.strides, labels, settings, **weights)

    calls, launches = (fused, twin, peer), (5 + bool(settings.second_top_k), 1)
    return loss_row("detection_loss", name, tag, head, counts, calls, more_inputs, launches=launches, **options)


ONE_TO_ONE = LossSettings(top_k=7, second_top_k=1)
CASES = [
    _row("three-levels", "tiny", SMALL, (4, 2)),
    _row("filling-box", "edge", Head(1, (160, 192), 20), 3, filling=True, dtypes=FP32),
    _row("assigned-from-another", "edge", SMALL, (4, 2), LossSettings(13), guided=True, dtypes=FP32),
    _row("crowded-and-empty", "edge", Head(3, (64, 64), 3, layout="joined"), (1, 0, 24), dtypes=FP32),
    _row("no-labels", "edge", Head(1, (32, 32), 2, layout="nchw"), 0, dtypes=FP16),
    _row("one-to-one-l1", "edge", Head(1, (64, 96), 3, reg_max=1), 8, ONE_TO_ONE, dtypes=FP32),
    _row("second-top-3", "edge", Head(1, (64, 64), 1), 6, LossSettings(20, 3, 1.0, 2.0), dtypes=FP32),
    _row("weighted-cropped", "edge", Head(1, (64, 32), 5, 20, layout="cropped"), 4, weighted=True, dtypes=FP32),
    _row("strides-4-to-64", "edge", Head(1, (128, 128), 2, strides=(4, 8, 16, 32, 64)), 5, dtypes=FP16),
    _row("one-level-unwidened", "edge", Head(1, (16, 32), 2, strides=(8,)), 3, LossSettings(min_side=0), dtypes=FP32),
    *(
        _row(f"b{batch}-{size}-{count}-boxes", "model", Head(batch, (size, size)), count, dtypes=FP16)
        for count in (14, 100, 2000)
        for batch in (16, 64)
        for size in (640, 1280)
    ),
    _row("b16-1280-filling-box", "model", Head(16, (1280, 1280)), 14, filling=True, dtypes=FP16),
    _row("b16-640-weighted", "model", Head(16, (640, 640)), 14, weighted=True, dtypes=FP16),
    _row("b16-640-500-boxes", "model", Head(16, (640, 640)), 500, dtypes=FP16),
    _row("b1-1280-20000-boxes", "model", Head(1, (1280, 1280)), 20000, dtypes=FP16),
    _row("b4-640-uneven", "model", Head(4, (640, 640)), (1, 0, 2000, 3)),
    _row("b16-640-joined", "model", Head(16, (640, 640), layout="joined"), 14),
    _row("b16-640-nchw", "model", Head(16, (640, 640), layout="nchw"), 14),
    _row("b128-320-one-class", "model", Head(128, (320, 320), classes=1), 14),
    _row("b3-608x352-600-classes", "model", Head(3, (608, 352), classes=600), 14),
    _row(
        "b1-640-one-to-one",
        "model",
        Head(1, (640, 640)),
        1,
        ONE_TO_ONE,
        compiled=True,
        wide_loads=("survey", "write_gradients"),
    ),
]
