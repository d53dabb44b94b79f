"""A detection head's levels as kernels see them, and the device code that reads and decodes their logits.

An image's anchors are its cells, level after level and row after row. A kernel takes one `Levels` and, for each list of
per-level (batch, channels, height, width) tensors, one `Maps`. It finds a `Place` with `locate_tile` or
`locate_anchors`, and reads there with `load_channels` or `decode_distances`.

Triton compiles again whenever an integer inside a tuple becomes 1 or a multiple of 16, whatever `do_not_specialize`
says. So sizes travel disguised as odd numbers, and what wide loads need to know is said once, in `alignment`.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from yolo11_kernels.exponentials import fast_exp
from yolo11_kernels.launch import cdiv, next_power_of_2

VECTOR = 8  # fp16 elements in a 128-bit load.
# Which axis has stride 1.
NEITHER, CHANNELS, CELLS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Levels(NamedTuple):
    heights: tuple[int, ...]
    widths: tuple[int, ...]
    first_anchors: tuple[int, ...]  # In units of `alignment`, with the total at the end.
    first_tiles: tuple[int, ...]  # With the total at the end.
    strides: tuple[float, ...]
    alignment: tl.constexpr


class Maps(NamedTuple):
    pointers: tuple[torch.Tensor, ...]
    # In units of `alignment`. The adjacent axis has none.
    batch_strides: tuple[int, ...]
    channel_strides: tuple[int, ...] | None
    cell_strides: tuple[int, ...] | None
    row_strides: tuple[int, ...] | None  # Only where rows do not follow each other, as in a crop.
    adjacent: tl.constexpr
    alignment: tl.constexpr


class Place(NamedTuple):
    """A block of anchors. `image`, `level` and `stride` are scalars where the whole block shares them."""

    image: tl.tensor
    level: tl.tensor
    cell: tl.tensor
    anchor: tl.tensor
    row: tl.tensor
    column: tl.tensor
    stride: tl.tensor
    mask: tl.tensor


class Tiling(NamedTuple):
    """How `locate_tile` deals out cells, for the kernels that stream over all logits."""

    tiles: int  # For each image.
    constants: dict[str, int]


def _disguised(values: Iterable[int], unit: int = 1) -> tuple[int, ...]:
    return tuple(value // unit * 2 + 3 for value in values)


def shapes_of(tensors: Sequence[torch.Tensor]) -> tuple[tuple[int, ...], ...]:
    return tuple([tensor.shape[2:] for tensor in tensors])


def _tile_size(reg_max: int) -> int:
    return min(64, 1024 // next_power_of_2(reg_max))  # 16 logits of a side to each thread of two warps.


@lru_cache(maxsize=256)
def tiling(shapes: tuple[tuple[int, ...], ...], reg_max: int, classes: int) -> Tiling:
    constants = {
        "REG_MAX": reg_max,
        "BINS": next_power_of_2(reg_max),
        "CLASSES": classes,
        "CLASS_BLOCK": min(16, next_power_of_2(classes)),  # One 32-byte sector of fp16, and 80 has no remainder.
        "TILE": _tile_size(reg_max),
        "num_warps": 2,
    }
    return Tiling(sum(cdiv(height * width, constants["TILE"]) for height, width in shapes), constants)


@lru_cache(maxsize=256)
def describe_levels(
    shapes: tuple[tuple[int, ...], ...], strides: tuple[float, ...], reg_max: int = 16, along_cells: bool = False
) -> Levels:
    """`along_cells` asks for wide access along the anchors, at the price of a second compilation for odd sizes."""
    cells = [height * width for height, width in shapes]
    alignment = VECTOR if along_cells and not any(count % VECTOR for count in cells) else 1
    return Levels(
        heights=_disguised(height for height, _ in shapes),
        widths=_disguised(width for _, width in shapes),
        first_anchors=_disguised(accumulate(cells, initial=0), alignment),
        first_tiles=_disguised(accumulate((cdiv(count, _tile_size(reg_max)) for count in cells), initial=0)),
        strides=tuple(map(float, strides)),
        alignment=tl.constexpr(alignment),
    )


def describe_maps(tensors: Sequence[torch.Tensor]) -> Maps:
    return Maps(tuple(tensors), *_layout(shapes_of(tensors), tuple([tensor.stride() for tensor in tensors])))


def runs_along_cells(maps: Maps) -> bool:
    return maps.cell_strides is None


@lru_cache(maxsize=1024)
def _layout(shapes: tuple[tuple[int, ...], ...], strides: tuple[tuple[int, ...], ...]) -> tuple:
    batch_strides, channel_strides = [stride[0] for stride in strides], [stride[1] for stride in strides]
    cell_strides, ragged = [], False
    for (height, width), (_, _, row_stride, column_stride) in zip(shapes, strides, strict=True):
        # The stride of an axis of length 1 means nothing.
        cell_strides.append(column_stride if width > 1 else row_stride if height > 1 else None)
        ragged |= height > 1 and width > 1 and row_stride != width * column_stride
    if all(stride in (1, None) for stride in cell_strides) and not ragged:
        adjacent = CELLS
    else:
        adjacent = CHANNELS if all(stride == 1 for stride in channel_strides) else NEITHER
    given = (
        batch_strides,
        None if adjacent is CHANNELS else channel_strides,
        None if adjacent is CELLS else [stride or 0 for stride in cell_strides],
        [stride[2] for stride in strides] if ragged else None,
    )
    alignment = 1 if any(stride % VECTOR for axis in given for stride in axis or ()) else VECTOR
    return (*(axis and _disguised(axis, alignment) for axis in given), adjacent, tl.constexpr(alignment))


@triton.jit
def of_level(values: tl.tuple, level: tl.tensor, SHIFT: tl.constexpr = 0) -> tl.tensor:
    """`values[level + SHIFT]`, for a level that is only known at run time."""
    value = values[SHIFT]
    for index in tl.static_range(SHIFT + 1, len(values)):
        value = tl.where(level == index - SHIFT, values[index], value)
    return value


@triton.jit
def revealed(disguised: tl.tensor) -> tl.tensor:
    return (disguised >> 1) - 1


@triton.jit
def anchor_count(levels: Levels) -> tl.tensor:
    return revealed(levels.first_anchors[len(levels.strides)]) * levels.alignment


@triton.jit
def _level_of(firsts: tl.tuple, index: tl.tensor) -> tl.tensor:
    level = index * 0
    for later in tl.static_range(1, len(firsts) - 1):
        level += (index >= revealed(firsts[later])).to(tl.int32)
    return level


@triton.jit
def _place(
    levels: Levels, image: tl.tensor, level: tl.tensor, cell: tl.tensor, anchor: tl.tensor, mask: tl.tensor
) -> Place:
    width, stride = revealed(of_level(levels.widths, level)), of_level(levels.strides, level)
    row = cell // width
    return Place(image.to(tl.int64), level, cell, anchor, row, cell - row * width, stride, mask)


@triton.jit
def locate_tile(levels: Levels, TILE: tl.constexpr) -> Place:
    """This program's cells, all of one level, in a grid of batch × `Tiling.tiles` programs."""
    tiles = revealed(levels.first_tiles[len(levels.strides)])
    tile = tl.program_id(0) % tiles
    level = _level_of(levels.first_tiles, tile)
    cell = (tile - revealed(of_level(levels.first_tiles, level))) * TILE + tl.arange(0, TILE)
    anchor = revealed(of_level(levels.first_anchors, level)) * levels.alignment + cell
    end = revealed(of_level(levels.first_anchors, level, 1)) * levels.alignment
    return _place(levels, tl.program_id(0) // tiles, level, cell, anchor, anchor < end)


@triton.jit
def locate_anchors(levels: Levels, image: tl.tensor, anchor: tl.tensor, mask: tl.tensor) -> Place:
    """Any vector of anchors of one image."""
    level = _level_of(levels.first_anchors, anchor // levels.alignment)
    cell = anchor - revealed(of_level(levels.first_anchors, level)) * levels.alignment
    return _place(levels, image, level, cell, anchor, mask)


@triton.jit
def _stride(maps: Maps, strides: tl.tuple, level: tl.tensor) -> tl.tensor:
    return revealed(of_level(strides, level)).to(tl.int64) * maps.alignment


@triton.jit
def _cell_pointers(maps: Maps, place: Place) -> tl.tensor:
    offset = place.image * _stride(maps, maps.batch_strides, place.level)
    if maps.adjacent == CELLS:
        offset += place.cell
    elif maps.row_strides is None:
        offset += place.cell * _stride(maps, maps.cell_strides, place.level)
    else:
        offset += place.row * _stride(maps, maps.row_strides, place.level)
        offset += place.column * _stride(maps, maps.cell_strides, place.level)
    return of_level(maps.pointers, place.level) + offset


@triton.jit
def channel_pointers(maps: Maps, place: Place, channels: tl.tensor) -> tl.tensor:
    """Pointers to (anchors, channels)."""
    if maps.adjacent == CHANNELS:
        offsets = channels[None, :]
    else:
        stride = _stride(maps, maps.channel_strides, place.level) + tl.zeros_like(place.cell)
        offsets = stride[:, None] * channels[None, :]
    return _cell_pointers(maps, place)[:, None] + offsets


@triton.jit
def load_one_channel(maps: Maps, place: Place, channel: tl.tensor) -> tl.tensor:
    """One logit for each anchor, in fp32. `channel` is a scalar or has one entry for each anchor."""
    offset = channel if maps.adjacent == CHANNELS else channel * _stride(maps, maps.channel_strides, place.level)
    return tl.load(_cell_pointers(maps, place) + offset, place.mask, other=0).to(tl.float32)


@triton.jit
def load_channels(maps: Maps, place: Place, channels: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """(anchors, channels) in fp32, and zero where masked."""
    mask = place.mask[:, None] & wanted[None, :]
    return tl.load(channel_pointers(maps, place, channels), mask, other=0).to(tl.float32)


@triton.jit
def store_channels(maps: Maps, place: Place, channels: tl.tensor, wanted: tl.tensor, values: tl.tensor) -> None:
    tl.store(channel_pointers(maps, place, channels), values, place.mask[:, None] & wanted[None, :])


@triton.jit
def decode_side(maps: Maps, place: Place, side: tl.constexpr, REG_MAX: tl.constexpr, BINS: tl.constexpr) -> tl.tuple:
    """One side's distance in cells, the softmax over its bins, their largest logit, and Σ exp(logit − largest).

    With one bin the logit is the distance, and the rest are placeholders.
    """
    bins = tl.arange(0, BINS)
    logits = load_channels(maps, place, side * REG_MAX + bins, bins < REG_MAX)
    if REG_MAX == 1:
        distance = tl.sum(logits, 1)
        shares, peak, total = logits, distance, tl.full(distance.shape, 1, tl.float32)
    else:
        logits = tl.where((bins < REG_MAX)[None, :], logits, -float("inf"))
        peak = tl.max(logits, 1)
        powers = fast_exp(logits - peak[:, None])
        total = tl.sum(powers, 1)
        reciprocal = 1 / total
        distance = tl.sum(powers * bins.to(tl.float32)[None, :], 1) * reciprocal
        shares = powers * reciprocal[:, None]
    return distance, shares, peak, total


@triton.jit
def decode_distances(maps: Maps, place: Place, REG_MAX: tl.constexpr, BINS: tl.constexpr) -> tl.tuple:
    """Left, top, right and bottom, in cells."""
    return (
        decode_side(maps, place, 0, REG_MAX, BINS)[0],
        decode_side(maps, place, 1, REG_MAX, BINS)[0],
        decode_side(maps, place, 2, REG_MAX, BINS)[0],
        decode_side(maps, place, 3, REG_MAX, BINS)[0],
    )


@triton.jit
def distance_gradient(distance: tl.tensor, shares: tl.tensor, REG_MAX: tl.constexpr, BINS: tl.constexpr) -> tl.tensor:
    """The derivative of a side's distance by each of its logits."""
    if REG_MAX == 1:
        gradient = tl.full(shares.shape, 1, tl.float32)
    else:
        gradient = shares * (tl.arange(0, BINS).to(tl.float32)[None, :] - distance[:, None])
    return gradient


@triton.jit
def corners_of(place: Place, distances: tl.tuple) -> tl.tuple:
    """x1, y1, x2 and y2, in cells."""
    x, y = place.column.to(tl.float32) + 0.5, place.row.to(tl.float32) + 0.5
    return x - distances[0], y - distances[1], x + distances[2], y + distances[3]


@triton.jit
def scaled(box: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return box[0] * factor, box[1] * factor, box[2] * factor, box[3] * factor
