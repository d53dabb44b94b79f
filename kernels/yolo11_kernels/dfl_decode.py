"""Head logits to boxes and scores, in one launch each way over all levels.

    distance[side] = Σ bin · softmax(box_logits[side])[bin]
    box = (cell centre ∓ distance) · stride,    score = sigmoid(class_logit)

box_logits: (B, 4·reg_max, H, W) for each level; class_logits: (B, nc, H, W); decoded: (B, 4 + nc, A) in fp32.
A program owns a tile of one level of one image. For each anchor, the forward reads 4·reg_max + nc logits and writes
4 + nc floats. The backward reads both of those and writes the logits' gradients; it saves nothing of its own.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from yolo11_kernels.launch import on_device_of
from yolo11_kernels.levels import (
    Levels,
    Maps,
    anchor_count,
    choose_tiling,
    corners_of,
    decode_side,
    describe_levels,
    describe_maps,
    distance_gradient,
    load_class_blocks,
    load_sides,
    load_values,
    locate_tile,
    shapes_of,
    store_channels,
)


@triton.jit
def _decode_with(logits: tl.tensor, bin_values: tl.tensor, REG_MAX: tl.constexpr, BINS: tl.constexpr) -> tl.tuple:
    """One side's distance, and its derivative by each logit. Without `bin_values`, the bins stand for 0, 1, 2, …"""
    distance, shares, _, _ = decode_side(logits, REG_MAX, BINS)
    if bin_values is None:
        slopes = distance_gradient(distance, shares, REG_MAX, BINS)
    else:
        bins = tl.arange(0, BINS)
        values = tl.load(bin_values + bins, bins < REG_MAX, other=0.0).to(tl.float32)[None, :]
        distance = tl.sum(shares * values, 1)
        slopes = shares * (values - distance[:, None])
    return distance, slopes


@triton.jit
def _decode_forward(
    levels: Levels,
    box_logits: Maps,
    class_logits: Maps,
    bin_values: tl.tensor,
    decoded: tl.tensor,
    FORMAT: tl.constexpr,
    REG_MAX: tl.constexpr,
    BINS: tl.constexpr,
    CLASSES: tl.constexpr,
    CLASS_BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    place = locate_tile(levels, TILE)
    anchors = anchor_count(levels).to(tl.int64)
    target = decoded + place.image * (4 + CLASSES) * anchors + place.anchor
    left, top, right, bottom = load_sides(box_logits, place, REG_MAX, BINS)
    box = (
        _decode_with(left, bin_values, REG_MAX, BINS)[0],
        _decode_with(top, bin_values, REG_MAX, BINS)[0],
        _decode_with(right, bin_values, REG_MAX, BINS)[0],
        _decode_with(bottom, bin_values, REG_MAX, BINS)[0],
    )
    if FORMAT != "ltrb":
        box = corners_of(place, box)
    if FORMAT == "xywh":
        box = (box[0] + box[2]) * 0.5, (box[1] + box[3]) * 0.5, box[2] - box[0], box[3] - box[1]
    for coordinate in tl.static_range(4):
        tl.store(target + coordinate * anchors, box[coordinate] * place.stride, place.mask)
    if CLASSES:
        for first in range(0, CLASSES, CLASS_BLOCK * DEPTH):
            blocks = load_class_blocks(class_logits, place, first, CLASSES, CLASS_BLOCK, DEPTH)
            for block in tl.static_range(DEPTH):
                classes, logits = blocks[block]
                scores = tl.sigmoid(logits)
                mask = place.mask[:, None] & (classes < CLASSES)[None, :]
                tl.store(target[:, None] + (4 + classes)[None, :] * anchors, scores, mask)


@triton.jit(do_not_specialize=["batch_stride", "channel_stride", "anchor_stride"])
def _decode_backward(
    levels: Levels,
    box_logits: Maps,
    class_logits: Maps,
    box_gradients: Maps,
    class_gradients: Maps,
    bin_values: tl.tensor,
    gradient: tl.tensor,
    batch_stride: tl.int64,
    channel_stride: tl.int64,
    anchor_stride: tl.int64,
    FORMAT: tl.constexpr,
    REG_MAX: tl.constexpr,
    BINS: tl.constexpr,
    CLASSES: tl.constexpr,
    CLASS_BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    place = locate_tile(levels, TILE)
    source = gradient + place.image * batch_stride + place.anchor.to(tl.int64) * anchor_stride
    bins, sides = tl.arange(0, BINS), load_sides(box_logits, place, REG_MAX, BINS)
    by_box = load_values(source, channel_stride, place.mask, 4)
    for side in tl.static_range(4):
        sign = -1.0 if side < 2 and FORMAT != "ltrb" else 1.0
        by_distance = sign * 0.5 * by_box[side % 2] + by_box[2 + side % 2] if FORMAT == "xywh" else sign * by_box[side]
        by_logits = (by_distance * place.stride)[:, None] * _decode_with(sides[side], bin_values, REG_MAX, BINS)[1]
        store_channels(box_gradients, place, side * REG_MAX + bins, bins < REG_MAX, by_logits)
    if CLASSES:
        for first in range(0, CLASSES, CLASS_BLOCK * DEPTH):
            blocks = load_class_blocks(class_logits, place, first, CLASSES, CLASS_BLOCK, DEPTH)
            for block in tl.static_range(DEPTH):
                classes, logits = blocks[block]
                scores = tl.sigmoid(logits)
                mask = place.mask[:, None] & (classes < CLASSES)[None, :]
                by_scores = tl.load(
                    source[:, None] + (4 + classes).to(tl.int64)[None, :] * channel_stride, mask, other=0
                )
                store_channels(class_gradients, place, classes, classes < CLASSES, by_scores * scores * (1 - scores))


def _launch(
    name: str,
    kernel: triton.JITFunction,
    lists: Sequence[Sequence[torch.Tensor]],
    rest: Sequence[object],
    strides: Sequence[float],
    box_format: str,
) -> None:
    """`lists` starts with the box logits and the class logits, of which there may be none."""
    boxes = lists[0]
    box_maps, maps = describe_maps(boxes), [describe_maps(tensors) if tensors else None for tensors in lists[1:]]
    tiles, constants = choose_tiling(name, box_maps, maps[0])
    levels = describe_levels(shapes_of(boxes), tuple(strides), constants["TILE"], along_cells=True)
    with on_device_of(boxes[0]):
        kernel[(boxes[0].shape[0] * tiles,)](levels, box_maps, *maps, *rest, FORMAT=box_format, **constants)


def forward(
    box_logits: Sequence[torch.Tensor],
    class_logits: Sequence[torch.Tensor],
    decoded: torch.Tensor,
    strides: Sequence[float],
    box_format: str,
    bin_values: torch.Tensor | None,
) -> None:
    """Fill the contiguous `decoded`."""
    lists = box_logits, class_logits
    _launch("dfl_decode.forward", _decode_forward, lists, (bin_values, decoded), strides, box_format)


def backward(
    box_logits: Sequence[torch.Tensor],
    class_logits: Sequence[torch.Tensor],
    box_gradients: Sequence[torch.Tensor],
    class_gradients: Sequence[torch.Tensor],
    gradient: torch.Tensor,
    strides: Sequence[float],
    box_format: str,
    bin_values: torch.Tensor | None,
) -> None:
    """Fill `box_gradients` and `class_gradients` from `gradient`, which is that of the decoded tensor."""
    lists = (box_logits, class_logits, box_gradients, class_gradients)
    rest = bin_values, gradient, *gradient.stride()
    _launch("dfl_decode.backward", _decode_backward, lists, rest, strides, box_format)
