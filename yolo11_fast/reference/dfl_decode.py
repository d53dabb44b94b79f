"""The twin of `ops.dfl_decode`."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

BoxFormat = Literal["xywh", "xyxy", "ltrb"]


def joined(levels: Sequence[Tensor]) -> Tensor:
    """Per-level (batch, channels, height, width) as one (batch, channels, anchors), in fp32 or wider."""
    logits = torch.cat([level.flatten(2) for level in levels], 2)
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def anchor_grid(shapes: Sequence[Sequence[int]], strides: Sequence[float], like: Tensor) -> tuple[Tensor, Tensor]:
    """Each anchor's centre in cells, (2, anchors) with x first, and its stride, (anchors,)."""
    centres, scales = [], []
    for (height, width), stride in zip(shapes, strides, strict=True):
        cells = torch.arange(height * width, device=like.device)
        centres.append(torch.stack((cells % width, cells // width)).to(like.dtype) + 0.5)
        scales.append(like.new_full((height * width,), stride))
    return torch.cat(centres, 1), torch.cat(scales)


def expected_distances(box_logits: Tensor, bin_values: Tensor | None = None) -> Tensor:
    """(batch, 4·reg_max, anchors) to left, top, right and bottom in cells, (batch, 4, anchors)."""
    reg_max = box_logits.shape[1] // 4
    if reg_max == 1:
        return box_logits
    bins = (torch.arange(reg_max, device=box_logits.device) if bin_values is None else bin_values).to(box_logits.dtype)
    return (box_logits.unflatten(1, (4, reg_max)).softmax(2) * bins[:, None]).sum(2)


def corners_of(centres: Tensor, distances: Tensor) -> Tensor:
    return torch.cat((centres - distances[:, :2], centres + distances[:, 2:]), 1)


def dfl_decode(
    box_logits: Sequence[Tensor],
    strides: Sequence[float],
    class_logits: Sequence[Tensor] | None = None,
    *,
    box_format: BoxFormat = "xywh",
    bin_values: Tensor | None = None,
) -> Tensor:
    boxes = expected_distances(joined(box_logits), bin_values)
    centres, scales = anchor_grid([level.shape[2:] for level in box_logits], strides, boxes)
    if box_format != "ltrb":
        boxes = corners_of(centres, boxes)
    if box_format == "xywh":
        boxes = torch.cat(((boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]), 1)
    boxes = boxes * scales
    return boxes if class_logits is None else torch.cat((boxes, joined(class_logits).sigmoid()), 1)
