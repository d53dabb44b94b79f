"""From scores to a list of keys for each image, in no order. Every score is read once."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from yolo11_kernels.levels import Levels, Maps, Place, anchor_count, load_channels, locate_anchors, locate_tile
from yolo11_kernels.non_max_suppression.keys import collect, find_floor
from yolo11_kernels.ranks import ABOVE_ALL, index_of, rank_of, value_of

REFILL_ANCHORS = tl.constexpr(256)


class Scores(NamedTuple):
    """A constant must come last: Triton 3.6 loses those of an inner tuple unless one of the outer follows it."""

    levels: Levels
    maps: Maps
    wanted: torch.Tensor | None  # A flag for each class.
    threshold: float
    are_logits: tl.constexpr  # Otherwise they are probabilities, and follow four channels of boxes.
    classes: tl.constexpr
    class_block: tl.constexpr


@triton.jit
def _passing(scores: Scores, place: Place, first_class: tl.tensor, WANTED_ONLY: tl.constexpr) -> tl.tensor:
    """(anchors, class block) of scores, with 0 for those that are NaN or not above the threshold."""
    classes = first_class + tl.arange(0, scores.class_block)
    counts = classes < scores.classes
    if scores.are_logits:
        values = tl.sigmoid(load_channels(scores.maps, place, classes, counts))
    else:
        values = load_channels(scores.maps, place, 4 + classes, counts)
    if WANTED_ONLY and scores.wanted is not None:
        counts = tl.load(scores.wanted + classes, mask=counts, other=0)
    return tl.where(place.mask[:, None] & counts[None, :] & (values > scores.threshold), values, 0.0)


@triton.jit
def _keys(values: tl.tensor, first_pair: tl.tensor) -> tl.tensor:
    """`first_pair` numbers each row's first score."""
    return tl.where(values > 0, rank_of(values, first_pair[:, None] + tl.arange(0, values.shape[1])[None, :]), 0)


@triton.jit
def _enlist(listed: tl.tensor, count: tl.tensor, capacity: tl.tensor, values: tl.tensor, first_pair: tl.tensor) -> None:
    """Append the keys of the scores above 0. `count` runs on past `capacity`, which is how an overflow shows."""
    of_anchor = tl.sum((values > 0).to(tl.int32), 1)
    found = tl.sum(of_anchor)
    if found > 0:
        first = tl.atomic_add(count, found, sem="relaxed")
        if first + found <= capacity:
            slot, columns = first + tl.cumsum(of_anchor, 0) - of_anchor, tl.arange(0, values.shape[1])[None, :]
            # Few pass, so one score of each anchor at a time is cheaper than a scatter of the whole tile.
            for turn in range(tl.max(of_anchor)):
                best = tl.max(values, 1)
                column = tl.max(tl.where(values == best[:, None], columns, 0), 1)
                tl.store(listed + slot + turn, rank_of(best, first_pair + column), mask=best > 0)
                values = tl.where(columns == column[:, None], 0.0, values)


@triton.jit(do_not_specialize=["capacity", "list_stride"])
def list_candidates(
    scores: Scores,
    lists: tl.tensor,
    counts: tl.tensor,
    capacity: tl.tensor,
    list_stride: tl.tensor,
    MULTI_LABEL: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program owns a tile of anchors of one image."""
    place = locate_tile(scores.levels, TILE)
    listed, count, first_pair = lists + place.image * list_stride, counts + place.image, place.anchor * scores.classes
    if MULTI_LABEL:
        for first_class in range(0, scores.classes, scores.class_block):
            _enlist(listed, count, capacity, _passing(scores, place, first_class, True), first_pair + first_class)
    else:
        leaders = tl.zeros([TILE, scores.class_block], tl.int64)
        for first_class in range(0, scores.classes, scores.class_block):
            leaders = tl.maximum(leaders, _keys(_passing(scores, place, first_class, False), first_pair + first_class))
        best = tl.max(leaders, 1)
        if scores.wanted is not None:
            best = tl.where(tl.load(scores.wanted + index_of(best) % scores.classes, mask=best > 0, other=0), best, 0)
        _enlist(listed, count, capacity, value_of(best)[:, None], index_of(best))


@triton.jit
def _class_blocks(scores: Scores) -> tl.tensor:
    return tl.cdiv(tl.full([], scores.classes, tl.int32), scores.class_block)


@triton.jit
def _keys_of_block(scores: Scores, image: tl.tensor, step: tl.tensor) -> tl.tensor:
    class_blocks = _class_blocks(scores)
    anchor = step // class_blocks * REFILL_ANCHORS + tl.arange(0, REFILL_ANCHORS)
    place = locate_anchors(scores.levels, image, anchor, anchor < anchor_count(scores.levels))
    first_class = step % class_blocks * scores.class_block
    keys = _keys(_passing(scores, place, first_class, True), anchor * scores.classes + first_class)
    return tl.reshape(keys, [keys.numel])


@triton.jit(do_not_specialize=["capacity", "list_stride", "max_nms"])
def refill_overflowed(
    scores: Scores,
    lists: tl.tensor,
    counts: tl.tensor,
    capacity: tl.tensor,
    list_stride: tl.tensor,
    max_nms: tl.tensor,
) -> None:
    """A program owns an image. If its list overflowed, it writes one that holds at least the `max_nms` best keys."""
    image = tl.program_id(0).to(tl.int64)
    if tl.load(counts + image) > capacity:
        listed, ceiling = lists + image * list_stride, tl.full([], ABOVE_ALL, tl.int64)
        steps = tl.cdiv(anchor_count(scores.levels), REFILL_ANCHORS) * _class_blocks(scores)
        floor = find_floor(_keys_of_block, scores, image, steps, ceiling, max_nms, capacity)
        count = collect(_keys_of_block, scores, image, steps, floor, ceiling, listed, capacity)
        tl.store(counts + image, count)
