"""Fast NMS for rotated boxes: a candidate is dropped if any better one overlaps it, even one that is dropped itself.

So no choice depends on another, and the candidates of an image are spread over the GPU. ProbIoU takes over a hundred
instructions, and nearly all pairs are far apart. Its distance is at least ¼ |d|² / trace Σ, which gives each box a
reach: a pair is only measured if |d|² is within the sum of their reaches. That test takes about ten.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from yolo11_kernels.choices import choose
from yolo11_kernels.launch import cdiv
from yolo11_kernels.levels import Levels, Maps, anchor_count, load_one_channel, locate_anchors
from yolo11_kernels.probiou import MAX_DISTANCE, determinant, probiou
from yolo11_kernels.ranks import index_of

RIVALS = tl.constexpr(32)  # One bit of a word for each.
SPOTS = tl.constexpr(256)
# The reach holds only where rounding and ProbIoU's epsilons are small: for boxes of over 0.12 px² and up to about 200
# times as long as wide. Any other box is measured against all.
LEAST_DETERMINANT, LEAST_ROUNDNESS = tl.constexpr(1e-4), tl.constexpr(2e-5)


class Lanes(NamedTuple):
    """The candidates that one program owns. A single warp needs no barrier, and stops as soon as its own are beaten."""

    candidates: int
    warps: int


LANES = (Lanes(32, 1), Lanes(64, 1), Lanes(64, 2), Lanes(128, 4))


@triton.jit
def _covariance(covariances: tl.tensor, anchors: tl.tensor, anchor: tl.tensor) -> tl.tuple:
    row = covariances + anchor
    return tl.load(row), tl.load(row + anchors), tl.load(row + 2 * anchors)


@triton.jit(do_not_specialize=["blocks", "list_stride"])
def place_candidates(
    levels: Levels,
    boxes: Maps,
    covariances: tl.tensor,  # (B, 3, A).
    lists: tl.tensor,
    counts: tl.tensor,
    spots: tl.tensor,  # (B, 3, blocks · SPOTS): x, y and reach, in the order of the list.
    blocks: tl.tensor,
    list_stride: tl.tensor,
    class_offset: tl.tensor,
    reach_per_trace: tl.tensor,
    CLASSES: tl.constexpr,
) -> None:
    image, first = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * SPOTS
    length, anchors = tl.load(counts + image), anchor_count(levels)
    if first < length:
        position = first + tl.arange(0, SPOTS)
        exists = position < length
        pair = tl.where(exists, index_of(tl.load(lists + image * list_stride + position, exists, other=0)), 0)
        place = locate_anchors(levels, image, pair // CLASSES, exists)
        xx, yy, xy = _covariance(covariances + image * 3 * anchors, anchors, place.anchor)
        trace, offset = xx + yy, (pair % CLASSES).to(tl.float32) * class_offset
        is_plain = determinant(xx, yy, xy) > tl.maximum(trace * trace * LEAST_ROUNDNESS, LEAST_DETERMINANT)
        spot, room = spots + image * 3 * blocks * SPOTS + position, blocks * SPOTS
        tl.store(spot, load_one_channel(boxes, place, 0) + offset)
        tl.store(spot + room, load_one_channel(boxes, place, 1) + offset)
        tl.store(spot + 2 * room, tl.where(is_plain, trace * reach_per_trace, float("inf")))


@triton.jit
def _gaussian(source: tl.tuple, position: tl.tensor, CLASSES: tl.constexpr) -> tl.tuple:
    listed, spots, room, covariances, anchors = source
    xx, yy, xy = _covariance(covariances, anchors, index_of(tl.load(listed + position)) // CLASSES)
    return tl.load(spots + position), tl.load(spots + room + position), xx, yy, xy


@triton.jit(do_not_specialize=["anchors", "blocks", "list_stride", "max_nms"])
def list_unbeaten(
    covariances: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    spots: tl.tensor,
    unbeaten: tl.tensor,  # Laid out like `lists`.
    unbeaten_counts: tl.tensor,  # Zero at first.
    anchors: tl.tensor,
    blocks: tl.tensor,
    list_stride: tl.tensor,
    max_nms: tl.tensor,
    iou_threshold: tl.tensor,
    CLASSES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Append the keys that are among the `max_nms` best, and that no better candidate overlaps."""
    room, tiles = blocks * SPOTS, blocks * (SPOTS // LANES)
    image, first = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * LANES
    length = tl.load(counts + image)
    if first < length:
        listed, spots = lists + image * list_stride, spots + image * 3 * room
        source = (listed, spots, room, covariances + image * 3 * anchors, anchors)
        alive = first + tl.arange(0, LANES) < length
        position = tl.where(alive, first + tl.arange(0, LANES), 0)
        key, reach = tl.load(listed + position), tl.load(spots + 2 * room + position)
        own = _gaussian(source, position, CLASSES)

        start, betters = tl.zeros([], tl.int32), tl.zeros([LANES], tl.int32)
        end = length
        while start < end:
            rival = tl.multiple_of(start, RIVALS) + tl.arange(0, RIVALS)
            is_better = tl.load(listed + rival, rival < length, other=0)[:, None] > key[None, :]
            dx = tl.load(spots + rival)[:, None] - own[0][None, :]
            dy = tl.load(spots + room + rival)[:, None] - own[1][None, :]
            is_near = tl.fma(dx, dx, tl.fma(dy, dy, -tl.load(spots + 2 * room + rival)[:, None])) <= reach[None, :]
            betters += tl.sum(is_better.to(tl.int32), 0)
            alive &= betters < max_nms
            pending = tl.sum(tl.where(is_better & is_near, 1 << tl.arange(0, RIVALS)[:, None], 0), 0)
            pending = tl.where(alive, pending, 0)
            while tl.max((pending != 0).to(tl.int32)) > 0:
                lowest = pending & -pending
                # A power of two, as a float, shows its bit's number in its exponent.
                bit = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127
                theirs = _gaussian(source, tl.where(pending != 0, start + bit, 0), CLASSES)
                alive &= ~((pending != 0) & (probiou(theirs, own) > iou_threshold))
                pending = tl.where(alive, pending ^ lowest, 0)
            start += RIVALS
            end = tl.where(tl.max(alive.to(tl.int32)) > 0, length, 0)

        if end > 0:
            slot = tl.atomic_add(unbeaten_counts + image, tl.sum(alive.to(tl.int32)), sem="relaxed")
            tl.store(unbeaten + image * list_stride + slot + tl.cumsum(alive.to(tl.int32), 0) - 1, key, alive)


def _reach_per_trace(iou_threshold: float) -> float:
    """Four times the distance at which ProbIoU falls to the threshold, with a margin far above any rounding."""
    remainder = max(1 - (1 - iou_threshold + 1e-6) ** 2, math.exp(-MAX_DISTANCE.value))
    return 4 * (0.1 - 1.1 * math.log(remainder))


def thin_out(
    levels: Levels,
    boxes: Maps,
    covariances: torch.Tensor,
    lists: torch.Tensor,
    lengths: torch.Tensor,
    counts: torch.Tensor,
    capacity: int,
    classes: int,
    class_offset: float,
    iou_threshold: float,
    max_nms: int,
) -> torch.Tensor:
    """New lists, of the keys that survive. `counts` starts at zero, and becomes their lengths."""
    (batch, list_stride), blocks = lists.shape, cdiv(capacity, SPOTS.value)
    spots, unbeaten = covariances.new_empty(batch, 3, blocks * SPOTS.value), torch.empty_like(lists)
    lanes = choose("non_max_suppression.rotated", lists.device.index, (batch, capacity), LANES)
    place_candidates[(batch * blocks,)](
        levels, boxes, covariances, lists, lengths, spots,
        blocks, list_stride, class_offset, _reach_per_trace(iou_threshold), CLASSES=classes,
    )  # fmt: skip
    list_unbeaten[(batch * blocks * SPOTS.value // lanes.candidates,)](
        covariances, lists, lengths, spots, unbeaten, counts, covariances.shape[2], blocks, list_stride, max_nms,
        iou_threshold, CLASSES=classes, LANES=lanes.candidates, num_warps=lanes.warps, enable_fp_fusion=False,
    )  # fmt: skip
    return unbeaten
