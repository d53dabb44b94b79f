"""A detection head's levels as kernels see them, and the device code that reads and decodes their logits.

An image's anchors are its cells, level after level and row after row. A kernel takes one `Levels` and, for each list of
per-level (batch, channels, height, width) tensors, one `Maps`. It finds a `Place` with `locate_tile` or
`locate_anchors`, and reads there with `load_channels` or `decode_distances`.

Triton compiles again whenever an integer inside a tuple becomes 1 or a multiple of 16, whatever `do_not_specialize`
says. So sizes travel disguised as odd numbers, and what wide loads need to know is said once, in `alignment`.
"""

from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from yolo11_kernels.choices import choose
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


class Stream(NamedTuple):
    """The launch config of such a kernel."""

    tile: int  # Cells for each program.
    warps: int
    bytes_at_once: int  # How much of a cell's class logits is requested before any of it is used.


def disguised(values: Iterable[int], unit: int = 1) -> tuple[int, ...]:
    """As odd numbers above 1, on which Triton does not specialise. A kernel undoes it with `revealed`."""
    return tuple(value // unit * 2 + 3 for value in values)


def shapes_of(tensors: Sequence[torch.Tensor]) -> tuple[tuple[int, ...], ...]:
    return tuple([tensor.shape[2:] for tensor in tensors])


@cache
def _streams(reg_max: int) -> tuple[Stream, ...]:
    tile = min(64, 1024 // next_power_of_2(reg_max))  # 16 logits of a side to each thread of two warps.
    shapes = (tile, 2), (tile, 4), (2 * tile, 4), (tile // 2, 1)
    return tuple(Stream(*shape, bytes_at_once) for bytes_at_once in (160, 32) for shape in shapes)


@lru_cache(maxsize=256)
def tiling(shapes: tuple[tuple[int, ...], ...], reg_max: int, classes: int, stream: Stream | None = None) -> Tiling:
    tile, warps, _ = stream or _streams(reg_max)[0]
    constants = {
        "REG_MAX": reg_max,
        "BINS": next_power_of_2(reg_max),
        "CLASSES": classes,
        "CLASS_BLOCK": min(16, next_power_of_2(classes)),  # One 32-byte sector of fp16, and 80 has no remainder.
        "TILE": tile,
        "num_warps": warps,
    }
    return Tiling(sum(cdiv(height * width, tile) for height, width in shapes), constants)


def choose_tiling(name: str, box_maps: Maps, class_maps: Maps | None) -> Tiling:
    """A `tiling` whose constants include DEPTH, for `load_class_blocks`."""
    first, scores = box_maps.pointers[0], (class_maps or box_maps).pointers[0]
    classes, reg_max = scores.shape[1] if class_maps else 0, first.shape[1] // 4
    key = (*first.shape, classes, scores.element_size(), box_maps.adjacent.value)
    stream = choose(name, first.device.index, key, _streams(reg_max))
    tiles, constants = tiling(shapes_of(box_maps.pointers), reg_max, classes, stream)
    # Without wide loads, each logit takes a register and an address of its own.
    is_wide = class_maps is not None and class_maps.alignment.value == VECTOR and class_maps.adjacent.value
    blocks, most = max(cdiv(classes, 16), 1), max(stream.bytes_at_once // (16 * scores.element_size()), 1)
    return Tiling(tiles, constants | {"DEPTH": cdiv(blocks, cdiv(blocks, most)) if is_wide else 1})


@lru_cache(maxsize=256)
def describe_levels(
    shapes: tuple[tuple[int, ...], ...], strides: tuple[float, ...], tile: int = 64, along_cells: bool = False
) -> Levels:
    """`along_cells` asks for wide access along the anchors, at the price of a second compilation for odd sizes."""
    cells = [height * width for height, width in shapes]
    alignment = VECTOR if along_cells and not any(count % VECTOR for count in cells) else 1
    return Levels(
        heights=disguised(height for height, _ in shapes),
        widths=disguised(width for _, width in shapes),
        first_anchors=disguised(accumulate(cells, initial=0), alignment),
        first_tiles=disguised(accumulate((cdiv(count, tile) for count in cells), initial=0)),
        strides=tuple(map(float, strides)),
        alignment=tl.constexpr(alignment),
    )


def describe_maps(tensors: Sequence[torch.Tensor]) -> Maps:
    return Maps(tuple(tensors), *_layout(shapes_of(tensors), tuple([tensor.stride() for tensor in tensors])))


def describe_tiles(tensors: Sequence[torch.Tensor], strides: tuple[float, ...], tile: int) -> tuple[Levels, Maps, int]:
    """For a kernel that takes one list of levels by `locate_tile`, with its number of programs."""
    shapes, maps = shapes_of(tensors), describe_maps(tensors)
    programs = tensors[0].shape[0] * sum([cdiv(height * width, tile) for height, width in shapes])
    return describe_levels(shapes, strides, tile, runs_along_cells(maps)), maps, programs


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
    return (*(axis and disguised(axis, alignment) for axis in given), adjacent, tl.constexpr(alignment))


@triton.jit
def of_level(values: tl.tuple, level: tl.tensor, SHIFT: tl.constexpr = 0) -> tl.tensor:
    """`values[level + SHIFT]`, for a level that is only known at run time."""
    value = values[SHIFT]
    for index in tl.static_range(SHIFT + 1, len(values)):
        value = tl.where(level == index - SHIFT, values[index], value)
    return value


@triton.jit
def revealed(value: tl.tensor) -> tl.tensor:
    return (value >> 1) - 1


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
def locate_block(levels: Levels, BLOCK: tl.constexpr) -> Place:
    """This program's anchors, of any levels, in a grid of batch × ⌈anchors / BLOCK⌉ programs."""
    anchors = anchor_count(levels)
    blocks = (anchors + BLOCK - 1) // BLOCK
    anchor = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    return locate_anchors(levels, tl.program_id(0) // blocks, anchor, anchor < anchors)


@triton.jit
def narrowed(place: Place, mask: tl.tensor) -> Place:
    return Place(place.image, place.level, place.cell, place.anchor, place.row, place.column, place.stride, mask)


@triton.jit
def slot_of(levels: Levels, place: Place) -> tl.tensor:
    """The offset in a (batch, anchors) tensor."""
    return place.image * anchor_count(levels) + place.anchor


@triton.jit
def any_of(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32)) > 0


@triton.jit
def flagged_positions(order: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Where COUNT flags stand, from the `first`-th on, or the vector's length. `order` is the flags' running sum."""
    gaps = tl.sum((tl.maximum(order - first, 0)[None, :] == tl.arange(0, COUNT)[:, None]).to(tl.int32), 1)
    # Triton would repeat a plain reduction in the layout of each of its users, but it does not repeat a scan.
    return tl.cumsum(gaps, 0)


@triton.jit
def locate_flagged(levels: Levels, place: Place, order: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> Place:
    """The anchors at the `flagged_positions` of a block or tile."""
    position = flagged_positions(order, first, COUNT)
    return locate_anchors(levels, place.image, tl.min(place.anchor, 0) + position, position < order.shape[0])


@triton.jit
def load_values(first: tl.tensor, step: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """COUNT values in fp32, `step` elements apart."""
    values = ()
    for index in tl.static_range(COUNT):
        values += (tl.load(first + index * step, mask, other=0).to(tl.float32),)  # type: ignore[assignment]
    return values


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
def load_class_blocks(
    maps: Maps, place: Place, first: tl.tensor, CLASSES: tl.constexpr, CLASS_BLOCK: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tuple:
    """DEPTH pairs of classes and their logits, from class `first` on. Their loads are all in flight together."""
    blocks = ()
    for block in tl.static_range(DEPTH):
        classes = first + block * CLASS_BLOCK + tl.arange(0, CLASS_BLOCK)
        blocks += ((classes, load_channels(maps, place, classes, classes < CLASSES)),)  # type: ignore[assignment]
    return blocks


@triton.jit
def store_channels(maps: Maps, place: Place, channels: tl.tensor, wanted: tl.tensor, values: tl.tensor) -> None:
    tl.store(channel_pointers(maps, place, channels), values, place.mask[:, None] & wanted[None, :])


@triton.jit
def load_sides(maps: Maps, place: Place, REG_MAX: tl.constexpr, BINS: tl.constexpr) -> tl.tuple:
    """The (anchors, bins) logits of all four sides. A load after a store would have to wait for its turn."""
    bins, sides = tl.arange(0, BINS), ()
    for side in tl.static_range(4):
        sides += (load_channels(maps, place, side * REG_MAX + bins, bins < REG_MAX),)  # type: ignore[assignment]
    return sides


@triton.jit
def decode_side(logits: tl.tensor, REG_MAX: tl.constexpr, BINS: tl.constexpr) -> tl.tuple:
    """One side's distance in cells, the softmax over its bins, their largest logit, and Σ exp(logit − largest).

    With one bin the logit is the distance, and the rest are placeholders.
    """
    bins = tl.arange(0, BINS)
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
    left, top, right, bottom = load_sides(maps, place, REG_MAX, BINS)
    return (
        decode_side(left, REG_MAX, BINS)[0],
        decode_side(top, REG_MAX, BINS)[0],
        decode_side(right, REG_MAX, BINS)[0],
        decode_side(bottom, REG_MAX, BINS)[0],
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
    """The four lengths times `factor`. A rotated box's cosine and sine follow them unchanged."""
    result = ()
    for index in tl.static_range(len(box)):
        result += (box[index] * factor if index < 4 else box[index],)  # type: ignore[assignment]
    return result
