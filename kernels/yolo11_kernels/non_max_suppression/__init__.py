"""Threshold and exact greedy NMS for a batch, from decoded predictions or from the head's logits.

    In order of score, a candidate is kept unless a kept one of its class overlaps it by more than the IoU threshold.

prediction: (B, 4 + nc + extra, A), or per-level logits. rows: (B, slots, 6 + extra); counts: (B,); indices: (B, slots).

`list_candidates` streams over the B·nc·A scores, the bytes that must move, and lists those above the threshold.
`refill_overflowed` mends the lists of images with more than 2·max_nms of them. `suppress` then works through each list.
Scratch memory is 8 bytes for each place in a list: 15 MiB for 32 images at the default max_nms.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton.language as tl

from yolo11_kernels.launch import next_power_of_2, on_device_of
from yolo11_kernels.levels import describe_levels, describe_maps, shapes_of, tiling
from yolo11_kernels.non_max_suppression.candidates import Scores, list_candidates, refill_overflowed
from yolo11_kernels.non_max_suppression.greedy import CHUNK, EXTRAS, suppress

MAX_PAIRS = 2**30  # Anchors × classes in one image, which are counted in 32 bits.


class Limits(NamedTuple):
    conf_thres: float
    iou_thres: float
    agnostic: bool
    multi_label: bool
    max_nms: int  # At most the number of possible candidates.


def non_max_suppression(
    boxes: Sequence[torch.Tensor],
    scores: Sequence[torch.Tensor],
    strides: Sequence[float],
    classes: int,
    wanted: torch.Tensor | None,
    limits: Limits,
    outputs: Sequence[torch.Tensor],
) -> None:
    """Fill the contiguous `outputs`: rows, counts that start at zero, and indices.

    Without `strides`, `boxes` and `scores` are both one list that holds the prediction as (B, channels, 1, A).
    """
    rows, counts, _ = outputs
    (batch, slots, columns), shapes = rows.shape, shapes_of(scores)
    reg_max = boxes[0].shape[1] // 4 if strides else 0
    anchors = sum([height * width for height, width in shapes])
    capacity = min(2 * limits.max_nms, anchors * classes) if limits.multi_label else anchors
    list_stride = capacity + 2 * CHUNK.value
    lists = torch.empty(batch, list_stride, dtype=torch.int64, device=rows.device)

    levels = describe_levels(shapes, tuple(strides) or (1.0,), along_cells=True)
    tiles, constants = tiling(shapes, 16, classes)
    score_maps = describe_maps(scores)
    source = Scores(
        levels,
        score_maps,
        wanted,
        limits.conf_thres,
        are_logits=tl.constexpr(bool(strides)),
        classes=tl.constexpr(classes),
        class_block=tl.constexpr(constants["CLASS_BLOCK"]),
    )
    listing = (source, lists, counts, capacity, list_stride)
    with on_device_of(rows):
        list_candidates[(batch * tiles,)](
            *listing, MULTI_LABEL=limits.multi_label, TILE=constants["TILE"], num_warps=4 if limits.multi_label else 2
        )
        if limits.multi_label and capacity < anchors * classes:
            refill_overflowed[(batch,)](*listing, limits.max_nms, num_warps=16)
        suppress[(batch,)](
            levels,
            describe_maps(boxes) if strides else score_maps,
            lists,
            *outputs,
            list_stride=list_stride,
            max_nms=limits.max_nms,
            slots=slots,
            iou_threshold=limits.iou_thres,
            agnostic=int(limits.agnostic),
            CLASSES=classes,
            EXTRA=columns - EXTRAS.value,
            REG_MAX=reg_max,
            BINS=next_power_of_2(reg_max),
            num_warps=8,  # With 16, a thread has 128 registers, which is too few on some GPUs.
            num_stages=1,  # Loads of what other threads wrote must not run ahead of the barriers.
            enable_fp_fusion=False,
        )
