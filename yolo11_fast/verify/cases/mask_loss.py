"""Rows for `ops.mask_loss`. The prototypes have a quarter of the image's size."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yolo11_fast.ops import HeadLogits, Labels, MaskSettings, mask_loss
from yolo11_fast.reference import mask_loss as reference
from yolo11_fast.reference.detection_loss import YOLO11, Levels
from yolo11_fast.reference.mask_loss import YOLO11_MASKS
from yolo11_fast.verify.case import Case, Inputs
from yolo11_fast.verify.head_logits import Head
from yolo11_fast.verify.loss_rows import FP16, FP32, SMALL, Tag, loss_row, stock


def _row(
    name: str,
    tag: Tag,
    head: Head,
    counts: int | Sequence[int],
    own: MaskSettings = YOLO11_MASKS,
    *,
    ratio: int = 4,
    channels: int = 32,
    **options: Any,
) -> Case:
    def more_inputs(labels: Labels, dtype: torch.dtype, device: torch.device) -> Inputs:
        return {
            "outputs": head.outputs(channels, dtype, device, scale=0.5),
            "prototypes": head.prototypes(channels, dtype, device),
            "masks": head.masks(labels, [side // ratio for side in head.size], own.overlap),
        }

    def fused(box_logits: Levels, class_logits: Levels, labels: Labels, outputs: Levels, **maps: Tensor) -> Any:
        logits = HeadLogits.by_level(box_logits, class_logits)
        return mask_loss(logits, outputs, maps["prototypes"], head.strides, labels, maps["masks"], YOLO11, own)

    def twin(box_logits: Levels, class_logits: Levels, labels: Labels, outputs: Levels, **maps: Tensor) -> Any:
        predictions = box_logits, class_logits, outputs, maps["prototypes"]
        return reference.mask_loss(*predictions, head.strides, labels, maps["masks"], YOLO11, own)

    def peer(box_logits: Levels, class_logits: Levels, labels: Labels, **others: Any) -> Tensor:
        return stock("mask_loss", box_logits, class_logits, head.strides, labels, overlap=own.overlap, **others)

    # Prototypes under no box need not be read, so only the two gradients are certain.
    gradients = channels * (head.anchors + head.batch * head.size[0] * head.size[1] // 16)
    options |= {"launches": (8, 3 + (ratio != 4 and own.resize == "prototypes")), "more_elements": (0, gradients)}
    return loss_row("mask_loss", name, tag, head, counts, (fused, twin, peer), more_inputs, **options)


SEPARATE, NEAREST = MaskSettings(overlap=False), MaskSettings(resize="masks", rounded_below=30)
PIXEL_KERNELS = ("sum_pixels", "write_pixel_gradients")
CASES = [
    _row("overlapping", "tiny", SMALL, (4, 2)),
    _row("no-labels", "edge", SMALL, 0, SEPARATE, dtypes=FP16),
    _row("separate-crowded", "edge", SMALL, (1, 24), SEPARATE, filling=True, dtypes=FP16),
    _row("nearest-ratio-3-rounded", "edge", SMALL, (2, 9), NEAREST, ratio=3, dtypes=FP32),
    _row("bilinear-ratio-3", "edge", SMALL, (3, 2), ratio=3, dtypes=FP16),
    _row("5-prototypes-ratio-7", "edge", Head(1, (64, 64), 3, layout="joined"), 4, ratio=7, channels=5, dtypes=FP32),
    _row(
        "b16-640-14-boxes",
        "model",
        Head(16, (640, 640)),
        14,
        compiled=True,
        tensor_cores=PIXEL_KERNELS,
        wide_loads=PIXEL_KERNELS,
    ),
    _row("b16-640-joined", "model", Head(16, (640, 640), layout="joined"), 14, dtypes=FP16),
    _row("b16-640-nchw", "model", Head(16, (640, 640), layout="nchw"), 14, dtypes=FP16),
    _row("b16-640-separate", "model", Head(16, (640, 640)), 14, SEPARATE, dtypes=FP16),
    _row("b4-640-ratio-1", "model", Head(4, (640, 640)), 14, ratio=1, dtypes=FP16),
    _row("b4-640-uneven", "model", Head(4, (640, 640)), (1, 0, 1000, 3), filling=True, dtypes=FP16),
]
