"""Threshold and NMS for a batch, from decoded predictions or from the head's logits.

    In order of score, a candidate is kept unless a kept one of its class overlaps it by more than the IoU threshold.

prediction: (B, 4 + nc + extra, A), or per-level logits. rows: (B, slots, 6 + extra); counts: (B,); indices: (B, slots).

`list_candidates` streams over the B·nc·A scores, the bytes that must move, and lists those above the threshold.
`refill_overflowed` mends the lists of images with more than 2·max_nms of them. `suppress` then works through each list.
Rotated boxes have another rule, which `rotated` applies first, so that `suppress` only ranks what is left.
Scratch memory is 8 bytes for each place in a list: 15 MiB for 32 images at the default max_nms.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl

from yolo11_kernels.choices import choose
from yolo11_kernels.launch import next_power_of_2, on_device_of
from yolo11_kernels.levels import describe_levels, describe_maps, shapes_of, tiling
from yolo11_kernels.non_max_suppression.candidates import Scores, list_candidates, refill_overflowed
from yolo11_kernels.non_max_suppression.greedy import CHUNK, EXTRAS, suppress
from yolo11_kernels.non_max_suppression.rotated import thin_out

MAX_PAIRS = 2**30  # Anchors × classes in one image, which are counted in 32 bits.


class Limits(NamedTuple):
    conf_thres: float
    iou_thres: float
    agnostic: bool
    multi_label: bool
    max_nms: int  # At most the number of possible candidates.
    suppress_equal: bool
    stock_rounding: bool  # Of the score threshold and the corners, to the prediction's dtype.
    class_offset: float  # Boxes are moved by this much for each class before they are compared.


def _rounded_to(dtype: torch.dtype, value: float) -> float:
    """As PyTorch rounds a number that it compares with a tensor: to fp32, and then to the tensor's dtype."""
    value, limits = float(np.float32(value)), torch.finfo(dtype)
    step = math.ldexp(limits.eps, math.frexp(max(value, limits.tiny))[1] - 1)
    return round(value / step) * step


def non_max_suppression(
    boxes: Sequence[torch.Tensor],
    scores: Sequence[torch.Tensor],
    strides: Sequence[float],
    classes: int,
    wanted: torch.Tensor | None,
    covariances: torch.Tensor | None,
    limits: Limits,
    outputs: Sequence[torch.Tensor],
) -> None:
    """Fill the contiguous `outputs`: rows, counts that start at zero, and indices.

    Without `strides`, `boxes` and `scores` are both one list that holds the prediction as (B, channels, 1, A).
    `covariances` is a contiguous (B, 3, A) if the boxes are rotated.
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
    conf_thres, iou_thres = limits.conf_thres, limits.iou_thres
    if limits.stock_rounding:
        conf_thres = _rounded_to(scores[0].dtype, conf_thres)
    if limits.suppress_equal:  # To reach a number is to exceed the one before it.
        iou_thres = float(np.nextafter(np.float32(iou_thres), np.float32(0)))
    source = Scores(
        levels,
        score_maps,
        wanted,
        conf_thres,
        are_logits=tl.constexpr(bool(strides)),
        classes=tl.constexpr(classes),
        class_block=tl.constexpr(constants["CLASS_BLOCK"]),
    )
    lengths = counts if covariances is None else torch.zeros_like(counts)
    listing = (source, lists, lengths, capacity, list_stride)
    key = (batch, anchors, classes, scores[0].element_size(), int(limits.multi_label), int(bool(strides)))
    warps = choose("non_max_suppression.warps", rows.device.index, key, (4, 2, 1) if limits.multi_label else (2, 4, 1))
    with on_device_of(rows):
        list_candidates[(batch * tiles,)](
            *listing, MULTI_LABEL=limits.multi_label, TILE=constants["TILE"], num_warps=warps
        )
        if limits.multi_label and capacity < anchors * classes:
            refill_overflowed[(batch,)](*listing, limits.max_nms, num_warps=16)
        if covariances is not None:
            lists = thin_out(
                levels, score_maps, covariances, lists, lengths, counts,
                capacity, classes, limits.class_offset, iou_thres, limits.max_nms,
            )  # fmt: skip
        suppress[(batch,)](
            levels,
            describe_maps(boxes) if strides else score_maps,
            lists,
            *outputs,
            list_stride=list_stride,
            max_nms=limits.max_nms,
            slots=slots,
            iou_threshold=iou_thres,
            class_offset=limits.class_offset,
            agnostic=int(limits.agnostic),
            CLASSES=classes,
            EXTRA=columns - EXTRAS.value,
            ROTATED=covariances is not None,
            ROUNDED=limits.stock_rounding and scores[0].dtype != torch.float32,
            REG_MAX=reg_max,
            BINS=next_power_of_2(reg_max),
            num_warps=8,  # With 16, a thread has 128 registers, which is too few on some GPUs.
            num_stages=1,  # Loads of what other threads wrote must not run ahead of the barriers.
            enable_fp_fusion=False,
        )
